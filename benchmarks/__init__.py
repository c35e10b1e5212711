"""Benchmarks. `python -m benchmarks` runs the suite; each other one is `python -m benchmarks.<name>`."""
