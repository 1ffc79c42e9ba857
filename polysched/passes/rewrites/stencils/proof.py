"""The proof behind overlapped tiles: every cell is stored, and no value from beyond a halo reaches memory."""

from collections.abc import Iterator

import islpy as isl

from polysched.analysis.accesses import touch
from polysched.errors import IllegalSchedule, Instance
from polysched.model.affine import to_set
from polysched.model.expressions import Element
from polysched.model.index import Call, Index, all_of
from polysched.model.statements import Assign, Statement
from polysched.passes.rewrites.stencils.sweeps import Offset, shifted
from polysched.passes.rewrites.stencils.tiles import Tiles
from polysched.polyhedra.names import unescape
from polysched.polyhedra.sets import SET, smallest_point


def check_halo(tiles: Tiles) -> None:
    """Raise unless every cell is stored, with a sound value: one computed from nothing but loads and sound values.

    This follows the new statements' own subscripts, and so does not rest on the reach that the halo was derived from.
    All tiles are alike, so it looks only at the positions in a tile.
    """
    sound: dict[str, isl.Set] = {}
    for statement in tiles.new:
        if not statement.domain.is_empty():
            target = _target(statement)
            sound[target.array] = shifted(_sound(tiles, statement, sound).coalesce(), _offset(tiles, target))
    for store, cells in tiles.stores.items():
        target = _target(store)
        stored = tiles.state.sizes.given(touch(store, store.accesses[-1], tiles.arrays[target.array]).relation)
        good = _sound(tiles, store, sound).insert_dims(SET, 0, len(store.iterators) - len(tiles.points))
        bad = stored.subtract_domain(good.set_tuple_id(store.domain.get_tuple_id()))
        if not bad.is_empty():
            raise _refusal(store, bad.wrap(), "which needs a cell beyond its tile's halo")
        if not (missing := cells.intersect_params(stored.params()).subtract(stored.range())).is_empty():
            raise _refusal(store, missing, "but its tile ends before that")


def _sound(tiles: Tiles, statement: Statement, sound: dict[str, isl.Set]) -> isl.Set:
    """The positions at which the statement's value is sound. A load is made only where its guard lets any tile."""
    outer = len(statement.iterators) - len(tiles.points)
    good = statement.domain.project_out(SET, 0, outer).project_out_all_params().reset_tuple_id()
    for read in (access.element for access in statement.accesses if access.element and not access.writes):
        if read.array in tiles.held:
            source = sound.get(read.array, isl.Set.empty(good.get_space()))
            good = good.intersect(shifted(source, tuple(-d for d in _offset(tiles, read))))
        elif isinstance(statement.body, Assign) and read is statement.body.value:
            own = (test for test in _conjuncts(read.guard) if test.variables <= set(tiles.points))
            good = good.intersect(to_set(all_of(*own), None, tiles.points))
    return good


def _conjuncts(condition: Index) -> Iterator[Index]:
    if isinstance(condition.atom, Call) and condition.atom.operator == "and":
        yield from (test for part in condition.atom.operands for test in _conjuncts(part))
    else:
        yield condition


def _target(statement: Statement) -> Element:
    assert isinstance(statement.body, Assign)
    return statement.body.target


def _offset(tiles: Tiles, element: Element) -> Offset:
    return tuple(s.constant for s in element.subscripts[-len(tiles.points) :] if isinstance(s, Index))


def _refusal(store: Statement, bad: isl.Set, why: str) -> IllegalSchedule:
    """`bad` holds cells, each perhaps after the instance that stores it."""
    parameters, point = smallest_point(bad)
    target = _target(store)
    element = tuple(point[-len(target.subscripts) :])
    sink = Instance(store.name, dict(zip(store.iterators, point, strict=False))) if len(point) > len(element) else None
    return IllegalSchedule(
        f"has too small a halo for {target.array}",
        detail=f"{sink or store.name} is to store {target.array}[{', '.join(map(str, element))}], {why}.",
        array=target.array,
        element=element,
        sink=sink,
        sizes={unescape(name): value for name, value in parameters.items()},
    )
