"""The schedule that runs all the turns of a `repeat` in one launch."""
