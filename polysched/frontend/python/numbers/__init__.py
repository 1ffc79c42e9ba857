"""Arithmetic on Python's own ints and floats, and its built-in functions."""
