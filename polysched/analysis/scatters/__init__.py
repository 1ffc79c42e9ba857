"""Writes through an index: when they commute, and the passes that stand for those that do not."""
