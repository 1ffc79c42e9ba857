"""Checking a call's arguments against what a program was compiled for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np

from polysched.arguments.buffers import Buffer, describe, identical, overlapping, overlaps_itself
from polysched.arguments.snapshots import frozen
from polysched.arguments.trees import leaves_like, unflatten
from polysched.codegen.executable import Executable
from polysched.errors import ArgumentError
from polysched.model.arrays import VECTOR_BYTES, Array
from polysched.model.dtypes import BOOL, is_complex, is_inexact
from polysched.model.index import Index
from polysched.model.signature import (
    ArrayParameter,
    ConstantParameter,
    Parameter,
    ScalarParameter,
    Signature,
    SizeParameter,
)
from polysched.model.sizes import Sizes

# A parameter's name, the program's array for it, and what a call gives it.
GivenArray = tuple[str, Array, Buffer]
GivenInteger = tuple[SizeParameter, int]


@dataclass(frozen=True)
class Binding:
    """The value of every size, and the buffer of each argument array by the array's name.

    `needed` has the layout that kernels need, of those arrays that do not lie so. See runtime/realignment.py.
    """

    sizes: Mapping[str, int]
    buffers: Mapping[str, Buffer]
    needed: Mapping[str, Buffer]


def in_order(signature: Signature, args: tuple[object, ...], kwargs: Mapping[str, object]) -> tuple[object, ...]:
    """One value for each parameter."""
    if not signature.trees and not signature.implicit:
        return args if len(args) == len(signature.parameters) and not kwargs else by_position(signature, args, kwargs)
    given = zip(signature.arguments, by_position(signature, args, kwargs), strict=True)
    leaves = [leaf for (name, structure), value in given for leaf in leaves_like(name, structure, value)]
    return with_implicit(signature, leaves)


def with_implicit(signature: Signature, leaves: Iterable[object]) -> tuple[object, ...]:
    """One value for each parameter, from those that the caller passes."""
    return (*leaves, *signature.implicit()) if signature.implicit else tuple(leaves)


def as_arguments(signature: Signature, values: Sequence[object]) -> list[object]:
    """The inverse of `in_order`: what a caller passes, by position, to give the parameters these values."""
    leaves = iter(values)
    return [unflatten(structure, leaves) for _, structure in signature.arguments]


def by_position(signature: Signature, args: tuple[object, ...], kwargs: Mapping[str, object]) -> tuple[object, ...]:
    """One value for each of the function's own parameters."""
    names = [name for name, _ in signature.arguments]
    call = f"{signature.name}({', '.join(names)})"
    if len(args) > len(names):
        raise ArgumentError(f"{call} was given {len(args)} arguments")
    rest = names[len(args) :]
    for name in kwargs:
        if name not in rest:
            problem = "was given two values for" if name in names else "has no parameter"
            raise ArgumentError(f"{call} {problem} {name}", argument=name)
    named = {**dict(signature.defaults), **kwargs}
    for name in rest:
        if name not in named:
            raise ArgumentError(f"{call} was given no value for {name}", argument=name)
    return (*args, *(named[name] for name in rest))


def is_float_constant(parameter: Parameter) -> bool:
    """Whether it is a float that the program is specialised on. A `CallCache` tells no floats apart."""
    return isinstance(parameter, ConstantParameter) and isinstance(parameter.value, float | complex | np.generic)


