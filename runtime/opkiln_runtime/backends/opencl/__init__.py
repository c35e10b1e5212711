"""The OpenCL backend. No other part of the runtime calls pyopencl."""
