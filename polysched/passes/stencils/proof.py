"""The proof behind an overlapped tile: no value from beyond its halo reaches memory."""

from collections.abc import Sequence

import islpy as isl

from polysched.errors import IllegalSchedule, Instance
from polysched.model.accesses import touch
from polysched.model.expressions import Element
from polysched.model.index import Index
from polysched.model.state import State
from polysched.model.statements import Assign, Statement
from polysched.passes.stencils.sweeps import Offset, shifted
from polysched.polyhedra.names import unescape
from polysched.polyhedra.sets import SET, smallest_point


def check_halo(state: State, computed: Sequence[Statement], stores: Sequence[Statement], rank: int) -> None:
    """Raise unless each store takes a sound value: one computed from nothing but sound values and memory.

    This follows the new statements' own subscripts, and so does not rest on the reach that the halo was derived from.
    All tiles are alike, so it looks at the `rank` last iterators, the position in a tile.
    """
    sound: dict[str, isl.Set] = {}
    for statement in [*computed, *stores]:
        assert isinstance(statement.body, Assign)
        outer = len(statement.iterators) - rank
        active = touch(statement, statement.accesses[-1], state.arrays[statement.body.target.array]).relation.domain()
        positions = active.project_out(SET, 0, outer).project_out_all_params().reset_tuple_id()
        reads = [a.element for a in statement.accesses if a.element and not a.writes and a.array in sound]
        good = positions
        for read in reads:
            good = good.intersect(shifted(sound[read.array], tuple(-d for d in _offset(read, rank))))
        if positions.is_empty():
            continue
        if statement in computed:
            sound[statement.body.target.array] = shifted(good.coalesce(), _offset(statement.body.target, rank))
        elif not (bad := positions.subtract(good)).is_empty():
            raise _refusal(
                state, statement, active.intersect(bad.insert_dims(SET, 0, outer).set_tuple_id(active.get_tuple_id()))
            )


def _offset(element: Element, rank: int) -> Offset:
    return tuple(s.constant for s in element.subscripts[-rank:] if isinstance(s, Index))


def _refusal(state: State, store: Statement, bad: isl.Set) -> IllegalSchedule:
    assert isinstance(store.body, Assign)
    parameters, point = smallest_point(state.sizes.given(bad))
    sizes = {unescape(name): value for name, value in parameters.items()}
    sink, target = Instance(store.name, dict(zip(store.iterators, point, strict=True))), store.body.target
    element = tuple(s.evaluate({**sizes, **sink.iterators}) for s in target.subscripts if isinstance(s, Index))
    return IllegalSchedule(
        f"has too small a halo for {target.array}",
        detail=f"{sink} would store {target.array}[{', '.join(map(str, element))}], which needs a cell beyond its tile's halo.",
        array=target.array,
        element=element,
        sink=sink,
        sizes=sizes,
    )
