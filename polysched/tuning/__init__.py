"""Searches the parameters that `auto`'s strategies offer, by timing the schedules that they lead to."""
