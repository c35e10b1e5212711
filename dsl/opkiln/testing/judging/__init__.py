"""Holds any callable to a spec: `check(op, implementation=...)` and `opkiln check --against`."""
