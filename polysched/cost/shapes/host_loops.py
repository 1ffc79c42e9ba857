"""The host's time for the loops of a tree, which has not been lowered yet.

It fills in the same `Iteration` as the estimate of lowered code does, from access patterns in place of addresses:

    for i: for j: y[j, i] = 2 * x[j, i]       with j innermost, two gathers; with i, whole vectors
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import prod

from polysched.analysis.access_patterns import AccessPattern
from polysched.analysis.innermost import carried_innermost, patterns_along
from polysched.analysis.regrouping import reducible
from polysched.cost import host_time
from polysched.cost.host_time import HERTZ, LINE_BYTES, Iteration
from polysched.cost.operations import operations, operations_under
from polysched.cost.workload import Workload
from polysched.model.index import ZERO
from polysched.model.state import State
from polysched.model.statements import Access, Statement
from polysched.model.tree import Loop, Node, statement_names


def is_strided(pattern: AccessPattern) -> bool:
    """Whether it moves too far to be loaded in vectors and shuffled."""
    slope = pattern.slope
    return not (slope and slope.is_constant and abs(slope.constant) <= host_time.SHUFFLED_STRIDE)


def strided(patterns: Iterable[AccessPattern]) -> set[str]:
    return {pattern.array.name for pattern in patterns if is_strided(pattern)}


def calls_library(statement: Statement) -> bool:
    """Whether it takes a root, or calls a function such as `exp`."""
    return operations((statement.body,)).library > 0


def plain_seconds(workload: Workload, node: Node, in_vectors: bool = True) -> float:
    """One core's time for one run of `node`, if no loop waits for itself, and the second cache serves each access."""
    state, cycles = workload.state, 0.0
    for place in state.places_under(node):
        instances = prod(workload.length(loop) for loop in place.loops if loop in node.contents.nodes)
        cycles += instances * replace(_at_best(state, place.leaf.statement), in_vectors=in_vectors).cycles(
            workload.host
        )
    return cycles / HERTZ


def _at_best(state: State, name: str) -> Iteration:
    statement = state.statements[name]
    nbytes = sum(state.arrays[access.array].dtype.itemsize for access in statement.accesses)
    return Iteration(operations((statement.body,)), len(statement.accesses), lines=nbytes / LINE_BYTES)


def plain_iteration_seconds(workload: Workload, inner: Loop) -> float:
    """Those of an iteration of `inner`, on the same terms."""
    return sum(_at_best(workload.state, name).cycles(workload.host) for name in statement_names(inner)) / HERTZ


def iteration_seconds(workload: Workload, inner: Loop, loop: Loop, side_by_side: int = 1) -> float:
    """The time of the body of `inner` with `loop` innermost, and its share of entering that loop.

    Where that is a recurrence, so many may run `side_by_side`.
    """
    state, host, trips = workload.state, workload.host, workload.length(loop)
    carried = carried_innermost(state, inner, loop)
    is_sum = bool(carried) and loop is inner and carried <= reducible(state, inner)
    waits = bool(carried) and not is_sum

    patterns = patterns_along(state, inner, loop)
    streams = _streams([pattern for pattern in patterns if pattern.slope != ZERO])
    gathers = sum(map(is_strided, streams))
    in_tiles = not carried or side_by_side > 1  # Independent iterations can be tiled.
    kept = _kept(state, inner, loop, host.first_cache_bytes // trips)
    nbytes = sum(_new_bytes(one, in_tiles) for one in streams if is_strided(one) or one.access not in kept)
    # A loop that goes through more than a core's cache holds gets its lines more slowly.
    slowdown = host_time.memory_rate(host, 1, 0) / host_time.memory_rate(host, 1, nbytes * trips)
    work = operations_under(state, inner)
    iteration = Iteration(work, len(patterns), gathers, slowdown * nbytes / LINE_BYTES, trips, not waits)

    cycles = max(iteration.cycles(host), waits * host_time.recurrence_cycles(work) / side_by_side)
    return (cycles + (host_time.ENTERING_CYCLES + is_sum * host_time.COMBINING_CYCLES) / trips) / HERTZ


def _kept(state: State, inner: Loop, loop: Loop, most_itemsize: int) -> set[Access]:
    """The accesses that find their run of `loop` in the first cache, since the next loop outside repeats it."""
    outside = [inner] if loop is not inner else state.places_under(inner)[0].loops_above(inner)[-1:]
    repeated = [one for other in outside for one in patterns_along(state, inner, other) if one.slope == ZERO]
    return {one.access for one in repeated if one.array.dtype.itemsize <= most_itemsize}


def _streams(patterns: Sequence[AccessPattern]) -> list[AccessPattern]:
    """One of each set of accesses that lie a constant distance apart."""
    return list({(one.array.name, one.address and one.address.terms): one for one in patterns}.values())


def _new_bytes(pattern: AccessPattern, in_tiles: bool) -> int:
    """Those that an access brings into the first cache. A tile keeps a line there until all of it has been used."""
    itemsize = pattern.array.dtype.itemsize
    if is_strided(pattern):
        return itemsize if in_tiles else LINE_BYTES
    return abs((pattern.slope or ZERO).constant) * itemsize
