"""The strategy for writes through an index. It rewrites them until their order does not matter, and makes them atomic.

| The writes to an array                      | What they take first                                                 |
| Sums of integers, extremes, one same value  | Nothing                                                              |
| Stores                                      | `elect`, for the last                                                |
| Sums of floats                              | `fixed_point`. Long rows with few terms each take `elect` before it  |
| An extreme, and stores where it changes     | `locate`                                                             |
| Any other update                            | `elect`, in rounds. Or copies, for many terms that may be regrouped  |

Where the tables of these steps would outweigh the operands, `sieve` comes first.
`scatter_kernels.py` then maps each pass.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from math import inf, prod
from typing import Literal

from polysched.analysis.dependences import is_parallel
from polysched.analysis.exits import exit_of, is_endless
from polysched.analysis.folds import update_of
from polysched.analysis.liveness import users, written_under
from polysched.analysis.regrouping import divisible, is_serial, may_regroup
from polysched.analysis.scatters.depth_tests import depth_test_in
from polysched.analysis.scatters.expansion import Written
from polysched.analysis.scatters.fixed_point import is_float_sum
from polysched.analysis.scatters.writes import (
    commuting_operator,
    elected_arrays,
    indexed_arrays,
    scatters_into,
    shared_operator,
)
from polysched.analysis.segments import is_segment, needs_exit
from polysched.auto.accumulations import MOST_STATEMENTS
from polysched.auto.gpu.scatter_copies import copy_bytes, may_have_copies, split_into_copies
from polysched.auto.gpu.scatter_kernels import map_atomically
from polysched.auto.gpu.scatter_sizes import measured, operand_bytes, size_of
from polysched.auto.nests import each_loop, name_of
from polysched.auto.plan import Candidate, Candidates, Declined, Plan, recognised
from polysched.auto.strategy import run
from polysched.auto.temporaries import inline
from polysched.cost.choice import fastest, is_clearly_faster
from polysched.cost.shapes import scatters as cost
from polysched.cost.shapes.scatters import ScatterSize, Way
from polysched.model.index import Index
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Loop, Node, Place, Sequence, chain, leaves, loops, statement_names
from polysched.passes.declaration import Made
from polysched.passes.loops.assume import extent_in_sizes
from polysched.passes.rewrites.defer import running_values

Kind = Literal["atomic", "sum", "store", "update"]

# The way with the fewest passes, for each kind that takes more than one.
_SHORTEST: Mapping[Kind, Way] = {"sum": Way(rows="all"), "store": Way(rounds=1), "update": Way(rounds=2)}


def share_scatters(plan: Plan, settled: Collection[str] = ()) -> set[str]:
    """Try each loop, outermost first, but for those of `settled` statements. Returns those that it has written."""
    before = plan.state.statements

    def is_as_before(name: str) -> bool:
        return name in before and before[name].body == plan.state.statements[name].body

    for loop in each_loop(plan, [loop for loop in plan.state.loops.values() if indexed_arrays(plan.state, loop)]):
        if all(is_as_before(name) and name not in settled for name in statement_names(loop)):
            averted = _notes_of_loops_around(plan, loop)
            if run(plan, share_writes, [loop]):
                plan.withdraw(averted)
    return {name for name in plan.state.statements if not is_as_before(name)}


def _notes_of_loops_around(plan: Plan, loop: Loop) -> list[str]:
    """Those which say that the writes of `loop` stay serial. There are none if they may be about other writes."""
    state, arrays = plan.state, indexed_arrays(plan.state, loop)
    if any(set(arrays) & set(indexed_arrays(state, leaf)) for leaf in set(leaves(state.tree)) - set(leaves(loop))):
        return []
    return [note for note in plan.notes if note.startswith(_staying_serial(arrays))]


def _staying_serial(arrays: list[str]) -> str:
    return f"The writes to {', '.join(arrays)} stay serial"


def share_writes(plan: Plan, loop: Loop) -> Candidates:
    """For a loop that is serial only by its writes through an index, or that is parallel around such a loop."""
    state, arrays = plan.state, indexed_arrays(plan.state, loop)
    if not arrays or not _is_plain(state, loop) or needs_exit(state, loop):
        return
    kinds = {array: kind for array in arrays if (kind := _kind(state, loop, array))}
    if not any(_lacks_threads(plan, loop, array, kinds.get(array, "atomic")) for array in arrays):
        return
    otherwise = _staying_serial(arrays)
    if len(kinds) == len(arrays) and not is_serial(state, [loop], {*arrays, *divisible(state, loop)}):
        yield Candidate(otherwise, _share, loop.name, kinds)
    elif len(kinds) == len(arrays) and _follows_a_scan(state, loop, arrays):
        yield Candidate(otherwise, _share_after_scan, loop.name, arrays)
    elif len(kinds) < len(arrays) and (found := depth_test_in(state, loop)):
        # A loop around that also changes the extremes in another way leaves the search to an inner one.
        inside = (place for place in users(state, found.extreme.array) if place.is_under(loop))
        is_alone = all(place.loops == found.place.loops for place in inside)
        if is_alone and _lacks_threads(plan, loop, found.extreme.array, "update"):
            yield Candidate(otherwise, _share_search, loop.name)
    elif isinstance(body := chain(loop)[-1].child, Sequence) and body.contents.loops and is_parallel(state, loop):
        yield Candidate(otherwise, _share_parts, loop.name)


def _is_plain(state: State, loop: Loop) -> bool:
    places = state.places_under(loop)
    around = (other for place in places for other in place.loops)
    is_unmapped = all(other.is_serial and len(other.dims) == 1 for other in around)
    return is_unmapped and len(places) <= MOST_STATEMENTS and not any(place.is_marked for place in places)


def _kind(state: State, loop: Loop, array: str) -> Kind | None:
    if (found := recognised(scatters_into, state, loop, array)) is None:
        return None
    if recognised(commuting_operator, state, loop, array):
        return "atomic"
    if (update := shared_operator(found.values())) and update.operator.sums and state.reassociate:
        return "sum"
    if len({place.loops for place in found}) > 1:
        return None
    return "store" if all(scatter.is_store for scatter in found.values()) else "update"


def _lacks_threads(plan: Plan, top: Loop, array: str, kind: Kind) -> bool:
    """Whether a write would gain from threads for its serial loops too."""
    state, device = plan.state, plan.state.device
    for place in state.places_under(top):
        if array in indexed_arrays(state, place.leaf):
            parallel = [loop for loop in place.loops if is_parallel(state, loop)]
            serial = [loop for loop in place.loops[place.loops.index(top) :] if loop not in parallel]
            threads, columns = prod(map(plan.length, parallel)), 1
            if place.loops[-1] in parallel:
                columns = plan.length(place.loops[-1])
            terms = prod(map(plan.length, serial)) * threads // columns
            size = ScatterSize(terms, _rows(plan, place, terms), columns, state.arrays[array].dtype.itemsize)
            shared = (
                cost.seconds([size], _SHORTEST[kind], device) if kind != "atomic" else cost.atomic_seconds(size, device)
            )
            if is_clearly_faster(shared, cost.serial_seconds(size, threads, device)):
                return True
    return False


def _rows(plan: Plan, place: Place, terms: int) -> int:
    """Those among which data chooses. A table for more than the `terms` is weighed later, where it can be declined."""
    body = plan.state.statements[place.leaf.statement].body
    assert isinstance(body, Assign)
    axes = zip(plan.state.arrays[body.target.array].shape, body.target.subscripts, strict=True)
    return min(prod(plan.estimate(extent) for extent, at in axes if not isinstance(at, Index)), terms)


def _follows_a_scan(state: State, top: Loop, arrays: Collection[str]) -> bool:
    """Whether a perfect nest passes nothing else on than running sums, say, as where it counts what it has kept."""
    nest, writes = chain(top), _writes_to(state, top, arrays)
    if nest != loops(top):
        return False
    running = {
        element.array: writers for at in writes for element, writers in running_values(state, nest[-1], at).items()
    }
    updates = [update_of(state.statements[at.leaf.statement].body) for writers in running.values() for at in writers]
    is_scan = len(updates) == len(running) and all(one and may_regroup(state, one.operator) for one in updates)
    read = (
        access.array
        for at in state.places_under(top)
        if at not in writes
        for access in state.statements[at.leaf.statement].accesses
    )
    is_alone = sum(array in running for array in read) == 2 * len(running)
    return bool(running) and is_scan and is_alone and not is_serial(state, nest, {*arrays, *running})


def _writes_to(state: State, top: Loop, arrays: Collection[str]) -> list[Place]:
    return [at for at in state.places_under(top) if state.statements[at.leaf.statement].accesses[-1].array in arrays]


def _share_after_scan(plan: Plan, loop: str, arrays: Collection[str]) -> None:
    top = plan.state.loop(loop)
    statements, names = [at.leaf.statement for at in _writes_to(plan.state, top, arrays)], [x.name for x in chain(top)]
    if len(names) > 1:
        (loop,) = plan.take("flatten", *names, why="One scan runs through all of these loops.")["merged"]
    why = "A scan finds the running values beforehand, so that the writes need not wait for them."
    (second,) = plan.take("defer", loop, *statements, why=why)["second"]
    plan.take_first(share_writes(plan, plan.state.loop(second)))


def _share_search(plan: Plan, loop: str) -> None:
    """What the loop works out ahead of its test goes into loops of its own."""
    found = depth_test_in(plan.state, plan.state.loop(loop))
    assert found is not None
    _inline_own(plan, loop, {found.flag.array})
    top = plan.state.loop(loop)
    names, test = list(statement_names(top)), found.place.leaf.statement
    depth = len(plan.state.places_under(top)[0].loops_above(top))
    _separate(plan, {name: "search" if n >= names.index(test) else None for n, name in enumerate(names)}, depth)
    why = "Of the iterations that pass the test in one row, only the last has to store."
    _map_passes(plan, plan.take("locate", *_nests_of(plan.state, [test], depth), why=why))
    plan.withdraw([note for note in plan.notes if note.startswith(f"{found.flag.array} is stored")])  # It is gone.


def _share_parts(plan: Plan, loop: str) -> None:
    made = plan.take("distribute", loop, why="The writes through an index get a nest of their own.")
    parts = each_loop(plan, [plan.state.loop(name) for name in made["parts"]])
    if not any([plan.take_first(share_writes(plan, part)) for part in parts]):  # noqa: C419
        raise Declined(f"a loop inside {loop} passes other values on")


def _share(plan: Plan, loop: str, kinds: Mapping[str, Kind]) -> None:
    _inline_own(plan, loop)
    state, top = plan.state, plan.state.loop(loop)
    if set(kinds.values()) == {"atomic"} and chain(top) == loops(top) and not is_serial(state, chain(top), kinds):
        map_atomically(plan, loop)
        return
    # Sums go together with what is atomic already. Any other array is on its own, and so is all the rest.
    groups = {}
    for place in state.places_under(top):
        array = state.statements[place.leaf.statement].accesses[-1].array
        groups[place.leaf.statement] = "fold" if kinds.get(array) in ("atomic", "sum") else kinds.get(array) and array
    depth = len(state.places_under(top)[0].loops_above(top))
    _separate(plan, groups, depth)
    for name in _nests_of(plan.state, [statement for statement, group in groups.items() if group], depth):
        own = {kinds[array] for array in indexed_arrays(plan.state, plan.state.loop(name))}
        if own == {"atomic"}:
            map_atomically(plan, name)
        elif "sum" in own:
            _share_sums(plan, name)
        else:
            _share_in_order(plan, name, own.pop())


def _inline_own(plan: Plan, loop: str, kept: Collection[str] = ()) -> None:
    """The loop's own cheap temporaries may have been kept for a reduction, which it will not become."""
    state, top = plan.state, plan.state.loop(loop)
    own = {name for name in written_under(state, [top]) if all(place.is_under(top) for place in users(state, name))}
    own.difference_update(kept)
    if any(state.arrays[name].role == "temporary" for name in own & state.arrays.keys()):
        plan.take_first(inline(plan, top, state.arrays.keys() - own))


