"""An op's whole check: what it tries, and how it reports a failure."""
