"""Measures a check by how many planted faults it catches."""
