"""A polyhedral scheduling toolkit that turns NumPy functions and loop nests into CUDA kernels."""