def _nests_of(state: State, statements: Iterable[str], depth: int) -> list[str]:
    """The loops at `depth` around the statements."""
    return list(dict.fromkeys(state.places_of(name)[0].loops[depth].name for name in statements))


def _separate(plan: Plan, groups: Mapping[str, str | None], depth: int) -> None:
    """Distribute the loops from `depth` on, the inner ones first, until each holds the statements of one group."""

    def groups_in(node: Node) -> set[str | None]:
        return {groups[name] for name in statement_names(node)}

    while True:
        tops = map(plan.state.loop, _nests_of(plan.state, groups, depth))
        if not (mixed := [top for top in tops if len(groups_in(top)) > 1]):
            return
        holder = mixed[0]
        while inner := [part for part in _parts(holder) if isinstance(part, Loop) and len(groups_in(part)) > 1]:
            holder = inner[0]
        starts = [name_of(next(run)) for _, run in groupby(_parts(holder), groups_in)]
        plan.take("distribute", holder.name, before=starts[1:], why="Writes through an index get loops of their own.")


def _parts(top: Loop) -> tuple[Node, ...]:
    body = chain(top)[-1].child
    return body.children if isinstance(body, Sequence) else (body,)


def _share_sums(plan: Plan, loop: str) -> None:
    written, device = [one for one in measured(plan, loop) if is_float_sum(one)], plan.state.device
    sizes, room = [size_of(plan, one) for one in written], operand_bytes(plan, loop)
    may_elect = all(len({place.loops for place in one.places}) == 1 for one in written)
    # With no example, a row may have any number of terms. Passes over indices are then cheap only beside long rows.
    is_a_guess = room == inf and not all(one.columns for one in written)
    ways = list(cost.ways_to_sum(sizes, may_elect and not is_a_guess and not _is_ragged(plan.state, loop)))
    if len(indexed_arrays(plan.state, plan.state.loop(loop))) > 1:
        ways = [way for way in ways if not way.rounds]
    way = fastest(_fitting(sizes, ways, room), lambda way: cost.seconds(sizes, way, device))
    _check_gain(plan, written[0], sizes, cost.seconds(sizes, way, device))
    if way.rounds:
        why = f"Most rows have at most {way.rounds} terms, which are added in their order and need no accumulators."
        (loop,) = _elect(plan, loop, way, why)["rest"]
    why = "As integers, scaled to the largest of each element, the terms give the same sum in any order."
    options = _unusual(way, Way(rows="all"), "rows", "keep", "common")
    _map_passes(plan, plan.take("fixed_point", _sieved(plan, loop, way), why=why, **options))


