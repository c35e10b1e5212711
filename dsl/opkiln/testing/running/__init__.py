"""Runs one call on a device, and judges what comes out."""
