"""A plain-Python reference for a program or a schedule: every instance in the tree's order, on NumPy scalars.

It shares nothing with the code generator, and ignores bindings and marks. Each half-precision operation is rounded, as
in NumPy.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from polysched.analysis.evaluation import applied, as_dtype, run_checks, value_of
from polysched.arguments.snapshots import frozen
from polysched.errors import ArgumentError, InternalError, Unsupported
from polysched.frontend.numpy.ufuncs import compute_dtype as widened
from polysched.model.arrays import Array
from polysched.model.dtypes import ACCUMULATORS, BOOL, HALVES, is_float
from polysched.model.expressions import Apply, Element, Expression, Shuffle, postorder
from polysched.model.index import Index
from polysched.model.signature import (
    ArrayParameter,
    ArrayResult,
    ConstantParameter,
    ConstantResult,
    Result,
    Results,
    ScalarParameter,
    SizeParameter,
    SizeResult,
)
from polysched.model.state import State
from polysched.model.statements import Assign, Barrier, Statement
from polysched.model.tree import Loop
from polysched.polyhedra.context import locked
from polysched.polyhedra.sets import SET, constant_bounds
from polysched.program import Program
from polysched.runtime.binding import in_order
from polysched.runtime.call_plan import assembled
from polysched.schedule import Schedule
from polysched.testing.accumulator_operations import operate
from polysched.views.sample import at_sizes, enumerated

MOST_INSTANCES = 2**22

Sizes = Mapping[str, int]
Arrays = dict[str, NDArray[Any]]


def interpret(subject: Program | Schedule | State, /, *args: Any, **kwargs: Any) -> Any:
    """Run the statements on NumPy arguments, writing to them as the function would, and return what it would."""
    state = subject._state if isinstance(subject, Program | Schedule) else subject
    if not isinstance(state, State):
        raise ArgumentError(f"interpret takes a Program or a Schedule, not a value of type {type(subject).__name__}")
    return _run(state, in_order(state.signature, args, kwargs), wide=False)


def interpret_wide(state: State, *values: Any) -> Any:
    """The same, but halves are computed in float32, and rounded only by a cast or a store."""
    return _run(state, values, wide=True)


def _run(state: State, values: Sequence[Any], wide: bool) -> Any:
    for statement in state.statements.values():
        if not isinstance(statement.body, Assign | Barrier):
            hint = 'Compare with a function, or with program.schedule().compile(target="sim").'
            raise Unsupported(f"interpreting {statement.name}, whose body is no assignment,", hint=hint)
    arrays, scalars, sizes = _bind(state, values)
    run_checks(state.sizes.checks, scalars, sizes)
    if (count := count_instances(state, sizes)) > MOST_INSTANCES:
        raise ArgumentError(
            f"the interpreter runs at most {MOST_INSTANCES} instances, and this call has up to {count}: "
            "use smaller sizes, or compare with the function"
        )
    for name, array in state.arrays.items():
        if name not in arrays:
            arrays[name] = _poisoned(array, sizes)
    machine = _Machine(arrays, scalars, wide)
    with np.errstate(all="ignore"):
        for name, point in instance_order(state, sizes):
            statement = state.statements[name]
            machine.run(statement, sizes | dict(zip(statement.iterators, point, strict=True)))
    return _result(state.signature.result, arrays, sizes)


@locked
def count_instances(state: State, sizes: Sizes) -> int:
    """The points in the box around each statement's domain, in all. `sizes` holds the derived sizes too."""
    total = 0
    for statement in state.statements.values():
        if not (points := at_sizes(statement.domain, sizes)).is_empty():
            bounds = (constant_bounds(points, n) for n in range(points.dim(SET)))
            total += math.prod((last or 0) - (first or 0) + 1 for first, last in bounds)
    return total


@locked
def instance_order(state: State, sizes: Sizes) -> list[tuple[str, tuple[int, ...]]]:
    """`(statement name, point)` for every instance, in the tree's order. `sizes` needs only the symbols."""
    sizes = state.sizes.complete(sizes)
    timed = []
    for place in state.places:
        rank = len(state.statements[place.leaf.statement].iterators)
        for row in enumerated(at_sizes(place.times(place.loops).wrap(), sizes)):
            dims, time = iter(row[rank:]), []
            for node, position in place.path:
                time += [next(dims) for _ in node.dims] if isinstance(node, Loop) else [position]
            timed.append((time, row[:rank], place.leaf.statement))
    return [(name, point) for _, point, name in sorted(timed)]