def _share_in_order(plan: Plan, loop: str, kind: Kind) -> None:
    (written,), device = measured(plan, loop), plan.state.device
    size, array, is_ragged = size_of(plan, written), written.array.name, _is_ragged(plan.state, loop)
    room = operand_bytes(plan, loop)
    # Ragged rows seldom overlap.
    rounds = 1 if kind == "store" or is_ragged else cost.rounds_for_all(size)
    ways = cost.ways_to_store(size, rounds, is_ragged, device) if rounds else []
    timed = {way: cost.seconds([size], way, device) for way in _fitting([size], ways, room)}
    seconds = min(timed.values(), default=inf)
    if kind == "update" and not is_ragged and may_have_copies(plan.state, plan.state.loop(loop)):
        chunk, with_copies = cost.chunk_with_copies(size, _threads(plan, written), copy_bytes(plan, loop), room, device)
        if with_copies < seconds:
            _check_gain(plan, written, [size], with_copies)
            split_into_copies(plan, loop, chunk)
            return
    if not timed:
        raise Declined(f"each element of {array} gets many updates, whose order matters")
    _check_gain(plan, written, [size], seconds)
    way = min(timed, key=timed.__getitem__)
    if kind == "store":
        _elect(plan, _sieved(plan, loop, way), way, f"Only the last store to each element of {array} has to be made.")
    else:
        _elect(plan, _sieved(plan, loop, way), way, f"In each round, every element of {array} gets its next update.")
        more = "one update" if rounds == 1 else f"{rounds} updates"
        plan.note(f"If an element of {array} gets more than {more}, one thread makes the further ones, in their order.")


