"""Describing users' code, so that a run can be matched with it later."""
