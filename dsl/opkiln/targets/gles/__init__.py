"""GLSL ES 3.10 compute shaders."""
