"""What the process shares: caches in memory and on disk, entry points, and what a fork does to them."""
