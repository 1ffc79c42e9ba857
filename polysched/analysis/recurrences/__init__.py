"""Loops that pass a few numbers from one iteration to the next: what they do, and how they can run in chunks."""
