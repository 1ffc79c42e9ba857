"""A tree as the host's loops: threads, panels, register tiles, interiors and vectors."""
