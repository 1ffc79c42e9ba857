"""From specifications and examples to the program's parameters, argument arrays and symbols."""

from __future__ import annotations

import ast
import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from polysched.arguments.buffers import Buffer, describe, identical, is_array, overlapping, overlaps_itself
from polysched.arguments.trees import flatten, is_data, leaf_names, parts_of, unflatten
from polysched.errors import ArgumentError
from polysched.frontend.constants import Choice, Group
from polysched.frontend.limits import check_limit
from polysched.frontend.tracing.builders import cast
from polysched.frontend.tracing.facts import ROOT
from polysched.frontend.tracing.recorder import Recorder, Shape, TensorStorage
from polysched.frontend.tracing.tracers import Tensor, scalar, size, whole
from polysched.model.arrays import Array, dense_strides
from polysched.model.dtypes import BY_NAME, COMPLEX128, FLOAT64, INT64, NAMES, DType
from polysched.model.expressions import IndexValue, Scalar
from polysched.model.index import ONE, Index, at_least, equal, index, product, total
from polysched.model.signature import (
    ArrayParameter,
    ConstantParameter,
    ImplicitParameter,
    Parameter,
    ScalarParameter,
    SizeParameter,
    Structure,
)
from polysched.model.sizes import Requirement, Sizes
from polysched.polyhedra.names import fresh
from polysched.process.imports import lazy_imports

with lazy_imports():
    from numpy import ma

# Up to this, 32-bit indices leave room for a tile past the end.
SMALL = 2**30

_SPECIFICATION = re.compile(r"\s*(\w+)\s*\[(.*)\]\s*", re.DOTALL)
_SIZE_NAME = re.compile(r"[A-Z][A-Z0-9_]*")


