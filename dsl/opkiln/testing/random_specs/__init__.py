"""Writes random well-typed specs, to test the compiler with."""
