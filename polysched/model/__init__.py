"""Frozen values: arrays, expressions, statements, the schedule tree and the device record."""
