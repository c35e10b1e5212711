"""Draws valid calls of an op from its spec: types, sizes, layouts and values."""
