"""Schedules in which a team of work-items shares a block's long loops."""
