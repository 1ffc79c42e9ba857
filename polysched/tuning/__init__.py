"""Searches the parameters that `auto`'s strategies offer, by timing the schedules that they lead to."""

from polysched.tuning.tune import tune

__all__ = ["tune"]
