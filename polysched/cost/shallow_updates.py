"""Tiles for a contraction that adds a few terms to results which it has to load, as a trailing update does.

A block then spends most of its life waiting for its results to arrive and to leave, and only other warps can fill that
time. So small tiles of threads, of which many fit a multiprocessor, beat those that save the most loads of operands.
"""

from collections.abc import Sequence
from math import prod

from polysched.cost.product_tiles import Needs, Shape, Tile

# Up to this depth, and with at most so many results of one word in a thread. For two words, nothing was gained.
_DEEPEST, _RESULTS = 32, 16


def for_update(ranked: Sequence[Tile], shape: Shape, needs: Needs) -> Sequence[Tile]:
    """The `ranked` tiles, with the small ones first if the update is shallow."""
    if shape.depth > _DEEPEST or needs.words > 1:
        return ranked
    return sorted(ranked, key=lambda tile: prod(tile.thread) > _RESULTS)
