"""The tiles, chunks and blocks that a strategy may choose, ranked from their extents by the one model of time."""
