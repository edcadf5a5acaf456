"""Checks of the CUDA paths that need only torch, Triton and NumPy. See docs/gpu.md."""
