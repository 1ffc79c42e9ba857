"""How often each part of a kernel's IR runs, found by following a few hundred warps through it at once.

Each warp of the sample stands for many. At a loop it takes one iteration, and then stands for all of them:

    for k in range(n)       weight *= n, and k is spread evenly over the sample
      if k < thread         the weight of the lanes that fail is set to zero
        S                   S runs sum(weight) times

So the time taken depends on the length of the code, and not on the sizes. The count is exact where nothing is under a
condition, and else within some per cent. The host's code is followed in the same way, with warps of one lane.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, reduce
from itertools import groupby
from math import ceil
from typing import Any

import numpy as np

from polysched.cost.workload import UNBOUNDED_TRIPS
from polysched.lower.ir import For, GridLoop, If, Let, LetValue, Move, Node, Run
from polysched.model.atomics import AtomicUpdate, InPart, Seldom
from polysched.model.expressions import Apply, Expression, IndexValue, choice_by_index, conjuncts, loads_of, postorder
from polysched.model.index import Index, Operator, index
from polysched.model.statements import Assign, Body, Instruction, Leave, substituted

SAMPLES, _STRETCHES = 256, 8
# So many iterations of an innermost loop show which addresses it comes back to.
_MOST_TURNS = 64
# An integer, or an array of them with a row for each warp and, if they differ, a column for each lane.
Numbers = Any

# Multiples of their roots are spread evenly, alone and together.
_PRIMES = 5, 2, 3, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53


def _quotient(operands: list[Numbers], divide: Callable[[Numbers, Numbers], Numbers]) -> Numbers:
    """Dividing by zero gives zero, in NumPy as in an `Index`."""
    dividend, divisor = operands
    if isinstance(divisor, int):
        return divide(dividend, divisor) if divisor else 0
    with np.errstate(divide="ignore"):
        return divide(dividend, divisor)


_OPERATORS: dict[Operator, Callable[[list[Numbers]], Numbers]] = {
    "mul": lambda v: reduce(np.multiply, v),
    "div": lambda v: _quotient(v, np.floor_divide),
    "mod": lambda v: _quotient(v, np.remainder),
    "min": lambda v: reduce(np.minimum, v),
    "max": lambda v: reduce(np.maximum, v),
    "select": lambda v: np.where(*v),
    "ge": lambda v: v[0] >= 0,
    "eq": lambda v: v[0] == 0,
    "not": lambda v: np.logical_not(v[0]),
    "and": lambda v: reduce(np.logical_and, v),
    "or": lambda v: reduce(np.logical_or, v),
}


def evaluate(value: Index, values: Mapping[str, Numbers]) -> Numbers:
    """`Index.evaluate`, over arrays."""
    result: Numbers = value.constant
    for atom, factor in value.terms:
        if isinstance(atom, str):
            term = values[atom]
        else:
            term = _OPERATORS[atom.operator]([evaluate(operand, values) for operand in atom.operands])
        if value.atom is not None:
            return term
        result = result + (term if factor == 1 else factor * term)
    return result


@cache
def fractions(dimension: int) -> Numbers:
    """A column with one number in each of `SAMPLES` equal parts of [0, 1), in an order of the dimension's own.

    The numbers are off the middles of their parts, since those would meet the same column of every row of a matrix.
    """
    count = np.arange(SAMPLES)
    root = _PRIMES[(dimension - 1) % len(_PRIMES)] ** 0.5
    ranks = (count * root % 1).argsort().argsort() if dimension else count
    offsets = 0.1 + 0.8 * (count * count * root % 1)
    return ((ranks + offsets) / SAMPLES)[:, None]


def spread(count: Numbers, dimension: int) -> Numbers:
    """For each warp of the sample, one of `range(count)`."""
    return (fractions(dimension) * count).astype(np.int64)


@dataclass(frozen=True)
class Warp:
    """The lanes of one warp that come to a statement, at the `values` of its variables.

    `in_turn` has the values in the first of the `trips` iterations of the innermost loop, with a row for each.
    """

    lanes: Numbers
    values: Mapping[str, Numbers]
    in_turn: Mapping[str, Numbers]
    trips: float


@dataclass(frozen=True)
class Sample:
    """`weight` is the number of threads that each lane stands for. `dimension` is the next that `spread` may use.

    `hardware` names the variables that tell threads or blocks apart. The `loop` around is the innermost, with its
    `trips` and the `definitions` made inside it.
    """

    values: Mapping[str, Numbers]
    weight: Numbers
    dimension: int = 0
    hardware: frozenset[str] = frozenset()
    loop: For | None = None
    trips: float = 1
    definitions: tuple[Let, ...] = ()

    @cached_property
    def threads(self) -> float:
        return float(self.weight.sum())

    @cached_property
    def warps(self) -> float:
        return float(self._heaviest.sum())

    @cached_property
    def _heaviest(self) -> Numbers:
        return self.weight.max(axis=1)

    def where(self, holds: Numbers) -> Sample:
        return self if holds is True or np.all(holds) else replace(self, weight=self.weight * holds)

    @cached_property
    def one_warp(self) -> Warp:
        """One from the middle of those with the most lanes at work."""
        counts = np.count_nonzero(self.weight, axis=1)
        fullest = np.flatnonzero(counts == counts.max())
        row = fullest[len(fullest) // 2]
        lanes = np.flatnonzero(self.weight[row])
        values = {}
        for name, value in self.values.items():
            is_shared = not isinstance(value, np.ndarray) or not value.ndim
            values[name] = value if is_shared else int(value[row, 0]) if value.shape[1] == 1 else value[row, lanes]
        in_turn = dict(values)
        if self.loop:
            turns = np.arange(min(max(round(self.trips), 1), _MOST_TURNS))[:, None]
            in_turn[self.loop.variable] = evaluate(self.loop.first, values) + self.loop.step * turns
            for definition in self.definitions:
                in_turn[definition.variable] = evaluate(definition.value, in_turn)
        return Warp(lanes, values, in_turn, self.trips)


@dataclass(frozen=True)
class Visit:
    """So many `threads`, in so many `warps`, come to a `node`: a loop, a branch, a statement or a move.

    `inner` is a loop's body, or what a branch does if its condition holds. A loop has so many `trips` as a mean, and
    `longest` in the slowest thread. A branch `diverges` if threads or blocks may take different sides.
    """

    node: Node
    threads: float
    warps: float
    inner: Sequence[Visit] = ()
    otherwise: Sequence[Visit] = ()
    trips: float = 1
    longest: float = 1
    diverges: bool = False
    sample: Sample = field(kw_only=True, repr=False)


def visits(nodes: Iterable[Node], sample: Sample) -> list[Visit]:
    """Those of `nodes` that some warp of the sample comes to."""
    found = []
    for node in _joined(map(_by_cases, nodes)) if sample.threads else ():
        match node:
            case Let():
                sample = _defining(sample, node)
            case LetValue():  # A count from data.
                sample = _defining(sample, Let(node.variable, index(UNBOUNDED_TRIPS)))
            case For():
                found.append(_loop(node, sample))
            case GridLoop():
                first, step = index(f"@blockIdx.{node.axis}"), int(np.max(sample.values[f"@gridDim.{node.axis}"]))
                found.append(_loop(For(node.variable, first, node.extent - 1, step, node.body, False), sample))
            case If():
                found.append(_branch(node, sample))
            case Run():
                found += _run(node, sample)
            case Move():
                found.append(Visit(node, sample.threads, sample.warps, sample=sample))
    return found


def _run(node: Run, sample: Sample) -> Iterator[Visit]:
    """Updates that keep to a part of an array are made by that share of the threads. The others only test."""
    usual = [_only_tested(body, Seldom) for body in node.bodies]
    cases = [(usual, sample)]
    if part := next((test for body in usual for test in _conditions(body) if isinstance(test, InPart)), None):
        share = 1 / ceil(np.max(evaluate(part.extent, sample.values)) / part.length)
        inside, outside = (replace(sample, weight=sample.weight * some) for some in (share, 1 - share))
        cases = [(usual, inside), ([_only_tested(body, InPart) for body in usual], outside)]
    for bodies, some in cases:
        if some.threads:
            yield Visit(Run(tuple(bodies)), some.threads, some.warps, sample=some)


def _conditions(body: Body) -> list[Expression]:
    update = body.value if isinstance(body, Assign) else None
    return conjuncts(update.condition) if isinstance(update, AtomicUpdate) else []


def _only_tested(body: Body, failing: type[Expression]) -> Body:
    """Of an atomic update with a condition of the kind that is `failing`, only its conditions."""
    tests = _conditions(body)
    if any(isinstance(test, failing) for test in tests):
        return Instruction("test", values=tuple(tests), collective=False)
    return body


def _by_cases(node: Node) -> Node:
    """An unrolled loop that chooses by its own counter, written out. A compiler keeps one case in each iteration."""
    if not isinstance(node, For) or not node.unroll or not all(map(_assigns, node.body)):
        return node
    bodies = [body for run in node.body if isinstance(run, Run) for body in run.bodies if isinstance(body, Assign)]
    choices = filter(None, map(choice_by_index, postorder(body.value for body in bodies)))
    has_cases = any(choice.condition.variables == {node.variable} for choice in choices)
    if not has_cases or not node.first.is_constant or not node.last.is_constant:
        return node
    values = range(node.first.constant, node.last.constant + 1, node.step)
    return Run(tuple(_case(body, node.variable, value) for value in values for body in bodies))


def _case(body: Assign, variable: str, value: int) -> Body:
    """The cases that are not taken go first, which spares substituting in them."""
    chosen = body.value
    while (choice := choice_by_index(chosen)) and choice.condition.variables == {variable}:
        chosen = choice.then if choice.condition.evaluate({variable: value}) else choice.otherwise
    return substituted(Assign(body.target, chosen), {variable: index(value)})


def _joined(nodes: Iterable[Node]) -> Iterator[Node]:
    """Assignments in a row are one piece of code to a compiler, which loads an element once for all of them."""
    for are_assignments, run in groupby(nodes, _assigns):
        if are_assignments:
            yield Run(tuple(body for node in run if isinstance(node, Run) for body in node.bodies))
        else:
            yield from run


def _assigns(node: Node) -> bool:
    return isinstance(node, Run) and all(isinstance(body, Assign) for body in node.bodies)


def _defining(sample: Sample, definition: Let) -> Sample:
    values = {**sample.values, definition.variable: evaluate(definition.value, sample.values)}
    hardware = sample.hardware
    if not hardware.isdisjoint(definition.value.variables):
        hardware |= {definition.variable}
    return replace(sample, values=values, hardware=hardware, definitions=(*sample.definitions, definition))


def _loop(loop: For, sample: Sample) -> Visit:
    first, last = evaluate(loop.first, sample.values), evaluate(loop.last, sample.values)
    trips = np.maximum((last - first) // loop.step + 1, 0)
    if most := _trips_from_data(loop, int(np.max(trips)), sample.threads):
        trips = np.minimum(trips, most)
    values = {**sample.values, loop.variable: first + loop.step * spread(trips, sample.dimension)}
    inside = Sample(values, sample.weight * trips, sample.dimension + 1, sample.hardware, loop)
    mean = inside.warps / sample.warps
    body = visits(loop.body, replace(inside, trips=mean))
    diverges = not sample.hardware.isdisjoint(loop.first.variables | loop.last.variables)
    longest = _longest(trips, sample) if diverges else mean
    return Visit(loop, sample.threads, sample.warps, body, trips=mean, longest=longest, sample=sample)


def _longest(trips: Numbers, sample: Sample) -> float:
    """The most trips of any thread in a launch, as a mean. Neighbours in the sample are from launches close in time."""
    at_work = sample.weight > 0
    most = (trips * at_work).reshape(_STRETCHES, -1).max(axis=1)
    return float(most[at_work.reshape(_STRETCHES, -1).any(axis=1)].mean())


def counters_of(tests: Iterable[Expression]) -> dict[Index, Expression]:
    """The indices that some tests hold below a count from data, each with its count."""
    found = {}
    for test in (part for whole in tests for part in conjuncts(whole)):
        match test:
            case Apply(_, "less", (IndexValue(_, counter), count)) if loads_of(count):
                found[counter] = count
    return found


def assumed_trips(count: Expression, bound: float, rows: float) -> float:
    """For a loop that ends at a `count` from data, in each of some `rows`. Its `bound` is that of all rows together.

    A loop that a flag gives all of its iterations or none is a repair. That is rare, so it ends at its first test.
    """
    match count:
        case Seldom():
            return 1
        case Apply(_, "where", (_, then, otherwise)) if not loads_of(then) and not loads_of(otherwise):
            return 1
    return max(bound / max(rows, 1), UNBOUNDED_TRIPS)


def _trips_from_data(loop: For, bound: int, threads: float) -> int | None:
    """None unless the loop ends at a count from data. Where it steps through a row, so many threads share the row."""
    bodies = (body for node in _unconditional(loop.body) if isinstance(node, Run) for body in node.bodies)
    for counter, count in counters_of(body.test for body in bodies if isinstance(body, Leave)).items():
        if (slope := counter.slope(loop.variable)) and slope.constant:
            team = abs(slope.constant) * loop.step
            return ceil(assumed_trips(count, bound * team, threads / team) / team)
    return None


def _unconditional(nodes: Iterable[Node]) -> Iterable[Node]:
    for node in nodes:
        yield from _unconditional((*node.then, *node.otherwise)) if isinstance(node, If) else [node]


def _branch(branch: If, sample: Sample) -> Visit:
    holds = np.asarray(evaluate(branch.condition, sample.values), bool)
    then = visits(branch.then, sample.where(holds)) if holds.any() else []
    otherwise = visits(branch.otherwise, sample.where(~holds)) if branch.otherwise and not holds.all() else []
    diverges = not sample.hardware.isdisjoint(branch.condition.variables)
    return Visit(branch, sample.threads, sample.warps, then, otherwise, diverges=diverges, sample=sample)
