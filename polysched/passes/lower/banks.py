"""Pad the rows of a shared buffer, so that the threads of a warp fall on different banks."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, product

from polysched.model.arrays import Array, dense_strides
from polysched.model.expressions import Element
from polysched.model.index import Index

BANKS = WARP = 32
BANK_BYTES = 4


def padded(buffer: Array, elements: Sequence[Element], threads: Sequence[tuple[str, int]]) -> Array:
    """`buffer` with the shortest rows that give the first warp its fewest conflicts in accessing `elements`.

    `threads` holds the variables that make up a thread's number, slowest first, with their extents.
    """
    if len(buffer.shape) < 2:
        return buffer
    numbers = islice(product(*(range(extent) for _, extent in threads)), WARP)
    warp = [defaultdict(int, zip((name for name, _ in threads), number, strict=True)) for number in numbers]
    points = [
        [[s.evaluate(thread) if isinstance(s, Index) else 0 for s in element.subscripts] for thread in warp]
        for element in elements
    ]
    order = buffer.memory_order
    candidates = []
    for extra in range(2 * BANK_BYTES // min(buffer.dtype.itemsize, BANK_BYTES) + 1):
        shape = [extent + extra * (position == order[-1]) for position, extent in enumerate(buffer.shape)]
        candidates.append(replace(buffer, strides=dense_strides(shape, order)))
    return min(candidates, key=lambda candidate: sum(_passes(candidate, accessed) for accessed in points))


def _passes(buffer: Array, points: list[list[int]]) -> int:
    """How often the warp has to go to shared memory: once for each different word in its busiest bank."""
    offsets = (sum(s * stride.constant for s, stride in zip(point, buffer.strides, strict=True)) for point in points)
    words = {offset * buffer.dtype.itemsize // BANK_BYTES for offset in offsets}
    return max(Counter(word % BANKS for word in words).values())
