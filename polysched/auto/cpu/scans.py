"""A long scan or recurrence of a single row runs in chunks, which threads share.

    for t                           for chunk, in threads: sum it up
      s = r*s + x[t]        ->      scan the summaries, for the value from which each chunk starts
      y[t] = s                      for each 8 chunks, in threads
                                      for t: for chunk: the old body

The steps are those of a GPU. A thread runs a few chunks side by side, so that one goes on while another waits. The
chunks do not depend on the cores, and so nor do the bits.
"""

from collections.abc import Iterable, Iterator

from polysched.analysis.accumulation import accumulation, accumulators
from polysched.analysis.dependences import is_parallel
from polysched.analysis.exits import exit_of
from polysched.analysis.recurrences.summaries import prediction_of
from polysched.analysis.recurrences.transition import recurrence_in
from polysched.analysis.regrouping import is_serial, may_regroup
from polysched.analysis.segments import needs_exit
from polysched.auto.accumulations import MOST_STATEMENTS
from polysched.auto.cpu.inner_loops import INTERLEAVED
from polysched.auto.cpu.nesting import innermost_loops, is_settled, isolate
from polysched.auto.plan import Candidate, Candidates, Declined, Plan, recognised
from polysched.auto.scans import has_rounding_scan, is_scan, may_hand_on
from polysched.cost.choice import is_clearly_faster
from polysched.cost.shapes.host_scans import chunked_seconds, serial_seconds
from polysched.model.dtypes import is_inexact
from polysched.model.tree import Leaf, Loop, statement_names

# A little over a power of two, so that chunks which run side by side do not fight for the cache's sets.
CHUNK = 1040
# The summaries of so many tiles of chunks are folded into one.
TILES = 32
# A shorter row does not repay the time to compile its chunks.
LEAST_LENGTH = 1 << 17


def lone_rows(plan: Plan) -> Iterator[str]:
    """The innermost loops that are known to be long, and run only once."""
    for loop in innermost_loops(plan.state.tree):
        around = plan.state.places_under(loop)[0].loops_above(loop)
        if plan.length(loop) >= LEAST_LENGTH and all(plan.length(outer) == 1 for outer in around):
            yield loop.name


def cut_long_scan(plan: Plan, name: str) -> Candidates:
    state, loop = plan.state, plan.state.loop(name)
    if is_settled(plan, loop) or len(loop.contents.leaves) > MOST_STATEMENTS or not may_hand_on(state, loop):
        return
    if needs_exit(state, loop) or is_parallel(state, loop):
        return
    otherwise = f"One thread runs loop {name}"
    scans = [accumulation(state, loop, array) for array in accumulators(state, loop)]
    if isinstance(loop.child, Leaf) and is_scan(state, loop.child.statement, loop):
        yield Candidate(otherwise, _cut_scan, loop, True)
    elif scans and not is_serial(state, [loop], accumulators(state, loop)):
        if any(one.readers for one in scans) and all(may_regroup(state, one.operator) for one in scans):
            yield Candidate(otherwise, _cut_scan, loop, False)
    elif (recurrence := recognised(recurrence_in, state, loop)) and recognised(prediction_of, recurrence):
        feeds_back = any(variable in recurrence.sources(variable) for variable in recurrence.variables)
        rounds = any(is_inexact(variable.value.dtype) for variable in recurrence.variables)
        if feeds_back and (state.reassociate or not rounds) and not has_rounding_scan(recurrence):
            yield Candidate(otherwise, _cut_recurrence, loop)


def _cut_scan(plan: Plan, loop: Loop, reads_its_result: bool) -> None:
    before = plan.fork()
    if reads_its_result:
        plan.take("carry", loop.name, why="With its last value in a scalar, this recurrence is a scan.")
    carried = plan.state.loop(loop.name)
    serial = serial_seconds(plan, carried)
    # Only if both passes add alike can a running sum never fall from one chunk to the next.
    scans = [accumulation(plan.state, carried, array) for array in accumulators(plan.state, carried)]
    in_order = any(one.readers and one.operator.rounds and one.operator.name == "add" for one in scans)
    why = "A scan of the chunks' totals tells each where it starts."
    made = plan.take("split_reduction", loop.name, CHUNK, in_order=in_order, why=why)
    state = plan.state
    passes = {name: innermost_loops(state.loop(name).child) for name in (*made["fold"], *made["chunk"])}
    passes = {name: inside for name, inside in passes.items() if inside}
    _check_gain(plan, [terms for terms, *_ in passes.values()], serial)

    shared = []
    for name, (terms,) in passes.items():
        if not any(place.is_marked for place in state.places_under(terms)):
            (name,) = plan.take("split", name, INTERLEAVED, why="A thread takes a few chunks at a time.")["outer"]
            _side_by_side(plan, terms.name)
        shared.append(name)
    _share(plan, before, loop, shared)


def _cut_recurrence(plan: Plan, loop: Loop) -> None:
    before = plan.fork()
    why = "A chunk's effect is summed up in a few numbers, and a scan of those tells each chunk where it starts."
    made = plan.take("split_recurrence", loop.name, CHUNK, INTERLEAVED, TILES, why=why)
    if not all(exit_of(plan.state, plan.state.loop(again)) for again in made["again"]):
        raise Declined("the serial loop that follows a failed check would run every time")
    _check_gain(plan, [plan.state.loop(name) for name in made["term"]], serial_seconds(before, loop))
    for name in made["term"]:
        _side_by_side(plan, name)
    _share(plan, before, loop, made["tile"])


def _check_gain(plan: Plan, passes: list[Loop], serial: float) -> None:
    if not is_clearly_faster(chunked_seconds(plan, passes, INTERLEAVED), serial):
        raise Declined("in chunks it is estimated to be no faster, on this host")


def _side_by_side(plan: Plan, terms: str) -> None:
    """The loop over chunks that lies around `terms` goes inside it."""
    loop = plan.state.loop(terms)
    depth = len(plan.state.places_under(loop)[0].loops_above(loop))
    chunks, terms = isolate(plan, statement_names(loop)[0], depth - 1, depth + 1)
    plan.take("reorder", terms, chunks, why="One chunk goes on while another waits for its last result.")


def _share(plan: Plan, before: Plan, loop: Loop, passes: Iterable[str]) -> None:
    for name in passes:
        plan.take("bind", {name: "block.x"}, why="The chunks are independent.")
    new = plan.state.statements.keys() - before.state.statements.keys()
    plan.settled = plan.settled.union(new, statement_names(loop))
