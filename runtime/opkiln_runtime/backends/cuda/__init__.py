"""NVIDIA's CUDA driver, which launches what NVIDIA's OpenCL driver has built."""
