"""Schedules: the kernels that a block gets, and the host logic that picks one for a call."""
