"""Tools for the test suites of polysched's users. Hypothesis strategies are in `polysched.testing.strategies`."""

from polysched.testing.agreement import assert_agrees
from polysched.testing.interpreter import interpret
from polysched.testing.reproducer import reproducer

__all__ = ["assert_agrees", "interpret", "reproducer"]
