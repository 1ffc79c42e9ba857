"""Target "cpu" beside NumPy, Numba, JAX and `torch.compile`: `python -m benchmarks.cpu`."""
