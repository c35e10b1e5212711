"""Whole jobs, mostly from users' specs as they were written. Each module but `workload` has a `workloads()`."""
