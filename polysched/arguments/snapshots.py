"""Snapshots of Python values, which tell later whether a value is still what it was.

There are three sorts of value. An immutable one, such as a number, is its own snapshot. A container of a known kind is
taken apart. Anything else is opaque: its snapshot says which object it is and nothing of its state, so whoever relies
on that state has to watch each thing that they read from it.
"""

import array
import copy
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import lru_cache, partial
from itertools import chain
from types import BuiltinMethodType, EllipsisType, MappingProxyType, MethodType, MethodWrapperType, ModuleType, NoneType
from typing import Any

import numpy as np

from polysched.arguments.buffers import is_array

# The mutable objects that a snapshot has met, in order, by `id`, each with its number.
Met = dict[int, tuple[int, object]]


class Outline(Met):
    """With this for `met`, a snapshot leaves out the elements of the `arrays` that a kernel could take."""

    def __init__(self) -> None:
        self.arrays: list[Any] = []


DICT_VIEWS = tuple(type(view) for each in ({}, OrderedDict()) for view in (each.keys(), each.values(), each.items()))  # type: ignore[var-annotated]
# These have memory that an array may share.
BUFFERS = (np.ndarray, np.void, bytearray, array.array, memoryview)

_ATOMS = frozenset([NoneType, EllipsisType, bool, int, str, bytes])
_bits = struct.Struct("d").pack


def _array_parts(value: Any) -> Iterable[object]:
    plain = np.asarray(value)
    elements = [*plain.flat] if plain.dtype == object else plain.tolist() if plain.dtype.hasobject else plain.tobytes()
    return plain.dtype, plain.shape, plain.strides, elements


# By kind, what a value consists of. They are read through the kind itself, whatever a subclass overrides.
_IMMUTABLE: dict[type, Callable[[Any], Iterable[object]]] = {
    **dict.fromkeys(_ATOMS, lambda value: ()),
    int: lambda value: [int.__index__(value)],
    str: lambda value: [str.__str__(value)],
    bytes: lambda value: [bytes(memoryview(value))],
    float: lambda value: [_bits(value)],
    complex: lambda value: (value.real, value.imag),
    Fraction: Fraction.as_integer_ratio,
    Decimal: lambda value: [Decimal.__str__(value)],
    np.generic: lambda value: (value.dtype, value.tobytes()),
    np.dtype: lambda value: (),
    tuple: tuple.__iter__,
    frozenset: frozenset.__iter__,
    **dict.fromkeys([slice, range], lambda value: (value.start, value.stop, value.step)),
    MethodType: lambda value: (value.__func__, value.__self__),
    **dict.fromkeys([BuiltinMethodType, MethodWrapperType], lambda value: (value.__qualname__, value.__self__)),
}
_MUTABLE: dict[type, Callable[[Any], Iterable[object]]] = {
    list: list.__iter__,
    set: set.__iter__,
    **dict.fromkeys([dict, Counter], lambda value: chain.from_iterable(dict.items(value))),
    OrderedDict: lambda value: chain.from_iterable(OrderedDict.items(value)),
    defaultdict: lambda value: chain([value.default_factory], *dict.items(value)),
    MappingProxyType: lambda value: chain.from_iterable(value.items()),
    **dict.fromkeys(DICT_VIEWS, iter),
    deque: lambda value: chain([value.maxlen], deque.__iter__(value)),
    partial: lambda value: (value.func, value.args, value.keywords),
    bytearray: lambda value: [bytes(memoryview(value))],
    array.array: lambda value: (value.typecode, array.array.tobytes(value)),
    memoryview: lambda value: (value.format, value.shape, value.tobytes()),
    np.void: _array_parts,
    np.ndarray: _array_parts,
}
_PARTS = _IMMUTABLE | _MUTABLE


