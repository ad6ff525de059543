"""Verifying, deleting, exporting and importing runs. None of it needs a run's code."""
