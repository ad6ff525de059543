"""Schedules: each tick of a cron expression starts one run, on any store."""
