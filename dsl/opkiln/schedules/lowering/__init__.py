"""From a block, with its groups and subscripts, to scalar expressions over addresses."""
