"""Printers: one folder for each language."""
