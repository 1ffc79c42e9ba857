"""What no schedule can avoid: to load the arguments and store the results once, and the source's own arithmetic."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from polysched.analysis.folds import update_of
from polysched.cost.operations import SLOW, calls_library, instructions_of, is_double, operations
from polysched.cost.sampling import assumed_trips, counters_of, evaluate, spread
from polysched.model.affine import from_set
from polysched.model.dtypes import HALVES
from polysched.model.expressions import (
    Apply,
    Element,
    Expression,
    IndexValue,
    factors_of,
    loads_of,
    postorder,
    variables_of,
)
from polysched.model.index import ZERO
from polysched.model.state import State, memoized
from polysched.model.statements import Assign, Statement
from polysched.model.tree import Node, parts_of, statement_names
from polysched.polyhedra.sets import at_sizes, constant_bounds


@dataclass
class Work:
    """Of the `instructions`, some are `doubles`. Multiply-adds of halves are `half_products` instead."""

    bytes: float = 0
    instructions: float = 0
    doubles: float = 0
    half_products: float = 0


def compulsory_work(source: State, sizes: Mapping[str, int]) -> Work:
    return _compulsory_work(source, tuple(sizes.items()))


@memoized
def _compulsory_work(source: State, known: tuple[tuple[str, int], ...]) -> Work:
    sizes, work = dict(known), Work()
    # The elements that are touched at most, by array and by whether they are stored.
    touched = defaultdict[tuple[str, bool], float](float)
    written = [_written(source, nest) for nest in parts_of(source.tree)]
    for name in statement_names(source.tree):
        statement = source.statements[name]
        extents, instances = _instances(statement, sizes)
        changing = set().union(*(written[position] for position in source.nests[name]))
        _add_arithmetic(work, statement, changing, extents, instances)
        for access in statement.accesses:
            is_own_result = not access.writes and touched[access.array, True] >= _size(source, access.array, sizes)
            if source.arrays[access.array].role != "temporary" and not is_own_result:
                moving = variables_of(access.element) if access.element else extents
                touched[access.array, access.writes] += min(prod(extents.get(x, 1) for x in moving), instances)
    for (name, writes), count in touched.items():
        if writes or source.arrays[name].role == "argument":
            work.bytes += min(count, _size(source, name, sizes)) * source.arrays[name].dtype.itemsize
    return work


def _written(source: State, nest: Node) -> set[str]:
    return {a.array for name in statement_names(nest) for a in source.statements[name].accesses if a.writes}


def _size(source: State, name: str, sizes: Mapping[str, int]) -> int:
    array = source.arrays[name]
    return prod(n.evaluate(sizes) for n, stride in zip(array.shape, array.strides, strict=True) if stride != ZERO)


def _instances(statement: Statement, sizes: Mapping[str, int]) -> tuple[dict[str, int], float]:
    """The extent of each iterator, and the instances. Those of a domain that is no box are counted on a sample."""
    domain = at_sizes(statement.domain, sizes)
    if domain.is_empty():
        return {}, 0
    extents, points = {}, {}
    for position, iterator in enumerate(statement.iterators):
        low, high = constant_bounds(domain, position)
        assert low is not None and high is not None
        extents[iterator] = high - low + 1
        points[iterator] = low + spread(extents[iterator], position)
    share = 1.0
    if not domain.is_box():
        share = float(np.mean(evaluate(from_set(domain, statement.iterators), points)))
    counters = counters_of(_conditions(statement))
    rows = 1
    for iterator, extent in extents.items():
        for count in (count for counter, count in counters.items() if iterator in counter.variables):
            extents[iterator] = min(extent, round(assumed_trips(count, extent, rows)))
        rows *= extents[iterator]
    return extents, share * prod(extents.values())


def _conditions(statement: Statement) -> list[Expression]:
    """Those under which it changes its target."""
    match statement.body:
        case Assign(target, Apply(_, "where", (condition, _, otherwise))) if otherwise is target:
            return [condition]
    return []


def _add_arithmetic(
    work: Work, statement: Statement, changing: set[str], extents: Mapping[str, int], instances: float
) -> None:
    """An operation counts once for each value of the iterators that it depends on.

    An element of an array that is `changing` in the statement's nest depends on them all.
    """
    if not isinstance(body := statement.body, Assign):
        work.instructions += operations((body,)).instructions * instances
        return
    update = update_of(body)
    is_sum = update is not None and update.operator.name == "add"
    if update and is_sum and len(statement.iterators) > 2 and _are_halves(update.term):
        work.half_products += instances
        return
    fused = update.term if update and is_sum and factors_of(update.term) else None
    moving: dict[Expression, frozenset[str]] = {}
    for node in postorder([body.value]):
        own = variables_of(node) if isinstance(node, Element | IndexValue) else frozenset()
        if isinstance(node, Element) and node.array in changing:
            own = frozenset(statement.iterators)
        moving[node] = own.union(*(moving[child] for child in node.children))
        if isinstance(node, Apply) and node.operation not in ("cast", "where") and node is not fused:
            count = _fewest_instructions(node) * min(prod(extents.get(name, 1) for name in moving[node]), instances)
            work.instructions += count
            work.doubles += count * is_double(node)


def _fewest_instructions(node: Apply) -> float:
    """A routine may have a shorter way for the operands at hand, and a division has one on the host."""
    usual = instructions_of(node)
    return usual if usual < SLOW else usual / 2 if calls_library(node) else usual / 3


def _are_halves(term: Expression) -> bool:
    loads = loads_of(term)
    return len(loads) > 1 and all(load.dtype in HALVES for load in loads)