def bind(executable: Executable, values: Sequence[object]) -> Binding:
    """Read the sizes off the values. Raises `ArgumentError` unless the program is right for them."""
    buffers: dict[str, Buffer] = {}
    names: dict[str, str] = {}
    integers: list[GivenInteger] = []
    for parameter, value in zip(executable.signature.parameters, values, strict=True):
        match parameter:
            case ArrayParameter(name, array):
                buffer = _buffer(name, value, executable.arrays[array], array in executable.written)
                first = buffers.setdefault(array, buffer)
                if names.setdefault(array, name) != name and not _same(first, buffer):
                    raise _wrong(name, f"must be the same view as {names[array]}, as it was when it was traced")
            case SizeParameter(name):
                if not isinstance(value, Integral) or isinstance(value, bool):
                    raise _wrong(name, f"must be an integer, not {_type_of(value)}")
                integers.append((parameter, int(value)))
            case ScalarParameter():
                _check_scalar(parameter, value)
            case ConstantParameter(name, expected) if frozen(value) != frozen(expected):
                raise _wrong(name, f"is {value!r}, but the program is specialised on {expected!r}")

    arrays = [(names[array], executable.arrays[array], buffer) for array, buffer in buffers.items()]
    sizes = read_sizes(executable.sizes, arrays, integers)
    _check_overlap(arrays, executable.written)
    return Binding(sizes, buffers, _needed_layouts(arrays, sizes, executable.written))


def _needed_layouts(arrays: list[GivenArray], sizes: Mapping[str, int], written: frozenset[str]) -> dict[str, Buffer]:
    """Those that differ from what is given. Each starts a few bytes from its array."""
    needed = {}
    shifts: dict[str, int | None] = {}
    for name, array, buffer in (given for given in arrays if given[2].size):
        shift = (array.misalignment - buffer.misalignment) % VECTOR_BYTES
        if array.overlap is not None and (shifts.setdefault(array.overlap, shift) != shift or buffer.is_packed):
            raise _wrong(name, "overlaps another argument, and they cannot both be aligned; pass a copy")
        if not shift and not buffer.is_packed:
            continue
        if buffer.on_device:
            _check_movable_on_device(name, array, buffer, array.name in written)
        strides = layout_of(array, sizes).strides if buffer.is_packed else buffer.strides
        needed[array.name] = replace(buffer, address=buffer.address + shift, strides=strides)
    return needed


def _check_movable_on_device(name: str, array: Array, buffer: Buffer, written: bool) -> None:
    """An array for which a program can be compiled is not copied. The others are, as one run of bytes."""
    if buffer.is_aligned:
        start = f"starts {buffer.misalignment} bytes past a multiple of {VECTOR_BYTES}"
        raise _wrong(name, f"{start}, but the program is compiled for {array.misalignment}")
    low, high = buffer.bounds
    if buffer.is_packed or (written and high - low != buffer.size * buffer.dtype.itemsize):
        raise _wrong(name, "is on a GPU, with gaps between elements that are not aligned; pass a copy")


def read_sizes(program: Sizes, arrays: list[GivenArray], integers: list[GivenInteger]) -> dict[str, int]:
    """The value of every size. Raises `ArgumentError` unless all extents, strides and integers agree with those."""
    symbols: dict[str, int] = {}
    for expression, found in _observations(arrays, integers):
        if isinstance(expression.atom, str) and expression.atom in program.symbols:
            symbols.setdefault(expression.atom, found)
    # Shapes come before the requirements, whose messages would be about a consequence.
    sizes = dict(symbols)
    for name, definition in program.derived:
        sizes[name] = definition.evaluate(sizes)
    for name, layout, buffer in arrays:
        _check_layout(name, layout, buffer, sizes)
    for parameter, found in integers:
        if found != parameter.value.evaluate(sizes):
            raise _wrong(parameter.name, f"is {found}, but must be {_spell(parameter.value, sizes)}")
    return program.complete(symbols)


def layout_of(array: Array, sizes: Mapping[str, int], address: int = 0) -> Buffer:
    """Where the array's elements lie at these sizes, if element zero is at `address`."""
    shape = tuple(extent.evaluate(sizes) for extent in array.shape)
    strides = tuple(stride.evaluate(sizes) * array.dtype.itemsize for stride in array.strides)
    return Buffer(address, array.dtype, shape, strides)


