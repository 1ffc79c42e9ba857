"""Transformations, one to a file, with `apply`, the verifier and `lower`."""