def _fitting(sizes: list[ScatterSize], ways: list[Way], room: float) -> list[Way]:
    """The ways whose temporaries a sieve can keep within `room`. All of them as they are, if there is none."""
    return [fitted for way in ways if (fitted := cost.within(room, sizes, way))] or list(ways)


def _check_gain(plan: Plan, written: Written, sizes: list[ScatterSize], seconds: float) -> None:
    """The passes take `seconds` in each iteration around them. As written, parallel ones run side by side."""
    around = prod(plan.length(loop) for loop in written.outer if is_parallel(plan.state, loop))
    threads, together = around * _threads(plan, written), [replace(one, terms=around * one.terms) for one in sizes]
    as_written = sum(cost.serial_seconds(size, threads, plan.state.device) for size in together)
    if is_clearly_faster(as_written, around * seconds):
        raise Declined(f"{written.array.name} has too many elements for its writes to repay a table of them")


def _threads(plan: Plan, written: Written) -> int:
    """The iterations of the nest's loops that are parallel as it is."""
    inside = written.places[0].loops[len(written.outer) :]
    return prod(plan.length(loop) for loop in inside if is_parallel(plan.state, loop))


def _sieved(plan: Plan, loop: str, way: Way) -> str:
    """The loop that takes the place of `loop`."""
    if way.length is None:
        return loop
    made = plan.take("sieve", loop, way.length, why="Tables for a part of the rows are no larger than the operands.")
    (parts,) = made["parts"]
    if not (extent := extent_in_sizes(plan.state, parts)).is_constant:
        why = "Each part takes a pass over all indices, so a far larger array gets another schedule."
        plan.take("assume", parts, most=2 * plan.estimate(extent), why=why)
    return made["inner"][0]


def _elect(plan: Plan, loop: str, way: Way, why: str) -> Made:
    """Elect, without a gather if that is refused, and map the passes."""
    options = _unusual(way, Way(rounds=1), "rounds", "parts")
    made = recognised(plan.take, "elect", loop, gather=True, why=why, **options) if way.gather else None
    made = made or plan.take("elect", loop, why=why, **options)
    _map_passes(plan, made)
    return made


def _unusual(way: Way, usual: Way, *options: str) -> dict[str, object]:
    return {name: getattr(way, name) for name in options if getattr(way, name) != getattr(usual, name)}


def _map_passes(plan: Plan, made: Made) -> None:
    """Those that are parallel as they are go with the program's other nests, and may be fused with them."""
    for role, names in made.items():
        for name in names if role != "rest" else ():
            top = plan.state.loop(name)
            if role in ("vote", "survey") or indexed_arrays(plan.state, top) or elected_arrays(plan.state, top):
                map_atomically(plan, name)


def _is_ragged(state: State, top: str) -> bool:
    return any(
        is_segment(state, loop) or (exit_of(state, loop) and is_endless(state, loop)) for loop in loops(state.loop(top))
    )