def check_type(name: str, array: Array, buffer: Buffer) -> None:
    if buffer.dtype != array.dtype:
        raise _wrong(name, f"has dtype {buffer.dtype}, but the program is compiled for {array.dtype}")
    if len(buffer.shape) != len(array.shape):
        raise _wrong(name, f"has shape {buffer.shape}, but the program is compiled for {array}")


def _buffer(name: str, value: object, array: Array, written: bool) -> Buffer:
    buffer = describe(value)
    if buffer is None:
        raise _wrong(name, f"must be an array, not {_type_of(value)}")
    if isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap):
        raise _wrong(
            name, f"is {_type_of(value)}, whose operations may differ from an array's; pass np.asarray({name})"
        )
    check_type(name, array, buffer)
    if written and not buffer.writeable:
        raise _wrong(name, "is read-only, but the program writes it")
    if written and overlaps_itself(buffer):
        raise _wrong(name, "is written, but some of its elements share memory")
    return buffer


def _same(a: Buffer, b: Buffer) -> bool:
    return identical(a, b) or (a.shape == b.shape and not a.size)


def _observations(arrays: list[GivenArray], integers: list[GivenInteger]) -> Iterator[tuple[Index, int]]:
    """Expressions with the values found for them. Strides that mean nothing come last."""
    for _, array, buffer in arrays:
        yield from zip(array.shape, buffer.shape, strict=True)
    yield from ((parameter.value, found) for parameter, found in integers)
    for meaningful in True, False:
        for _, array, buffer in arrays:
            for stride, extent, found in zip(array.strides, buffer.shape, buffer.realigned.strides, strict=True):
                if (extent > 1 and buffer.size > 0) == meaningful:
                    yield stride, found // array.dtype.itemsize


def _check_layout(name: str, array: Array, buffer: Buffer, sizes: Mapping[str, int]) -> None:
    for axis, (extent, found) in enumerate(zip(array.shape, buffer.shape, strict=True)):
        if extent.evaluate(sizes) != found:
            raise _wrong(name, f"has shape {buffer.shape}, but axis {axis} must have extent {_spell(extent, sizes)}")
    if not buffer.size:
        return
    layout = layout_of(array, sizes)
    if buffer.is_packed and not overlaps_itself(layout):  # It is copied, and may as well be into this layout.
        return
    strides = layout.strides
    if any(n > 1 and a != b for n, a, b in zip(buffer.shape, buffer.realigned.strides, strides, strict=True)):
        raise _wrong(name, f"has strides {buffer.strides}, but the program is compiled for {strides}")


def _check_overlap(arrays: list[GivenArray], written: frozenset[str]) -> None:
    for m, n in overlapping([buffer for _, _, buffer in arrays]):
        (first, a, _), (second, b, _) = arrays[m], arrays[n]
        if a.storage != b.storage and not written.isdisjoint((a.name, b.name)):
            raise _wrong(second, f"shares memory with {first}, and one of them is written; pass a copy")


def _check_scalar(parameter: ScalarParameter, value: object) -> None:
    """A Python number takes the parameter's dtype if it fits, as it would beside an array in NumPy."""
    dtype = parameter.dtype
    if isinstance(value, np.generic):
        fits = value.dtype == dtype
    elif is_inexact(dtype):
        kinds = (float, complex) if is_complex(dtype) else float
        fits = isinstance(value, kinds) or (type(value) is int and value.bit_length() < 1024)
    elif dtype == BOOL:
        fits = type(value) is bool
    else:
        fits = type(value) is int and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
    if not fits:
        expected = type(dtype.type(0).item()).__name__ if parameter.weak else dtype
        raise _wrong(parameter.name, f"must be a number of type {expected}, not {_type_of(value)}")


def _spell(expression: Index, sizes: Mapping[str, int]) -> str:
    return str(expression) if expression.is_constant else f"{expression} = {expression.evaluate(sizes)}"


def _type_of(value: object) -> str:
    return f"a value of type {type(value).__name__}"


def _wrong(name: str, problem: str) -> ArgumentError:
    return ArgumentError(f"argument {name} {problem}", argument=name)