class Identity:
    """Equal only to that of the same object. It holds the object, so that no other can take its `id`."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.value is other.value


def unchanged(reads: Iterable[tuple[Callable[[], object], object]]) -> bool:
    """Whether each way to read from an opaque object still gives the snapshot beside it."""
    return all(frozen(get()) == snapshot for get, snapshot in reads)


def known_kind(value: object) -> type | None:
    """The nearest of its classes that is a known kind, if there is one."""
    kind: Any = type(value)
    return _known_base(kind)


@lru_cache(1024)
def _known_base(kind: type) -> type | None:
    return next((base for base in kind.__mro__ if base in _PARTS), None)


def is_bound(value: object) -> bool:
    """Whether it is a method of some object. A built-in function has the same type as a built-in method."""
    if isinstance(value, BuiltinMethodType):
        return not isinstance(value.__self__, ModuleType | NoneType)
    return isinstance(value, MethodType | MethodWrapperType)


def parts(value: object) -> list[object] | None:
    """What a value of a known kind consists of, less the attributes of a subclass. None if it is opaque."""
    base = known_kind(value)
    if base is None or (base is BuiltinMethodType and not is_bound(value)):
        return None
    return list(_PARTS[base](value))


def frozen(value: Any, met: Met | None = None) -> object:
    """A hashable snapshot, which is equal only for values that no function can tell apart: 1, 1.0 and True differ.

    A mutable object that is in `met` already is given by its number there, which shows sharing and ends cycles.
    """
    kind = type(value)
    if kind in _ATOMS:
        return kind, value
    if kind is float:
        return kind, _bits(value)
    met = {} if met is None else met
    if kind is MethodType:
        return kind, frozen(value.__func__, met), frozen(value.__self__, met)
    if kind is tuple:
        return kind, *[frozen(item, met) for item in value]
    if id(value) in met:
        return met[id(value)][0]
    if kind is list:
        met[id(value)] = len(met), value
        return kind, *[frozen(item, met) for item in value]
    is_numpys = kind in (np.ndarray, np.memmap) and not value.dtype.hasobject
    if isinstance(met, Outline) and (is_numpys or (not isinstance(value, np.ndarray) and is_array(value))):
        met[id(value)] = len(met), value
        met.arrays.append(value)
        return (kind, value.dtype, value.shape, value.strides) if is_numpys else (kind,)
    if is_numpys:
        met[id(value)] = len(met), value
        return kind, value.dtype, value.shape, value.strides, value.tobytes()
    return _frozen_by_parts(value, met)


def _frozen_by_parts(value: Any, met: Met) -> object:
    kind: Any = type(value)
    base = _known_base(kind)
    if base is np.dtype:
        return base, value
    if base is None or isinstance(value, Enum) or (found := parts(value)) is None:
        return Identity(value)
    if base in _MUTABLE or (kind is not base and kind.__dictoffset__):
        met[id(value)] = len(met), value
    snapshots = [frozen(part, met) for part in found]
    if kind is not base and kind.__dictoffset__:
        # Its own code may read the arrays among these, as that of a masked array does, so they get no outline.
        others = {key: entry for key, entry in met.items() if entry[1] is value or not is_array(entry[1])}
        snapshots.append(frozen(vars(value), others if isinstance(met, Outline) else met))
    if kind is not base and bool(getattr(kind, "__slots__", ())):
        snapshots.append(Identity(value))
    return kind, frozenset(snapshots) if base in (set, frozenset) else tuple(snapshots)


def opaque_in(snapshot: object) -> list[Any]:
    if isinstance(snapshot, tuple | frozenset):
        return [each for part in snapshot for each in opaque_in(part)]
    return [snapshot.value] if isinstance(snapshot, Identity) else []


def detached(value: object) -> object:
    """A copy with the same snapshot, which no change to `value` alters. `value` itself if there is no such copy."""
    met: Met = {}
    snapshot = frozen(value, met)
    if not met:
        return value
    copies = {id(each): each for each in opaque_in(snapshot)}  # Each is entered as its own copy.
    try:
        twin = copy.deepcopy(value, copies)
    except (TypeError, copy.Error):
        return value
    return twin if frozen(twin) == snapshot else value


def is_settled(value: object) -> bool:
    """Whether the same object always has the same snapshot."""
    met: Met = {}
    frozen(value, met)
    return not met
