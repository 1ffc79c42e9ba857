"""The parallel loop nests of a tree, and the order of their loops that suits memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from polysched.analysis.access_patterns import AccessPattern, access_patterns
from polysched.analysis.spans import loop_spans
from polysched.auto.plan import Plan
from polysched.model.arrays import magnitude
from polysched.model.index import ONE, ZERO, Index, product
from polysched.model.state import State
from polysched.model.tree import Loop, Node, chain, children, loops
from polysched.passes.mapping.map_elementwise import spatial_loops

# A warp that reads a word from each of 32 sectors moves this many times the bytes that it uses.
SCATTERED = 8
# How much more an access counts for each serial loop around it.
DEEPER = 16


@dataclass(frozen=True)
class Nest:
    """A perfect nest of `spatial` loops, which are parallel, and `serial` ones, inside the serial loops `around`."""

    around: tuple[str, ...]
    top: str
    spatial: tuple[str, ...]
    serial: tuple[str, ...]
    is_innermost: bool


def nests(state: State) -> list[Nest]:
    return list(nests_under(state, state.tree, ()))


def nests_under(state: State, node: Node, around: tuple[str, ...]) -> Iterator[Nest]:
    if isinstance(node, Loop):
        if node.binding:
            return
        if node.contents.bindings == {None} and (spatial := tuple(loop.name for loop in spatial_loops(state, node))):
            serial = tuple(loop.name for loop in chain(node) if loop.name not in spatial)
            yield Nest(around, node.name, spatial, serial, len(loops(node)) == len(spatial))
            return
        around = (*around, node.name)
    for child in children(node):
        yield from nests_under(state, child, around)


def extent_of(state: State, names: Sequence[str]) -> Index:
    return product(span.extent for name in names for span in loop_spans(state, state.loop(name)))


def merged(plan: Plan, names: Sequence[str], why: str) -> str:
    """Merge a perfect nest, unless it is one loop, and return the name that it then has."""
    if len(names) == 1:
        return names[0]
    name = plan.new_name("*".join(names), names)
    plan.take("merge", *names, why=why)
    return name


def order_for_memory(plan: Plan, nest: Nest) -> None:
    """Spatial loops go outside serial ones, in the order of the widest store, and the best coalesced goes innermost."""
    state, order = plan.state, list(nest.spatial)
    if len(order) > 1:
        moves = {name: list(access_patterns(state, state.loop(name))) for name in order}
        order.sort(key=lambda name: _store_step(moves[name]), reverse=True)
        if candidates := [name for name in reversed(order) if extent_of(state, [name]) != ONE]:
            innermost = min(candidates, key=lambda name: sum(_cost(state, pattern) for pattern in moves[name]))
            if not nest.is_innermost or _store_step(moves[candidates[0]]) != magnitude(ONE):
                order = [*(name for name in order if name != innermost), innermost]
    if [*order, *nest.serial] != [loop.name for loop in chain(state.loop(nest.top))]:
        why = f"Parallel loops go outermost, and neighbouring threads touch neighbouring elements along {order[-1]}."
        plan.take("reorder", *order, *nest.serial, why=why)


def _store_step(moves: list[AccessPattern]) -> tuple[int, int]:
    stores = [pattern for pattern in moves if pattern.access.writes and pattern.slope is not None]
    widest = max(stores, key=lambda m: (m.array.role != "temporary", m.array.dtype.itemsize), default=None)
    return magnitude(ZERO if widest is None or widest.slope is None else widest.slope)


def _cost(state: State, pattern: AccessPattern) -> int:
    each = 0 if pattern.slope == ZERO else 1 if pattern.is_contiguous else SCATTERED
    return int(each * (1 + pattern.access.writes) * DEEPER ** len(state.places_of(pattern.statement)[0].loops))
