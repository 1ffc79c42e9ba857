"""Checks a call's arguments, compiles the source, and launches it on a GPU or on the host."""