class BoundArguments(NamedTuple):
    """The arguments by name, in the function's order. Those in `*args` are called args0, args1 and so on.

    Once it is `flattened`, `values` has the leaves in place of the trees, and `trees` is as in `Signature`. `repeats`
    then maps the number of a container or an array that was given before, as `parts_of` counts, to its first number.
    """

    values: dict[str, Any]
    positional: int
    defaults: dict[str, Any]
    omitted: frozenset[str]
    trees: tuple[tuple[str, Structure | None], ...] = ()
    repeats: Mapping[int, int] = {}

    def leaves(self, specs: bool = False) -> tuple[list[Any], tuple[tuple[str, Structure | None], ...]]:
        """The leaves of the arguments, and their structures. The floats of a default are not worth a tree."""
        leaves: list[Any] = []
        counts = _is_data_or_specification if specs else is_data
        trees = [
            (name, flatten(x, leaves, is_array if name in self.omitted else counts)) for name, x in self.values.items()
        ]
        return leaves, tuple(trees)

    def flattened(self, specs: bool = False) -> BoundArguments:
        leaves, trees = self.leaves(specs)
        firsts, repeats = dict[int, int](), {}
        for number, part in enumerate(parts_of(trees, self.values.values())):
            if (first := firsts.setdefault(id(part), number)) != number and not isinstance(part, str):
                repeats[number] = first
        if not any(structure for _, structure in trees):
            return self._replace(repeats=repeats)
        names, taken, omitted = [], set(self.values), set()
        for argument, structure in trees:
            for wanted in leaf_names(argument, structure):
                names.append(name := fresh(wanted, taken, "_") if structure else argument)
                taken.add(name)
                omitted |= {name} if argument in self.omitted else set()
        values = dict(zip(names, leaves, strict=True))
        return self._replace(values=values, omitted=frozenset(omitted), trees=trees, repeats=repeats)

    def is_leaf(self, name: str) -> bool:
        """Whether one of the `values` comes from a tree."""
        return bool(self.trees) and (name, None) not in self.trees

    def arguments(self, values: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and the keyword arguments of a call like this one, with other `values`."""
        leaves, trees = iter(values), self.trees or [(name, None) for name in self.values]
        named = [(name, unflatten(structure, leaves)) for name, structure in trees]
        return tuple(value for _, value in named[: self.positional]), dict(named[self.positional :])


def _is_data_or_specification(value: object) -> bool:
    if isinstance(value, str):
        return value.partition("[")[0].strip() in BY_NAME or value == "size"
    return is_data(value)


def _is_numpy_function(function: Callable[..., Any]) -> bool:
    """Such a function's signature is of no use: it is missing in older NumPy, and has markers for its defaults."""
    inner = function.func if isinstance(function, partial) else function
    return isinstance(inner, np.ufunc) or getattr(inner, "__module__", None) == "numpy"


def bind(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> BoundArguments:
    try:
        signature = inspect.signature((lambda *args, **kwargs: None) if _is_numpy_function(function) else function)
        given = signature.bind(*args, **kwargs).arguments
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{getattr(function, '__name__', 'the function')}: {error}") from error
    values: dict[str, Any] = {}
    positional = 0
    for name, parameter in signature.parameters.items():
        if parameter.kind == parameter.VAR_POSITIONAL:
            for n, value in enumerate(given.get(name, ())):
                values[fresh(f"{name}{n}", {*signature.parameters, *kwargs}, "_")] = value
        elif parameter.kind == parameter.VAR_KEYWORD:
            values |= given.get(name, {})
        else:
            values[name] = given.get(name, parameter.default)
        if parameter.kind < parameter.KEYWORD_ONLY:
            positional = len(values)
    defaults = {name: p.default for name, p in signature.parameters.items() if p.default is not p.empty}
    return BoundArguments(values, positional, defaults, frozenset(defaults) - given.keys())


class Arguments:
    """`fixed` names the symbols that are to keep their example values after all.

    `as_sizes` names the arguments that are NumPy's integers, but bound a loop or an array, and so are sizes.
    `choice` says which floats are data. Of the `symbolic` sizes that are `ragged`, no divisor is assumed.
    """

    def __init__(
        self,
        call: BoundArguments,
        symbolic: frozenset[tuple[str, int | None]],
        specs: bool,
        fixed: frozenset[str],
        choice: Choice,
        as_sizes: frozenset[str] = frozenset(),
        ragged: frozenset[tuple[str, int | None]] = frozenset(),
    ) -> None:
        self.call, self.symbolic, self.fixed, self._choice = call, symbolic, fixed, choice
        self._as_sizes, self._ragged = as_sizes, ragged
        self._size_types: dict[str, DType] = {}
        self.sizes = Sizes()
        self.examples: dict[str, int] = {}
        self.arrays: dict[str, Array] = {}
        self.buffers: dict[str, Buffer] = {}
        self._shared: dict[int, Index] = {}
        given = {name: value for name, value in call.values.items() if name not in call.omitted}
        texts = {name: value for name, value in given.items() if specs and isinstance(value, str)}
        self._named = set(size_names_in(texts.values()))
        self._named |= {text for name, text in texts.items() if _SIZE_NAME.fullmatch(text) and not call.is_leaf(name)}
        self.parameters = tuple(
            self._specified(name, value) if name in texts else self._example(name, value)
            for name, value in call.values.items()
        )
        wholes = {n.atom for array in self.arrays.values() for n in array.shape + array.strides}
        wholes |= {p.value.atom for p in self.parameters if isinstance(p, SizeParameter)}
        if loose := [symbol for symbol in self.sizes.symbols if symbol not in wholes]:
            raise ArgumentError(f"the size {loose[0]} must be the whole of some extent, or an argument of its own")

    def _specified(self, name: str, text: str) -> Parameter:
        if name in self._as_sizes:
            self._size_types[name], text = BY_NAME[text], "size"
        if text in BY_NAME:
            return ScalarParameter(name, BY_NAME[text], weak=False)
        if text in self._named or text == "size":
            return SizeParameter(name, self._symbol(name if text == "size" else text))
        if "[" not in text and "]" not in text:
            return ConstantParameter(name, text)
        parts = _SPECIFICATION.fullmatch(text)
        if parts is None or parts[1] not in BY_NAME:
            raise ArgumentError(
                f"{name}={text!r} is not like 'f32[M,1024]'; the dtypes are {', '.join(BY_NAME)}", argument=name
            )
        extents = parts[2].removesuffix(",").split(",") if parts[2].strip() else []
        shape = tuple(self._extent(name, extent.strip()) for extent in extents)
        check_limit("axes in an array", len(shape))
        self.arrays[name] = Array(name, BY_NAME[parts[1]], shape, dense_strides(shape))
        return ArrayParameter(name, name)

    def _extent(self, name: str, text: str) -> Index:
        wrong = bad_argument(name, f"has the extent {text!r}: expected a number, a name, or a sum like 2*N+1")

        def value(node: ast.expr) -> Index:
            match node:
                case ast.Name():
                    return self._symbol(node.id)
                case ast.Constant(value=int() as number) if number < 2**63:
                    return index(number)
                case ast.BinOp(op=ast.Add() | ast.Sub()):
                    return value(node.left) + value(node.right) * (1 if isinstance(node.op, ast.Add) else -1)
                case ast.BinOp(op=ast.Mult()):
                    return value(node.left) * value(node.right)
            raise wrong

        try:
            extent = self._symbol(text) if text.isidentifier() else value(ast.parse(text, mode="eval").body)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise wrong from None
        if not extent.is_affine or (extent.is_constant and extent.constant < 0):
            raise wrong
        self._require(at_least(extent, 0), f"an extent of {name}")
        return extent

    def _symbol(self, name: str) -> Index:
        if name not in self.sizes.symbols:
            self.sizes = replace(self.sizes, symbols=(*self.sizes.symbols, name))
            if name not in self.examples:
                self._require(at_least(index(name), 0), "a size")
        return index(name)

    def _require(self, condition: Index, reason: str) -> None:
        self.sizes = self.sizes.require(Requirement(condition, reason))

    def _example(self, name: str, value: Any) -> Parameter:
        if name in self._as_sizes:
            self._size_types[name], value = value.dtype, int(value)
        is_float = isinstance(value, float | complex | np.inexact)
        may_be_held = is_float and (self.call.is_leaf(name) or name in self._choice.counting)
        if may_be_held and not self._choice.is_data(name, Group.FLOATS):
            return ConstantParameter(name, value)
        if isinstance(value, np.generic) and not isinstance(value, np.str_):
            return ScalarParameter(name, _element_type(name, value.dtype), weak=False)
        if isinstance(value, float | complex):
            return ScalarParameter(name, FLOAT64 if isinstance(value, float) else COMPLEX128, weak=True)
        if type(value) is int:
            varies = (name, None) in self.symbolic and abs(value) < 2**62
            divisor = 1 if (name, None) in self._ragged else 16
            return SizeParameter(name, self._varying(name, value, value > 0, divisor) if varies else index(value))
        if (buffer := describe(value)) is None:
            return ConstantParameter(name, value)
        if type(value) is not np.ndarray and isinstance(value, np.matrix | ma.MaskedArray):
            raise bad_argument(name, f"is a {type(value).__name__}, whose operations differ from an array's")
        _element_type(name, buffer.dtype)
        check_limit("axes in an array", len(buffer.shape))
        for other, seen in self.buffers.items():
            if buffer.address == seen.address and _is_one_array(buffer, seen):
                return ArrayParameter(name, other)
        shape: Shape = ()
        for axis, extent in enumerate(buffer.shape):
            varies, divisor = (name, axis) in self.symbolic, 1 if (name, axis) in self._ragged else 16
            shape += (self._varying(f"{name}_{axis}", extent, divisor=divisor) if varies else index(extent),)
        strides = self._strides(name, buffer.realigned, shape)
        self.buffers[name] = buffer
        self.arrays[name] = Array(name, buffer.dtype, shape, strides, misalignment=buffer.realigned.misalignment)
        return ArrayParameter(name, name)

    def _varying(self, name: str, value: int, share: bool = True, divisor: int = 16) -> Index:
        """A symbol for an example value, with what the code may assume of it. 0 and 1 stay constants.

        It may assume the part of `divisor` that divides the example.
        """
        if value in (0, 1):
            return index(value)
        if share and value in self._shared:
            return self._shared[value]
        if type(self.call.values.get(name)) is not int and name not in self._as_sizes:
            name = fresh(name, {*self.call.values, *self._named, *self.examples}, "_")
        else:
            name = fresh(name, {*self._named, *self.examples}, "_")
        if name in self.fixed:
            found = index(value)
        else:
            self.examples[name] = value
            found, reason = self._symbol(name), "this variant"
            self._require(at_least(found, 2) if value > 0 else at_least(-1, found), reason)
            self._require(equal(found % math.gcd(value, divisor, 16), 0), reason)
            if abs(value) <= SMALL:
                self._require(at_least(SMALL, found if value > 0 else -found), reason)
        if share:
            self._shared[value] = found
        return found

    def _strides(self, name: str, buffer: Buffer, shape: Shape) -> Shape:
        steps = [stride // buffer.dtype.itemsize for stride in buffer.strides]
        if not buffer.size:
            return dense_strides(shape)
        strides: dict[int, Index] = {}
        spans: list[Index] = []
        dense = ONE
        moving = [axis for axis, extent in enumerate(buffer.shape) if extent > 1]
        for axis in sorted(moving, key=lambda n: (abs(steps[n]), -n)):
            step, sign = abs(steps[axis]), 1 if steps[axis] >= 0 else -1
            if step == dense.evaluate(self.examples):
                strides[axis] = dense * sign
            elif dense.is_constant or not step:
                strides[axis] = index(steps[axis])
            else:
                # What is known to divide a dense stride is likely to divide this one at other sizes too.
                is_ragged = any((name, n) in self._ragged for n in strides)
                known = math.gcd(dense.constant, *(factor for _, factor in dense.terms)) if is_ragged else 16
                strides[axis] = self._varying(f"{name}_stride{axis}", steps[axis], share=False, divisor=known)
            if step:
                dense = strides[axis] * sign * shape[axis]
            # While each axis steps over all of the faster ones, no two elements meet.
            apart = at_least(strides[axis] * sign, total(spans) + 1)
            has_own_symbol = not strides[axis].variables <= product(shape).variables
            if has_own_symbol and apart.evaluate(self.examples):
                self._require(apart, f"the layout of {name}")
            spans.append(strides[axis] * sign * (shape[axis] - 1))
        for count in product(shape), total(spans) + 1:
            if count.evaluate(self.examples) <= SMALL:
                self._require(at_least(SMALL, count), f"the size of {name}")
        for axis in reversed(range(len(shape))):  # Any stride will do for one element: take that of C's order.
            strides.setdefault(axis, strides[axis + 1] * shape[axis + 1] if axis + 1 < len(shape) else ONE)
        return tuple(strides[axis] for axis in range(len(shape)))

    def values(self, recorder: Recorder) -> list[Any]:
        """What the function is called with, in the order of the parameters."""
        extents = (extent.atom for array in self.arrays.values() for extent in array.shape)
        recorder.facts.extents = frozenset(name for name in extents if isinstance(name, str))
        recorder.count_with = self._choice.count_with

        def value(parameter: Parameter) -> Any:
            match parameter:
                case ArrayParameter():  # Two that are the same view need not be the same object.
                    return _traced(recorder, self.arrays[parameter.array])
                case SizeParameter(name, number) if name in self._size_types:
                    return scalar(recorder, cast(IndexValue(INT64, number), self._size_types[name]))
                case SizeParameter():
                    return size(recorder, parameter.value)
                case ScalarParameter():
                    return scalar(recorder, Scalar(parameter.dtype, parameter.name), parameter.weak)
            return parameter.value

        return [value(parameter) for parameter in self.parameters]

    def add(self, name: str, array: object, recorder: Recorder) -> tuple[ImplicitParameter, Tensor]:
        """One more array, which the function has come to while it is traced. Its extents are fixed."""
        parameter = self._example(name, array)
        assert isinstance(parameter, ArrayParameter)
        return ImplicitParameter(name, parameter.array), _traced(recorder, self.arrays[parameter.array])

    def checked_arrays(self, written: set[str], has_loops: bool) -> dict[str, Array]:
        """The argument arrays, where those that share memory with a written one have a label in common."""
        for name, buffer in self.buffers.items():
            if name in written and not buffer.writeable:
                raise bad_argument(name, "is written, but is read-only")
            if name in written and overlaps_itself(buffer):
                raise bad_argument(name, "is written, but some of its elements share memory")
        labels: dict[str, str] = {}
        names = list(self.buffers)
        for first, second in overlapping(list(self.buffers.values())):
            a, b = names[first], names[second]
            if a in written or b in written:
                if has_loops:
                    raise ArgumentError(
                        f"{a} and {b} overlap, and a function with loops writes to one of them", argument=b
                    )
                kept, gone = labels.setdefault(a, a), labels.setdefault(b, b)
                labels = {name: kept if label == gone else label for name, label in labels.items()}
        return {name: replace(array, overlap=labels.get(name)) for name, array in self.arrays.items()}


def _is_one_array(a: Buffer, b: Buffer) -> bool:
    return a.size > 0 and identical(a, b) and a.writeable == b.writeable


def _traced(recorder: Recorder, array: Array) -> Tensor:
    if (name := array.name) not in recorder.storage:
        recorder.storage[name] = TensorStorage(name, array.dtype, array.shape, ROOT, strides=array.strides, name=name)
        if array.strides == dense_strides(array.shape):
            recorder.storage[name].order = tuple(range(len(array.shape)))
    return whole(recorder, recorder.storage[name])


def bad_argument(name: str, problem: str) -> ArgumentError:
    return ArgumentError(f"{name} {problem}", argument=name)


def size_names_in(specifications: Iterable[str]) -> list[str]:
    return [name for text in specifications for name in re.findall(r"[^\W\d]\w*", text.partition("[")[2])]


def _element_type(name: str, dtype: DType) -> DType:
    if dtype not in NAMES:
        raise bad_argument(name, f"has dtype {dtype}; the dtypes are {', '.join(BY_NAME)}")
    return dtype
