"""Prints planners and wrappers as Python."""
