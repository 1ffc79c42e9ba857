"""The package's interpreter, for tests that run a bare `State`."""

from polysched.testing.interpreter import instance_order, interpret

__all__ = ["instance_order", "interpret"]
