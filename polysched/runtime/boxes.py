"""What a tensor map describes in one call."""

from __future__ import annotations

import struct
from dataclasses import dataclass

from polysched.errors import ArgumentError, DeviceLimit
from polysched.model.arguments.buffers import Buffer
from polysched.model.dtypes import DType
from polysched.model.statements import TensorMap

MAP_BYTES = 128
# Coordinates are of 32 bits with a sign, and the last box may reach past the array.
LONGEST = 2**31 - 512


@dataclass(frozen=True)
class Geometry:
    """The fastest axis comes first. It is contiguous, so `strides`, in bytes, are those of the others."""

    dtype: DType
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]

    @staticmethod
    def of(tensor_map: TensorMap, buffer: Buffer) -> Geometry:
        name, axes = tensor_map.array, tensor_map.axes
        extents, strides = tuple(buffer.shape[n] for n in axes), tuple(buffer.strides[n] for n in axes[1:])
        if max(extents) > LONGEST:
            raise DeviceLimit(f"array {name}", "elements along an axis of a tensor map", max(extents), LONGEST)
        if buffer.size and min(strides) <= 0:
            raise ArgumentError(f"tensor copies need positive strides, but {name} has {buffer.strides}", argument=name)
        return Geometry(buffer.dtype, extents, strides, tensor_map.box)

    def simulated(self, address: int) -> bytes:
        """The `TensorMap` of the simulator's port.h."""
        extents, strides, box = ((*part, 1, 1, 1, 1)[:5] for part in (self.extents, (0, *self.strides), self.box))
        fields = address, *extents, *strides, *box, len(self.extents), self.dtype.itemsize
        return struct.pack("11Q7I", *fields).ljust(MAP_BYTES, b"\0")
