"""Kernels for CUDA, generated from a rule and compiled with Triton."""