def _bind(state: State, values: Sequence[Any]) -> tuple[Arrays, dict[str, Any], dict[str, int]]:
    arrays: Arrays = {}
    scalars = {}
    # A parameter, an expression of the sizes, the value found for it, and whether that value means anything.
    claims: list[tuple[str, Index, int, bool]] = []
    for parameter, value in zip(state.signature.parameters, values, strict=True):
        name = parameter.name
        match parameter:
            case ArrayParameter():
                array = state.arrays[parameter.array]
                value = arrays[array.name] = np.asarray(value)
                if (value.dtype, value.ndim) != (array.dtype, len(array.shape)):
                    raise ArgumentError(f"{array} was given {value.dtype} of shape {value.shape}", argument=name)
                claims += [(name, *pair, True) for pair in zip(array.shape, value.shape, strict=True)]
                for stride, step, extent in zip(array.strides, value.strides, value.shape, strict=True):
                    claims.append((name, stride, step // value.itemsize, extent > 1 and value.size > 0))
            case SizeParameter():
                claims.append((name, parameter.value, int(value), True))
            case ScalarParameter():
                scalars[name] = np.asarray(value).astype(parameter.dtype)[()]
            case ConstantParameter() if frozen(value) != frozen(parameter.value):
                raise ArgumentError(f"{name} is {value!r}, but was traced as {parameter.value!r}", argument=name)
    # The stride of an axis with one element means nothing, so it gives way to any other claim on its symbol.
    found = {size.atom: n for _, size, n, _ in sorted(claims, key=lambda claim: claim[3])}
    sizes = state.sizes.complete({symbol: found[symbol] for symbol in state.sizes.symbols})
    for name, size, n, matters in claims:
        if matters and size.evaluate(sizes) != n:
            raise ArgumentError(f"{name} has {n} where the program has {size}, with sizes {sizes}", argument=name)
    return arrays, scalars, sizes


def _poisoned(array: Array, sizes: Sizes) -> NDArray[Any]:
    shape, strides = ([n.evaluate(sizes) for n in part] for part in (array.shape, array.strides))
    length = 1 + sum(max(extent - 1, 0) * stride for extent, stride in zip(shape, strides, strict=True))
    return _view(np.full(length, np.array(_poison(array.dtype), array.dtype)), 0, shape, strides)


def _poison(dtype: np.dtype[Any]) -> Any:
    if dtype.names:
        return tuple(_poison(dtype[name]) for name in dtype.names)
    return np.nan if is_float(dtype) else True if dtype == BOOL else np.iinfo(dtype).max // 3


def _view(base: NDArray[Any], offset: int, shape: list[int], strides: list[int]) -> NDArray[Any]:
    start = as_strided(base, (2,), (offset * base.itemsize,))[1:]
    return as_strided(start, shape, [stride * base.itemsize for stride in strides])


class _Machine:
    def __init__(self, arrays: Arrays, scalars: Mapping[str, Any], wide: bool) -> None:
        self.arrays = arrays
        self.scalars = scalars
        self.wide = wide
        self.nodes: dict[Statement, list[Expression]] = {}

    def run(self, statement: Statement, variables: Sizes) -> None:
        if not isinstance(body := statement.body, Assign):
            return
        if statement not in self.nodes:
            if body.target.dtype != body.value.dtype:
                raise InternalError(f"{statement.name} assigns {body.value.dtype} to {body.target.dtype}")
            self.nodes[statement] = postorder([*body.target.children, body.value])
        values: dict[Expression, Any] = {}
        for node in self.nodes[statement]:
            values[node] = self.value(node, values, variables)
        if (at := self.locate(body.target, values, variables)) is not None:
            self.arrays[body.target.array][at] = values[body.value]

    def value(self, node: Expression, values: Mapping[Expression, Any], variables: Sizes) -> Any:
        match node:
            case Element():
                at = self.locate(node, values, variables)
                return np.zeros((), node.dtype)[()] if at is None else self.arrays[node.array][at]
            case Apply(dtype, name, parts) if name != "where" and (
                dtype in ACCUMULATORS or parts[0].dtype in ACCUMULATORS
            ):
                return operate(name, dtype, [values[part] for part in parts])
            case Apply() if self.wide and any(part.dtype in HALVES for part in node.operands):
                operands = [as_dtype(values[part], widened(part.dtype)) for part in node.operands]
                return applied(
                    node.operation, node.dtype if node.operation == "cast" else widened(node.dtype), operands
                )
            case Shuffle():
                raise Unsupported("interpreting Shuffle")
        return value_of(node, values, self.scalars, variables)

    def locate(self, element: Element, values: Mapping[Expression, Any], variables: Sizes) -> tuple[int, ...] | None:
        if not element.guard.evaluate(variables):
            return None
        array = self.arrays[element.array]
        if array.dtype != element.dtype:
            raise InternalError(f"{element.array} holds {array.dtype}, not {element.dtype}")
        at = tuple(int(s.evaluate(variables) if isinstance(s, Index) else values[s]) for s in element.subscripts)
        if not all(0 <= n < extent for n, extent in zip(at, array.shape, strict=True)):
            raise InternalError(f"{element.array}{list(at)} is outside {array.shape}, at {variables}")
        return at


def _result(result: Result, arrays: Arrays, sizes: Sizes) -> Any:
    match result:
        case ArrayResult():
            array = arrays[result.array]
            if result.shape is not None:
                shape, strides = ([n.evaluate(sizes) for n in part] for part in (result.shape, result.strides))
                array = _view(array, 0 if result.offset is None else result.offset.evaluate(sizes), shape, strides)
            return array[()] if result.scalar else array
        case SizeResult(value):
            return value.evaluate(sizes)
        case ConstantResult(constant):
            return constant
        case Results(kind, items, keys):
            parts = [_result(item, arrays, sizes) for item in items]
            if kind in ("wide", "choice"):
                return assembled(kind, parts)
            return dict(zip(keys, parts, strict=True)) if kind == "dict" else parts if kind == "list" else tuple(parts)
