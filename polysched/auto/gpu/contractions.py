"""Contractions, known by what their loops touch: terms are folded along a depth, and no operand has rows and columns.

Neither the operations nor the way in which the source spelled them matter.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from math import prod

from polysched.analysis.access_patterns import access_patterns
from polysched.analysis.folds import Update, update_of
from polysched.analysis.spans import in_loops
from polysched.auto.nests import Nest, extent_of
from polysched.auto.plan import Plan
from polysched.auto.units import variable
from polysched.model.arrays import magnitude
from polysched.model.expressions import Element, Expression, postorder, variables_of
from polysched.model.index import ONE, TRUE, ZERO
from polysched.model.state import State
from polysched.model.tree import Loop, Place, chain

# Stands for a symbolic extent, where the longest loops are sought.
_LONG = 1024


@dataclass(frozen=True)
class Sum:
    """A statement that folds terms over the `depth` loops. `left` moves with the rows, and `right` with the columns."""

    statement: str
    depth: tuple[str, ...]
    update: Update
    left: tuple[Element, ...] = ()
    right: tuple[Element, ...] = ()


@dataclass(frozen=True)
class Contraction:
    """The parallel loops of a nest by their part, and its sums. Its other statements are in no serial loop."""

    batch: tuple[str, ...]
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    sums: tuple[Sum, ...]


def recognise(state: State, nest: Nest) -> Contraction | None:
    """The nest as a contraction, if it is one. Its stores are closer together along the columns than along the rows."""
    top = state.loop(nest.top)
    if nest.is_innermost or len(nest.spatial) < 2 or any(len(x.dims) > 1 for x in top.contents.loops.values()):
        return None
    if (sums := _sums(state, nest)) is None:
        return None
    operands = {(one.statement, x): loops for one in sums for x, loops in _operands(state, one).items()}
    users = {name: {key for key, loops in operands.items() if name in loops} for name in nest.spatial}
    sides = [
        tuple(name for name in nest.spatial if users[name] == users[first] and extent_of(state, [name]) != ONE)
        for first in nest.spatial
        if {statement for statement, _ in users[first]} == {one.statement for one in sums}
    ]
    pairs = [(a, b) for a, b in permutations(dict.fromkeys(sides), 2) if a and b and not users[a[0]] & users[b[0]]]
    if not pairs:
        return None
    pair = max(pairs, key=lambda pair: _count(state, pair[0] + pair[1]))
    rows, columns = sorted(pair, key=lambda side: min(_store_step(state, name) for name in side), reverse=True)

    def along(one: Sum, side: tuple[str, ...]) -> tuple[Element, ...]:
        return tuple(x for (name, x), loops in operands.items() if name == one.statement and side[0] in loops)

    batch = tuple(name for name in nest.spatial if name not in rows + columns)
    sums = [replace(one, left=along(one, rows), right=along(one, columns)) for one in sums]
    return Contraction(batch, rows, columns, tuple(sums))


def as_matrices(plan: Plan, found: Contraction) -> Contraction:
    """The contraction as a batch of matrix products: one loop of rows around one of columns, and one depth to a sum.

    Loops that are no rectangle cannot be made one. All but the innermost then join the batch, or stay around the depth.
    """
    state, spatial = plan.state, [*found.batch, *found.rows, *found.columns]
    top = next(loop for name, loop in state.loops.items() if name in spatial)
    present = [loop.name for loop in chain(top)]
    if (order := [*spatial, *(name for name in present if name not in spatial)]) != present:
        plan.take("reorder", *order, why="A batch of matrices: rows and columns go inside the loops that both share.")
    why = "The same operands move with these loops, so they are one axis of a matrix."
    rows, columns = _flattened(plan, found.rows, why), _flattened(plan, found.columns, why)
    batch = (*found.batch, *rows[:-1], *columns[:-1])
    if columns[:-1]:
        plan.take("reorder", *batch, rows[-1], columns[-1], why="A tile has one loop of rows and one of columns.")
    depths = {one.depth: one for one in found.sums}
    flat = {depth: _flattened(plan, _ordered(plan, one), "One depth covers these.") for depth, one in depths.items()}
    sums = (_sum(plan.state, plan.state.places_of(one.statement)[0], flat[one.depth]) for one in found.sums)
    return Contraction(batch, rows[-1:], columns[-1:], tuple(_sided(plan.state, x, rows, columns) for x in sums if x))


def _sums(state: State, nest: Nest) -> list[Sum] | None:
    """None if a serial loop of the nest does anything but fold terms."""
    found = []
    for place in state.places_under(state.loop(nest.top)):
        if depth := tuple(loop.name for loop in place.loops if loop.name not in (*nest.around, *nest.spatial)):
            if (one := _sum(state, place, depth)) is None:
                return None
            found.append(one)
    depths = {one.depth for one in found}
    targets = [state.arrays[one.update.target.array].storage for one in found]
    terms = postorder(one.update.term for one in found)
    reads = {state.arrays[node.array].storage for node in terms if isinstance(node, Element)}
    return found if len({depth[0] for depth in depths}) == len(depths) and reads.isdisjoint(targets) else None


def _sum(state: State, place: Place, depth: tuple[str, ...]) -> Sum | None:
    name = place.leaf.statement
    update = update_of(state.statements[name].body)
    if update is None or update.target.guard != TRUE or len(state.places_of(name)) > 1:
        return None
    return Sum(name, depth, update) if _loops_of(state, place, update.target).isdisjoint(depth) else None


def _sided(state: State, one: Sum, rows: Sequence[str], columns: Sequence[str]) -> Sum:
    operands = _operands(state, one)
    left, right = (tuple(x for x, loops in operands.items() if side[-1] in loops) for side in (rows, columns))
    return replace(one, left=left, right=right)


def _operands(state: State, one: Sum) -> dict[Element, set[str]]:
    """The elements of the term that move with the depth, and all the loops that each moves with."""
    (place,) = state.places_of(one.statement)
    found = {x: _loops_of(state, place, x) for x in postorder([one.update.term]) if isinstance(x, Element)}
    return {element: loops for element, loops in found.items() if not loops.isdisjoint(one.depth)}


def _loops_of(state: State, place: Place, value: Expression) -> set[str]:
    iterators = in_loops(place, state)
    used = {name for iterator in variables_of(value) & iterators.keys() for name in iterators[iterator].variables}
    return {loop.name for loop in place.loops if variable(loop) in used}


def _count(state: State, loops: Iterable[str]) -> int:
    extents = (extent_of(state, [name]) for name in loops)
    return prod(extent.constant if extent.is_constant else _LONG for extent in extents)


def _store_step(state: State, loop: str) -> tuple[int, int]:
    """How far the nest's last store moves along a loop."""
    slope = [pattern.slope for pattern in access_patterns(state, state.loop(loop)) if pattern.access.writes][-1]
    return (9, 0) if slope is None or slope == ZERO else magnitude(slope)


def _flattened(plan: Plan, loops: tuple[str, ...], why: str) -> tuple[str, ...]:
    name = plan.new_name("*".join(loops), loops)
    return loops if len(loops) == 1 or plan.attempt("flatten", *loops, why=why) else (name,)


def _ordered(plan: Plan, one: Sum) -> tuple[str, ...]:
    """The depth loops in the order in which the operands lie in memory, if the terms may be folded in that order."""
    if len(one.depth) == 1 or (one.update.operator.rounds and not plan.reassociate):
        return one.depth
    order = tuple(sorted(one.depth, key=lambda name: _load_steps(plan.state, plan.state.loop(name)), reverse=True))
    if order == one.depth:
        return order
    with plan.trying(f"The terms of {one.statement} stay in the source's order") as trial:
        plan.take("reduce", one.depth[0], why="The terms may be folded in any order.")
        plan.take("reorder", *order, why=f"The operands are contiguous, or closest to it, along {order[-1]}.")
    return order if trial.succeeded else one.depth


def _load_steps(state: State, loop: Loop) -> list[tuple[int, int]]:
    return sorted(
        magnitude(pattern.slope) for pattern in access_patterns(state, loop) if pattern.slope and pattern.slope != ZERO
    )
