"""Chooses the builds that a check pays for, and finds calls that run on them."""
