"""Programs given as isl's sets and maps, with bodies in Python or in C. Start at `from_isl`."""
