"""Programs given as isl's sets and maps."""
