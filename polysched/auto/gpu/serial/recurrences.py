"""The strategy for a long recurrence with too few others beside it: a thread for each chunk of it.

    for row                             for row*t.tile                  # blocks, with the tile's operands on chip
      for t                     ->        for t.chunk                   # threads
        s = r*s + x[row, t]                 for t.term: ...

`split_recurrence` makes the phases, and each becomes a kernel. A chunk has an odd length, so that the threads of a warp
meet no bank of shared memory twice.
"""

from collections.abc import Sequence
from itertools import takewhile
from math import prod

import islpy as isl

from polysched.analysis.accumulation import accumulators
from polysched.analysis.dependences import is_parallel
from polysched.analysis.recurrences.summaries import Prediction, prediction_of
from polysched.analysis.recurrences.transition import TIME, Recurrence, recurrence_in
from polysched.analysis.regrouping import is_serial
from polysched.analysis.segments import needs_exit
from polysched.analysis.spans import outer_names
from polysched.auto.gpu.serial.recurrence_kernels import RecurrenceKernels
from polysched.auto.gpu.serial.recurrence_nests import as_one_loop, as_one_recurrence
from polysched.auto.gpu.serial.serial_loops import expose_scan
from polysched.auto.plan import Candidate, Candidates, Declined, Plan, recognised
from polysched.auto.scans import as_update, has_rounding_scan, may_hand_on
from polysched.cost.choice import is_clearly_faster
from polysched.cost.shapes.block_work import is_rectangular
from polysched.cost.shapes.chains import Chains, chains_in
from polysched.cost.shapes.recurrences import Recurrences, cut_for, least_in_chunks
from polysched.errors import IllegalSchedule
from polysched.model.dtypes import is_inexact
from polysched.model.expressions import (
    variables_of,
)
from polysched.model.index import ONE
from polysched.model.state import State
from polysched.model.tree import Leaf, Loop, loops, parts_of, statement_names
from polysched.passes.rewrites.trim import unread_instances

# A limit on the time to compile. Chunks add some thirty statements, and a second. So a program that already has more
# statements than this gets them only where they make a loop so many times as fast.
MOST_STATEMENTS, GAIN_WHEN_LONG = 48, 4


def split_long_recurrence(plan: Plan, loop: Loop) -> Candidates:
    if loop.contents.bindings != {None} or not may_hand_on(plan.state, loop):
        return
    long = (inner for inner in loops(loop.child) if plan.length(inner) > plan.state.device.warp_size)
    if not all(is_rectangular(plan.state, inner) for inner in long):
        return  # Its variables would not be the same from one iteration to the next.
    sunk = plan.fork()
    loop = as_one_loop(sunk, loop)
    if not _is_worth_cutting(sunk, loop) or is_parallel(sunk.state, loop):
        return
    whole, loop = loop, as_one_recurrence(sunk, loop)
    if not _is_worth_cutting(sunk, loop):
        if loop.name != whole.name:  # Interleaved recurrences that are short still get a thread each.
            yield Candidate(f"The recurrences in loop {whole.name} take turns in one thread", Plan.follow, sunk)
        return
    try:
        recurrence = recurrence_in(sunk.state, loop)
    except IllegalSchedule:
        return
    feeds_back = any(variable in recurrence.sources(variable) for variable in recurrence.variables)
    if feeds_back and not _is_for_rows(sunk, loop, recurrence):
        yield Candidate(f"The recurrence in loop {loop.name} stays serial", _split, sunk, loop.name)


def _is_worth_cutting(plan: Plan, loop: Loop) -> bool:
    device, around = plan.state.device, plan.state.places_under(loop)[0].loops_above(loop)
    if any(outer.binding for outer in around) or plan.iterations([loop.name]) <= device.warp_size:
        return False
    in_chunks, in_threads = _times(plan, loop)
    if not is_clearly_faster(in_chunks, in_threads) or needs_exit(plan.state, loop):
        return False
    # Chunks part a loop from what comes before and after it, which then take launches of their own. That is in vain
    # beside a loop that stays serial and takes much longer.
    in_chunks += _chains(plan, loop).launch_seconds(device, 2)
    for other in _chains_beside(plan.state, loop):
        chains = chains_in(plan, other)
        beside = chains.tiled_seconds(device) - chains.launch_seconds(device)
        if not is_clearly_faster(beside + in_chunks, beside + in_threads) and not _is_predictable(plan.state, other):
            return False
    return True


def _chains_beside(state: State, loop: Loop) -> list[Loop]:
    """The other loops that hand values on, in the same run of the loop around."""
    around = state.places_under(loop)[0].loops_above(loop)
    hosts = [outer for outer in around if len(parts_of(outer.child)) > 1]
    others = (part for part in parts_of(hosts[-1].child) if isinstance(part, Loop)) if hosts else ()
    apart = (other for other in others if other is not loop and other not in around and other.is_serial)
    return [other for other in apart if may_hand_on(state, other) and not is_parallel(state, other)]


def _is_predictable(state: State, loop: Loop) -> bool:
    recurrence = recognised(recurrence_in, state, loop)
    return recurrence is not None and recognised(prediction_of, recurrence) is not None


