"""Lowered kernels as CUDA."""
