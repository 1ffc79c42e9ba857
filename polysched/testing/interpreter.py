"""A plain-Python reference for a program or a schedule: every instance in the tree's order, on NumPy scalars.

It shares nothing with the code generator, and ignores bindings and marks. Each half-precision operation is rounded, as
in NumPy.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polysched.analysis.evaluation import applied, as_dtype, run_checks, value_of
from polysched.analysis.exits import exit_of, is_endless
from polysched.analysis.spans import outer_names
from polysched.arguments.buffers import Buffer
from polysched.arguments.copies import laid_out
from polysched.arguments.snapshots import frozen
from polysched.errors import ArgumentError, InternalError, Unsupported
from polysched.frontend.numpy.ufuncs import compute_dtype as widened
from polysched.model.affine import from_function, from_set
from polysched.model.dtypes import ACCUMULATORS, BOOL, HALVES, is_inexact
from polysched.model.expressions import Apply, Element, Expression, Shuffle, postorder, substitute
from polysched.model.index import Index, all_of, at_least
from polysched.model.signature import ArrayParameter, ConstantParameter, ScalarParameter, SizeParameter
from polysched.model.state import State
from polysched.model.statements import Assign, Barrier, Statement
from polysched.model.tree import Loop
from polysched.polyhedra.context import locked
from polysched.polyhedra.sets import SET, at_sizes, constant_bounds, enumerated
from polysched.program import Program
from polysched.runtime.argument_parts import with_parts
from polysched.runtime.binding import by_position, check_type, in_order, layout_of, read_sizes
from polysched.runtime.results import result_getter, result_layouts
from polysched.schedule import Schedule
from polysched.testing.accumulator_operations import operate

MOST_INSTANCES = 2**22
# A loop that only data ends is run for so many iterations, and the whole again with more if that is not enough.
_FIRST_BOUND = 16

Sizes = Mapping[str, int]
Arrays = dict[str, NDArray[Any]]


def interpret(subject: Program | Schedule | State, /, *args: Any, **kwargs: Any) -> Any:
    """Run the statements on NumPy arguments, writing to them as the function would, and return what it would."""
    state = subject._state if isinstance(subject, Program | Schedule) else subject
    if not isinstance(state, State):
        raise ArgumentError(f"interpret takes a Program or a Schedule, not a value of type {type(subject).__name__}")
    values, arguments = in_order(state.signature, args, kwargs), by_position(state.signature, args, kwargs)
    return with_parts(state.signature, arguments, lambda: _run(state, values, wide=False))


def interpret_in_order(state: State, *values: Any) -> Any:
    """The same, with one value for each parameter."""
    return _run(state, values, wide=False)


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
    originals = {name: arrays[name].copy() for name in state.written if name in arrays and state.sizes.unbounded}
    bound = _FIRST_BOUND
    while not _ran_to_the_end(replace(state, sizes=state.sizes.with_bound(bound)), state, arrays, scalars, sizes, wide):
        bound *= 4
        for name, original in originals.items():
            arrays[name][...] = original
    layouts = result_layouts(state.signature.result, state.arrays, sizes)
    positions = {name: position for position, name in enumerate(arrays)}
    return result_getter(state.signature.result, sizes, layouts, positions)(list(arrays.values()))


def _ran_to_the_end(
    bounded: State, state: State, arrays: Arrays, scalars: Mapping[str, Any], sizes: Sizes, wide: bool
) -> bool:
    """Run every instance of `bounded`, idle ones too. False if a loop that only data ends in `state` needs more."""
    sizes = bounded.sizes.complete(sizes)
    if (count := count_instances(bounded, sizes)) > MOST_INSTANCES:
        raise ArgumentError(
            f"the interpreter runs at most {MOST_INSTANCES} instances, and this call has up to {count}: "
            "use smaller sizes, or compare with the function"
        )
    for name, array in state.arrays.items():
        if array.role != "argument":
            (arrays[name],) = laid_out([layout_of(array, sizes)])
            arrays[name][...] = np.array(_poison(array.dtype), array.dtype)
    runner, last_tests = _StatementRunner(arrays, scalars, wide), _last_tests(state, sizes)
    with np.errstate(all="ignore"):
        for name, point in instance_order(bounded, sizes):
            statement = state.statements[name]
            variables = {**sizes, **dict(zip(statement.iterators, point, strict=True))}
            if any(is_late.evaluate(variables) and runner.holds(test, variables) for is_late, test in last_tests[name]):
                return False
            runner.run(statement, variables)
    return True


@locked
def _last_tests(state: State, sizes: Sizes) -> dict[str, list[tuple[Index, Expression]]]:
    """For each statement and each loop with no bound around it: which instances are in its later half, and its test."""
    found: dict[str, list[tuple[Index, Expression]]] = {name: [] for name in state.statements}
    for place in state.places if state.sizes.unbounded else ():
        statement = state.statements[place.leaf.statement]
        for loop in (loop for loop in place.loops if is_endless(state, loop)):
            stop = exit_of(state, loop)
            assert stop is not None
            dims = [from_function(value, statement.iterators) for value in place.values(stop.loops)]
            first, last = constant_bounds(at_sizes(place.times([loop]).range(), sizes))
            is_late = all_of(
                from_set(place.leaf.instances, statement.iterators), at_least(dims[-1] * 2, (first or 0) + (last or 0))
            )
            test = substitute(stop.test, dict(zip(outer_names(stop.loops), dims, strict=True)))
            found[statement.name].append((is_late, test))
    return found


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
    """Unlike a kernel, the interpreter minds neither alignment nor overlap."""
    arrays: Arrays = {}
    scalars, layouts, integers = {}, [], []
    for parameter, value in zip(state.signature.parameters, values, strict=True):
        match parameter:
            case ArrayParameter(name, array):
                value = arrays[array] = np.asarray(value)
                layouts.append((name, state.arrays[array], Buffer(0, value.dtype, value.shape, value.strides)))
                check_type(*layouts[-1])
            case SizeParameter():
                integers.append((parameter, int(value)))
            case ScalarParameter(name, dtype):
                scalars[name] = as_dtype(value, dtype)
            case ConstantParameter(name, traced) if frozen(value) != frozen(traced):
                raise ArgumentError(f"{name} is {value!r}, but was traced as {traced!r}", argument=name)
    return arrays, scalars, read_sizes(state.sizes, layouts, integers)


def _poison(dtype: np.dtype[Any]) -> Any:
    if dtype.names:
        return tuple(_poison(dtype[name]) for name in dtype.names)
    return np.nan if is_inexact(dtype) else True if dtype == BOOL else np.iinfo(dtype).max // 3


class _StatementRunner:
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

    def holds(self, test: Expression, variables: Sizes) -> bool:
        values: dict[Expression, Any] = {}
        for node in postorder([test]):
            values[node] = self.value(node, values, variables)
        return bool(values[test])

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
