"""The work loop, its queues and its schedules."""
