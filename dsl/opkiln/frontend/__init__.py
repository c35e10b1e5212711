"""From a spec's text to typed IR."""
