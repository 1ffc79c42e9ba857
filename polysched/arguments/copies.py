"""New arrays that lie in memory as given ones do: with their strides, their alignment and their overlaps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polysched.arguments.buffers import Buffer, spans
from polysched.model.arrays import VECTOR_BYTES


def filled(layouts: Sequence[Buffer], contents: Sequence[Any]) -> list[NDArray[Any]]:
    """Arrays that are `laid_out` so, hold the `contents`, and are read-only where their layout is."""
    arrays = laid_out(layouts)
    for array, layout, content in zip(arrays, layouts, contents, strict=True):
        array[...] = content
        array.flags.writeable = layout.writeable
    return arrays


def laid_out(layouts: Sequence[Buffer]) -> list[NDArray[Any]]:
    """Zeroed arrays that are aligned, and overlap, as arrays at these addresses would."""
    blocks = [(low, high, _memory(low, high)) for low, high in spans(layouts)]
    arrays = []
    for layout in layouts:
        low, memory = next((low, memory) for low, high, memory in blocks if low <= layout.address <= high)
        if layout.size:
            arrays.append(np.ndarray(layout.shape, layout.dtype, memory, layout.address - low, layout.strides))
        else:
            arrays.append(np.empty(layout.shape, layout.dtype))
    return arrays


def _memory(low: int, high: int) -> NDArray[np.uint8]:
    """Zeroed bytes that are aligned as those at the addresses from `low` to `high` are."""
    raw = np.zeros(high - low + VECTOR_BYTES, np.uint8)
    return raw[(low - raw.ctypes.data) % VECTOR_BYTES :][: high - low]
