"""What a TMA tensor map describes in one call, for the driver or the simulator to encode."""

from __future__ import annotations

from dataclasses import dataclass

from polysched.arguments.buffers import Buffer
from polysched.errors import ArgumentError, DeviceLimit
from polysched.model.dtypes import DType
from polysched.model.statements import TensorMap

MAP_BYTES = 128
# Coordinates are of 32 bits with a sign, and the last box may reach past the array.
LONGEST = 2**31 - 512


@dataclass(frozen=True)
class TensorMapLayout:
    """The fastest axis comes first. It is contiguous, so `strides`, in bytes, are those of the others."""

    dtype: DType
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]

    @staticmethod
    def of(tensor_map: TensorMap, buffer: Buffer) -> TensorMapLayout:
        name, axes = tensor_map.array, tensor_map.axes
        extents, strides = tuple(buffer.shape[n] for n in axes), tuple(buffer.strides[n] for n in axes[1:])
        if max(extents) > LONGEST:
            raise DeviceLimit(f"array {name}", "elements along an axis of a tensor map", max(extents), LONGEST)
        if buffer.size and min(strides) <= 0:
            raise ArgumentError(f"tensor copies need positive strides, but {name} has {buffer.strides}", argument=name)
        return TensorMapLayout(buffer.dtype, extents, strides, tensor_map.box)
