"""The host IR: a planner as integer expressions and a few statements, to be printed as Python or C."""
