"""Which device to open, and whether it works."""
