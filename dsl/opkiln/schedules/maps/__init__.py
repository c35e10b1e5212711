"""Schedules for blocks with no long loop."""
