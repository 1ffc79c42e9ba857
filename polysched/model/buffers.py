"""Where the elements of a user's array lie in memory, on the host or on a GPU, and whether two arrays share any."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polysched.errors import ArgumentError
from polysched.model.arrays import VECTOR_BYTES
from polysched.model.dtypes import BFLOAT16, DType

# Deciding overlap is NP-complete. Slices and transposes take a handful of these steps; past them the answer is "yes".
_OVERLAP_WORK = 100_000


@dataclass(frozen=True)
class Buffer:
    """Element `s` lies at `address + sum(s * strides)`. Strides are in bytes, and may be zero or negative.

    The stride of an axis of extent 1, and the address and strides of an empty buffer, mean nothing.
    """

    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    writeable: bool = True
    on_device: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def misalignment(self) -> int:
        """How many bytes element zero lies past a multiple of `VECTOR_BYTES`."""
        return self.address % VECTOR_BYTES if self.size else 0

    @property
    def is_aligned(self) -> bool:
        """Whether every element lies at a multiple of its own size, as a GPU requires. A packed field may not."""
        steps = [stride for extent, stride in zip(self.shape, self.strides, strict=True) if extent > 1]
        return not self.size or all(n % self.dtype.itemsize == 0 for n in (self.address, *steps))

    @property
    def bounds(self) -> tuple[int, int]:
        """The address of the first byte, and of the one past the last. They are equal if there is no element."""
        if not self.size:
            return self.address, self.address
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        low = self.address + sum(reach for reach in reaches if reach < 0)
        return low, self.address + sum(reach for reach in reaches if reach > 0) + self.dtype.itemsize

    def view(self) -> NDArray[Any]:
        """A NumPy array over these addresses. It keeps nothing alive, and on a device its elements cannot be read."""
        if not self.size:
            return np.empty(self.shape, self.dtype)
        interface = {
            "version": 3,
            "data": (self.address, False),
            "typestr": f"|V{self.dtype.itemsize}",
            "shape": self.shape,
            "strides": self.strides,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface)).view(self.dtype)


def describe(value: object) -> Buffer | None:
    """The buffer of a NumPy array or of anything with `__cuda_array_interface__`; None for any other value."""
    if isinstance(value, np.ndarray):
        address, read_only = value.__array_interface__["data"]
        return Buffer(address, value.dtype, value.shape, value.strides, not read_only)
    try:
        interface = None if isinstance(value, type) else getattr(value, "__cuda_array_interface__", None)
    except RuntimeError as error:  # PyTorch, for a tensor that requires a gradient
        raise ArgumentError(f"a {type(value).__name__} does not show its memory: {error}") from error
    if interface is None:
        return None
    if interface.get("mask") is not None:
        raise ArgumentError(f"a {type(value).__name__} with a mask cannot be an argument; fill its holes first")
    dtype = np.dtype(interface["typestr"])
    if dtype == "V2":  # The interface has no code for bfloat16, so its exporters spell it as ml_dtypes does.
        declared = getattr(value, "dtype", None)
        dtype = declared if isinstance(declared, np.dtype) else BFLOAT16
    shape = tuple(map(int, interface["shape"]))
    strides = interface.get("strides")
    if strides is None:
        strides = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    address, read_only = interface["data"]
    return Buffer(int(address or 0), dtype, shape, tuple(map(int, strides)), not read_only, on_device=True)


def identical(a: Buffer, b: Buffer) -> bool:
    """Whether each element of `a` is the element of `b` with the same subscripts."""
    if (a.address, a.dtype, a.shape, a.on_device) != (b.address, b.dtype, b.shape, b.on_device):
        return False
    return all(extent <= 1 or s == t for extent, s, t in zip(a.shape, a.strides, b.strides, strict=True))


def overlaps(a: Buffer, b: Buffer) -> bool:
    """Whether the two share a byte. `x[::2]` and `x[1::2]` do not. Where that is too hard to decide, they do."""
    (a_low, a_high), (b_low, b_high) = a.bounds, b.bounds
    if a.on_device != b.on_device or max(a_low, b_low) >= min(a_high, b_high):
        return False
    try:
        return bool(np.shares_memory(a.view(), b.view(), max_work=_OVERLAP_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def spans(buffers: Iterable[Buffer]) -> list[tuple[int, int]]:
    """The runs of bytes that the buffers' bounds cover, in order."""
    found: list[tuple[int, int]] = []
    for low, high in sorted(buffer.bounds for buffer in buffers):
        if found and low <= found[-1][1]:
            low, end = found.pop()
            high = max(high, end)
        found.append((low, high))
    return found


def overlaps_itself(buffer: Buffer) -> bool:
    """Whether two of its elements share a byte, as in a broadcast or a sliding window."""
    axes = sorted((abs(s), n) for n, s in zip(buffer.shape, buffer.strides, strict=True) if n > 1 and buffer.size)
    reach = buffer.dtype.itemsize
    for count, (stride, extent) in enumerate(axes):
        if stride < reach:
            # Two elements that meet differ first along some axis. Slide the pair until one is at 0 along that axis.
            inner = tuple(n for _, n in axes[:count]), tuple(s for s, _ in axes[:count])
            first = Buffer(VECTOR_BYTES, buffer.dtype, *inner)
            rest = Buffer(VECTOR_BYTES + stride, buffer.dtype, (*inner[0], extent - 1), (*inner[1], stride))
            if overlaps(first, rest):
                return True
        reach += stride * (extent - 1)
    return False
