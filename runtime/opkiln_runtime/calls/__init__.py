"""An op's call, from its arguments to its launches."""
