"""Contractions, known by what their loops touch.

    for b, for i, for j, for k:
        C[b, i, j] += A[b, i, k] * exp(B[b, k, j])

The statement is a `Sum`: it folds a term into an element that stays the same along `k`, its depth. `A` moves with `i`
and not with `j`, and `B` the other way round, so a tile of rows and columns loads each of them once for many terms.
That makes the nest a `Contraction`. `b` moves both operands, and is its batch. Neither the operations nor the way in
which the source spelled them matter: `C[i, j] = min(C[i, j], A[i, k] + B[k, j])` is one too.

A lowering asks about the term itself: which parts of it a tile shares, here `A[b, i, k]` and `exp(B[b, k, j])`, and
whether it is a plain product, as a matrix instruction needs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import permutations
from math import prod

from polysched.analysis.access_patterns import access_patterns
from polysched.analysis.folds import Update, update_of
from polysched.analysis.spans import in_loops, loop_spans, outer_names
from polysched.analysis.steady_reads import steady_operands
from polysched.model.arrays import magnitude
from polysched.model.dtypes import FLOAT32, HALVES
from polysched.model.expressions import Apply, Element, Expression, constant, loads_of, variables_of
from polysched.model.index import ONE, TRUE, ZERO, Index, product
from polysched.model.state import State
from polysched.model.tree import Loop, Place

# Stands for a symbolic extent, where the longest loops are sought.
_LONG = 1024
# The magnitude of a store's step along a loop that it does not follow: more than any stride's.
_FAR = 9, 0


@dataclass(frozen=True)
class Sum:
    """A statement that folds terms, with any operator, into an element that stays the same along the `depth` loops.

    `loads` has each element of the term, and the loops that it moves with. In a contraction, `left` are the operands
    that move with the rows, and `right` those that move with the columns.
    """

    statement: str
    depth: tuple[str, ...]
    update: Update
    loads: Mapping[Element, frozenset[str]] = field(compare=False)
    left: tuple[Element, ...] = ()
    right: tuple[Element, ...] = ()

    def operands(self, loop: str) -> tuple[Element, ...]:
        """The loads that change from term to term, and move with `loop`."""
        return tuple(load for load, loops in self.loads.items() if loop in loops and not loops.isdisjoint(self.depth))

    def reused(self, along: str, across: str) -> tuple[Element, ...]:
        """The loads that move `along` one loop, and serve all iterations `across` another."""
        return tuple(load for load, loops in self.loads.items() if along in loops and across not in loops)

    def with_sides(self, rows: str, columns: str) -> Sum:
        return replace(self, left=self.operands(rows), right=self.operands(columns))


@dataclass(frozen=True)
class Contraction:
    """The parallel loops of a nest by their part, and its sums. Its other statements are in no serial loop."""

    batch: tuple[str, ...]
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    sums: tuple[Sum, ...]


def sum_at(state: State, place: Place, loops: Iterable[str], steady: Collection[Element] = ()) -> Sum | None:
    """The leaf as a sum, whose depth is those of `loops` that its target does not move with. None if there are none.

    Its term may read the target's array only at the `steady` elements.
    """
    name = place.leaf.statement
    if (update := update_of(state.statements[name].body, steady)) is None:
        return None
    moving = loops_of(state, place, update.target)
    depth = tuple(loop for loop in loops if loop not in moving)
    loads = {load: loops_of(state, place, load) for load in loads_of(update.term)}
    return Sum(name, depth, update, loads) if depth else None


def contraction(state: State, top: Loop, spatial: Sequence[str]) -> Contraction | None:
    """The nest at `top`, whose parallel loops are `spatial`, if no operand has both its rows and its columns.

    Of several ways to see it so, the one with the most results is taken. Its stores are closer together along the
    columns than along the rows.
    """
    if len(spatial) < 2 or any(len(loop.dims) > 1 for loop in top.contents.loops.values()):
        return None
    if not (sums := _sums(state, top, spatial)):
        return None

    # Loops that move the same operands make one side of a matrix, if they move an operand of every sum.
    sides: dict[frozenset[tuple[str, Element]], tuple[str, ...]] = {}
    for loop in spatial:
        if all(one.operands(loop) for one in sums):
            operands = frozenset((one.statement, load) for one in sums for load in one.operands(loop))
            sides[operands] = sides.get(operands, ()) + ((loop,) if _extent(state, loop) != ONE else ())
    pairs = [(sides[a], sides[b]) for a, b in permutations(sides, 2) if sides[a] and sides[b] and a.isdisjoint(b)]
    if not pairs:
        return None

    largest = max(pairs, key=lambda pair: _iterations(state, pair[0] + pair[1]))
    rows, columns = sorted(largest, key=lambda side: min(_store_step(state, loop) for loop in side), reverse=True)
    batch = tuple(loop for loop in spatial if loop not in rows + columns)
    return Contraction(batch, rows, columns, tuple(one.with_sides(rows[0], columns[0]) for one in sums))


def _sums(state: State, top: Loop, spatial: Collection[str]) -> list[Sum]:
    """The statements in the serial loops of a nest, or none unless each of them only folds terms over all of those."""
    sums, places, read = [], state.places_under(top), set[str]()
    for place in places:
        inside = place.loops[place.loops.index(top) :]
        serial = tuple(loop.name for loop in inside if loop.name not in spatial)
        if not serial:
            continue
        steady = steady_operands(state, place, places, place.loops_above(top))
        one = sum_at(state, place, serial, steady)
        if one is None or one.depth != serial or one.update.target.guard != TRUE:
            return []
        if sum(other.leaf.statement == one.statement for other in places) > 1:
            return []
        sums.append(one)
        read |= {state.arrays[load.array].storage for load in one.loads if load not in steady}
    depths = {one.depth for one in sums}
    have_own_nests = len({depth[0] for depth in depths}) == len(depths)
    written = {state.arrays[one.update.target.array].storage for one in sums}
    return sums if have_own_nests and read.isdisjoint(written) else []


def loops_of(state: State, place: Place, value: Expression | Index) -> frozenset[str]:
    """The loops around a leaf that `value` moves with."""
    iterators = in_loops(state, place)
    used: set[str] = set()
    for iterator in (value.variables if isinstance(value, Index) else variables_of(value)) & iterators.keys():
        used |= iterators[iterator].variables
    return frozenset(loop.name for loop in place.loops if not used.isdisjoint(outer_names([loop])))


def _extent(state: State, loop: str) -> Index:
    return product(span.extent for span in loop_spans(state, state.loop(loop)))


def _iterations(state: State, loops: Iterable[str]) -> int:
    extents = (_extent(state, loop) for loop in loops)
    return prod(extent.constant if extent.is_constant else _LONG for extent in extents)


def _store_step(state: State, loop: str) -> tuple[int, int]:
    """The magnitude of the step that the nest's last store takes along a loop."""
    slope = [pattern.slope for pattern in access_patterns(state, state.loop(loop)) if pattern.access.writes][-1]
    return _FAR if slope is None or slope == ZERO else magnitude(slope)


