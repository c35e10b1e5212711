"""The device layer for OpenGL ES 3.1 compute shaders, through PyOpenGL."""
