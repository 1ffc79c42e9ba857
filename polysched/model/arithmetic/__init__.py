"""The operations that NumPy's dtypes do not cover, and the value of any operation on scalars."""
