"""The dispatch cache: recognising a call that is like an earlier one, in a microsecond or two.

Two calls are alike if every check comes out the same for both, and they need the same launches: their arrays have the
same dtype, shape, strides and alignment, those whose bounds meet lie the same distance apart, and their other
arguments are equal, floats aside.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from polysched.arguments.buffers import address_of, describe, is_array
from polysched.arguments.snapshots import frozen
from polysched.arguments.trees import flatten
from polysched.model.arrays import VECTOR_BYTES
from polysched.model.dtypes import is_inexact

# Any hashable value.
Key = object

_Entry = TypeVar("_Entry")
# An array's position, and its bounds less its address.
_Extent = tuple[int, int, int]
_Reader = Callable[[Any], tuple[Key, Any]]

_CAPACITY = 1024
_TREE = object()


class CallCache(Generic[_Entry]):
    """A mapping from calls to entries. It keeps no argument array alive, and starts afresh when it is full."""

    def __init__(self) -> None:
        self._layouts: dict[Key, tuple[list[_Extent], dict[Key, _Entry]]] = {}
        self._count = 0

    def get(self, values: Sequence[object], names: Key = ()) -> tuple[_Entry | None, list[Any]]:
        """The entry of a call like this one, and the call's slots: its values, with an address for each array."""
        key, slots = _read(values, names)
        if (layout := self._layouts.get(key)) is None:
            return None, slots
        extents, entries = layout
        return entries.get(_overlaps(extents, slots) if extents else ()), slots

    def put(self, values: Sequence[object], entry: _Entry, names: Key = ()) -> None:
        self._count += 1
        if self._count > _CAPACITY:
            self._layouts, self._count = {}, 1
        key, slots = _read(values, names)
        extents, entries = self._layouts.setdefault(key, (_extents(values), {}))
        entries[_overlaps(extents, slots)] = entry


def is_keyed_by_value(value: object) -> bool:
    """Whether calls that are alike have equal values at this position."""
    return _reader(type(value)) is _read_other and describe(value) is None


def _read(values: Sequence[object], names: Key) -> tuple[Key, list[Any]]:
    key, slots = [names], []
    for value in values:
        part, slot = (_READERS.get(type(value)) or _reader(type(value)))(value)
        key.append(part)
        slots.append(slot)
    return tuple(key), slots


def _extents(values: Sequence[object]) -> list[_Extent]:
    extents = [
        (position, buffer.bounds[0] - buffer.address, buffer.bounds[1] - buffer.address)
        for position, value in enumerate(values)
        if (buffer := describe(value)) is not None and buffer.size
    ]
    return extents if len(extents) > 1 else []


def _overlaps(extents: list[_Extent], slots: list[Any]) -> Key:
    """For each array whose bounds meet those of one at a lower address, how far it is from the first of their run."""
    bounds = []
    for position, low, high in extents:
        address = slots[position]
        bounds.append((address + low, address + high, position))
    bounds.sort()
    overlaps, first, end = [], 0, 0
    for low, high, position in bounds:
        if low >= end:
            first, end = position, high
        else:
            overlaps.append((first, position, slots[position] - slots[first]))
            end = max(end, high)
    return tuple(overlaps)


def _reader(kind: type) -> _Reader:
    if (kind.__module__, kind.__name__) == ("pycuda.gpuarray", "GPUArray"):
        return _READERS.setdefault(kind, _read_gpuarray)
    if (kind.__module__, kind.__name__) in (("torch", "Tensor"), ("torch.nn.parameter", "Parameter")):
        return _READERS.setdefault(kind, _read_tensor)
    if kind in (float, complex) or (issubclass(kind, np.generic) and is_inexact(np.dtype(kind))):
        return _READERS.setdefault(kind, _read_float)
    return _read_other


def _read_ndarray(array: Any) -> tuple[Key, int]:
    address = address_of(array)
    return (array.flags.num, array.dtype, array.shape, array.strides, address % VECTOR_BYTES), address


def _read_gpuarray(array: Any) -> tuple[Key, int]:
    address = 0 if array.gpudata is None else int(array.gpudata)
    return (array.dtype, array.shape, array.strides, address % VECTOR_BYTES), address


def _read_tensor(tensor: Any) -> tuple[Key, object]:
    """The key has all that `describe` refuses a tensor for, so such a one is like no earlier call's."""
    torch = sys.modules["torch"]
    try:
        address, strides = tensor.data_ptr(), tensor.stride()
    except RuntimeError:
        return _read_other(tensor)
    backward = tensor.requires_grad and torch.is_grad_enabled()
    forward = torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    facts = tensor.is_cuda, tensor.is_cpu, tensor.is_neg(), tensor.is_conj(), backward, forward, not address
    return (tensor.dtype, tensor.shape, strides, address % VECTOR_BYTES, facts), address


def _read_float(value: object) -> tuple[Key, object]:
    return type(value), value


def _read_other(value: object) -> tuple[Key, object]:
    if type(value) is int or value is None:
        return value, value
    if type(value) in (bool, str):
        return (type(value), value), value
    if type(value) is tuple and set(map(type, value)) == {int}:
        return (tuple, value), value
    if (buffer := describe(value)) is None:
        # No entry is for a whole tree of arrays, so their elements need not be read.
        return _TREE if flatten(value, [], is_array) else frozen(value), value
    layout = buffer.dtype, buffer.shape, buffer.strides, buffer.misalignment
    return (type(value), *layout, buffer.writeable, buffer.on_device), buffer.address


_READERS: dict[type, _Reader] = dict.fromkeys([int, bool, str, type(None), tuple], _read_other)
_READERS[np.ndarray] = _read_ndarray
