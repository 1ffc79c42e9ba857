"""Target "cpu" beside NumPy and Numba: `python -m benchmarks.cpu`."""
