"""Prints planners and kernels as a C host."""
