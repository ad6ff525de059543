"""Recorded calls to tools and models."""
