"""NumPy's library, in terms of recorded operations."""
