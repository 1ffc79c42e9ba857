"""The reads that no write of the same kernel can meet, though the kernel may write other elements of their array.

    for k.tile, on the host:
      for i, j beyond the tile, for k in it:
        a[i, j] -= a[i, k] * a[k, j]            both operands are steady, and a[i, j] is not

A steady read gives one value throughout a launch, so a block may fetch it early, and share it among its threads.
"""

from collections.abc import Sequence

import islpy as isl

from polysched.analysis.accesses import storage_touch
from polysched.analysis.dependences import occurs
from polysched.analysis.liveness import written_under
from polysched.model.affine import from_function
from polysched.model.expressions import Element, loads_of, variables_of
from polysched.model.state import State, memoized
from polysched.model.statements import Access, Assign, Statement, read_of
from polysched.model.tree import Loop, Place


def steady_operands(state: State, reader: Place, places: Sequence[Place], outer: Sequence[Loop]) -> set[Element]:
    """The steady reads of a leaf that updates one element of an array from others."""
    body = state.statements[reader.leaf.statement].body
    if not isinstance(body, Assign) or body.target not in (loads := loads_of(body.value)):
        return set()
    written = written_under(state, [place.leaf for place in places])
    doubtful = (load for load in loads if load is not body.target and state.arrays[load.array].storage in written)
    return {load for load in doubtful if _is_steady(state, reader, load, places, outer)}


@memoized
def has_steady_operands(state: State, reader: Place, top: Loop) -> bool:
    """Whether a leaf updates its array in place, from elements that no run of the loop `top` writes."""
    body = state.statements[reader.leaf.statement].body
    if not isinstance(body, Assign):
        return False
    written = written_under(state, [top])
    doubtful = {x for x in loads_of(body.value) if x is not body.target and state.arrays[x.array].storage in written}
    return bool(doubtful) and doubtful == steady_operands(
        state, reader, state.places_under(top), reader.loops_above(top)
    )


def overwritten_pivots(state: State, nest: Loop, reader: Place) -> list[Element]:
    """What a leaf reads in many iterations of a `nest`, and the statements after that overwrite in the same outer one.

    NumPy stores the right side of `a[k:, k] /= a[k, k]` because of such a read.
    """
    outer, statement = reader.loops_above(nest), state.statements[reader.leaf.statement]
    if not outer or not isinstance(statement.body, Assign):
        return []
    places = state.places_under(outer[-1])
    later = places[places.index(state.places_under(nest)[-1]) + 1 :]
    inner = {name for value in reader.values(reader.loops[len(outer) :]) for name in _variables(value, statement)}
    repeated = (load for load in loads_of(statement.body.value) if inner - variables_of(load))
    return [load for load in repeated if not _is_steady(state, reader, load, later, outer)]


def _variables(value: isl.PwAff, statement: Statement) -> frozenset[str]:
    return from_function(value, statement.iterators).variables


def _is_steady(state: State, reader: Place, load: Element, places: Sequence[Place], outer: Sequence[Loop]) -> bool:
    """Whether none of `places` writes what `load` reads at `reader`, in the same iteration of the `outer` loops."""

    def touched(place: Place, access: Access) -> isl.Map:
        """`{ [outer loops] -> [element] }`"""
        statement = state.statements[place.leaf.statement]
        relation = storage_touch(statement, access, state.arrays[access.array]).relation
        return relation.apply_domain(place.times(outer))

    storage, read = state.arrays[load.array].storage, touched(reader, read_of(load))
    for place in places:
        for access in state.statements[place.leaf.statement].accesses:
            may_meet = access.writes and state.arrays[access.array].storage == storage
            if may_meet and occurs(state, touched(place, access).intersect(read)):
                return False
    return True