def _times(plan: Plan, loop: Loop) -> tuple[float, float]:
    """The seconds in chunks, and with a thread for each recurrence."""
    device, chains = plan.state.device, _chains(plan, loop)
    # isl's scheduler may skew the serial loops around, so that only the longest of them stays serial.
    around = plan.state.places_under(loop)[0].loops_above(loop)
    unmapped = (outer for outer in around if outer.contents.bindings == {None})
    lengths = sorted(plan.length(outer) for outer in unmapped if not is_parallel(plan.state, outer))
    together = prod(lengths[:-1])
    in_threads = chains.resized(chains.count * together, chains.length).tiled_seconds(device) / together
    return least_in_chunks(device, chains), in_threads


def _chains(plan: Plan, loop: Loop) -> Chains:
    """A length with no example may be any."""
    chains = chains_in(plan, loop)
    return chains.resized(chains.count, plan.iterations([loop.name]))


def _batch(state: State, loop: Loop) -> list[Loop]:
    """The parallel loops directly around it."""
    around = state.places_under(loop)[0].loops_above(loop)
    return [*takewhile(lambda outer: is_parallel(state, outer), reversed(around))][::-1]


def _is_for_rows(plan: Plan, loop: Loop, recurrence: Recurrence) -> bool:
    """Whether it has only reductions and scans, which the strategy for rows shares out.

    Running sums and products of floats are left to that one in any case, since it keeps a sum from falling.
    """
    if not all(as_update(recurrence, variable) for variable in recurrence.variables):
        return False
    if has_rounding_scan(recurrence):
        return True
    is_carried = isinstance(loop.child, Leaf) and any(expose_scan(plan, loop.child.statement))
    return is_carried or not is_serial(plan.state, [loop], accumulators(plan.state, loop))


def _split(plan: Plan, sunk: Plan, name: str) -> None:
    plan.follow(sunk)
    state, loop = plan.state, plan.state.loop(name)
    recurrence, batch = recurrence_in(state, loop), _batch(state, loop)
    try:
        prediction = prediction_of(recurrence)
    except IllegalSchedule as error:
        raise Declined(f"a scan {error.reason}") from error
    if not state.reassociate and any(is_inexact(one.value.dtype) for one in recurrence.variables):
        raise Declined("in chunks it would round differently, and `reassociate` is off")

    in_chunks, in_threads = _times(plan, loop)
    if len(state.statements) > MOST_STATEMENTS and in_threads < GAIN_WHEN_LONG * in_chunks:
        raise Declined("chunks would gain too little for the time that they would add to compiling this program")

    _trim_fills(plan, recurrence)
    cut = cut_for(state.device, _chains(plan, loop), _work(plan, recurrence, prediction, batch))
    why = f"it passes between the phases of loop {name}, whose blocks cannot wait for one another"
    RecurrenceKernels(plan, cut, len(batch)).map(name, recurrence)
    for array in {*plan.state.arrays.keys() - state.arrays.keys(), *(x.initial.array for x in recurrence.variables)}:
        plan.boundaries[array] = why


def _trim_fills(plan: Plan, recurrence: Recurrence) -> None:
    """An array from `np.zeros` that the loop then fills would cost a third as much again."""
    for array in dict.fromkeys(store.target.array for store in recurrence.stores):
        first, _ = plan.state.writes[array][0]
        nest = plan.state.places_of(first.name)[0].loops[:1]
        if nest and statement_names(nest[0]) == [first.name] and is_parallel(plan.state, nest[0]):
            unread = plan.state.sizes.given(unread_instances(plan.state, first.name)[0])
            if not unread.is_empty() and not any(piece.dim(isl.dim_type.div) for piece in unread.get_basic_sets()):
                why = f"The recurrence overwrites elements of {array} that nothing has read."
                plan.attempt(f"{array} is written twice", "trim", first.name, why=why)


def _work(plan: Plan, recurrence: Recurrence, prediction: Prediction, batch: Sequence[Loop]) -> Recurrences:
    moving = recurrence.moving
    # Reads of neighbouring iterations share a copy.
    streams = {(x.array, *(at - at.constant if TIME in at.variables else at for at in x.indices)): x for x in moving}
    chunk_bytes = sum((len(x.identity) + len(x.variables)) * x.dtype.itemsize for x in prediction.layers)

    addresses = [plan.state.arrays[x.array].address(x.indices) for x in moving]
    runs_across = any(at.slope(counter) in (ONE, -ONE) for counter in outer_names(batch[-1:]) for at in addresses)
    columns = plan.length(batch[-1]) if runs_across else 1
    rows, itemsize = prod(map(plan.length, batch)) // columns, max((x.dtype.itemsize for x in moving), default=1)
    own = set(outer_names(batch[-1:])) if runs_across else {TIME}
    common_bytes = sum(x.dtype.itemsize for x in streams.values() if own.isdisjoint(variables_of(x)))
    term_bytes = sum(x.dtype.itemsize for x in (*streams.values(), *recurrence.overwritten)) - common_bytes
    length = recurrence.times.length
    return Recurrences(
        rows, columns, plan.estimate(length), length.is_constant, itemsize, term_bytes, common_bytes, chunk_bytes
    )
