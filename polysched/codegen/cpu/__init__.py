"""A tree as one C++ function for the host, with OpenMP threads and vector loops."""
