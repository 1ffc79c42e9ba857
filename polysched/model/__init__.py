"""Frozen values: arrays, expressions, statements, the schedule tree, dependences and the device record."""
