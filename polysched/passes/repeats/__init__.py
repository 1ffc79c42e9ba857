"""Steps that keep one copy of repeated code."""
