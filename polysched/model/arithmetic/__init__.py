"""The operations that NumPy's dtypes do not cover."""
