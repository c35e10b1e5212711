"""Benchmarks. `python -m benchmarks` runs the suite; each other one is `python -m benchmarks.<name>`."""

import os

# When two of torch's threads share a core, one spins through the other's time slice. That adds about 15 ms to
# an op, and would flatter us. OpenMP reads this once, as torch loads.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
