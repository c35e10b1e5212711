"""OpenCL C: for a package, with build options; and for one call, as plain source."""
