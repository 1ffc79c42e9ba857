"""Marks and bindings, expanded into the work of a thread."""