def shared_parts(
    state: State,
    value: Expression,
    written: Collection[str],
    is_shared: Callable[[Set[str]], bool],
    steady: Collection[Element] = (),
) -> list[Expression]:
    """The largest parts of `value` that a tile can compute once, and keep in a panel. From left to right.

    Each loads something, and `is_shared` holds for its variables. From the storages that are `written` it loads only
    the `steady` elements.
    """
    parts, seen, stack = [], set[Expression](), [value]
    while stack:
        node = stack.pop()
        if node in seen or not (loads := loads_of(node)):
            continue
        seen.add(node)
        is_constant = all(load in steady or state.arrays[load.array].storage not in written for load in loads)
        if is_constant and is_shared(variables_of(node)):
            parts.append(node)
        elif not isinstance(node, Element):
            stack += reversed(node.children)
    return parts


def as_product(term: Expression, summed: Set[str]) -> tuple[Expression, Expression, list[Expression]] | None:
    """A term as two factors that change with the `summed` variables, and the scales that the whole sum shares.

    `-(float32(a[k]) * s) * float32(b[k])` is `a[k]`, `b[k]` and `[-1, s]`, if `a` and `b` are halves.
    """
    scales: list[Expression] = []

    def unscaled(node: Expression) -> Expression:
        while isinstance(node, Apply):
            moving = [operand for operand in node.operands if not summed.isdisjoint(variables_of(operand))]
            widens = node.operation == "cast" and node.dtype == FLOAT32 and node.operands[0].dtype in HALVES
            if len(moving) != 1 or not (widens or node.operation in ("negative", "multiply", "unrounded")):
                break
            scales.extend(operand for operand in node.operands if operand not in moving)
            if node.operation == "negative":
                scales.append(constant(-1, FLOAT32))
            node = moving[0]
        return node

    core = unscaled(term)
    if not isinstance(core, Apply) or core.operation != "multiply":
        return None
    first, second = map(unscaled, core.operands)
    return first, second, scales
