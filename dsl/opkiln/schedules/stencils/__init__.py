"""The schedule that runs a stencil's interior with no work on subscripts, and its border an element at a time."""
