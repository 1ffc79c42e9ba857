"""The strategy for writes through an index. It rewrites them until their order does not matter, and makes them atomic.

| The writes to an array                      | What they take first                                                 |
| Sums of integers, extremes, one same value  | Nothing                                                              |
| Stores                                      | `elect`, for the last                                                |
| Sums of floats                              | `fixed_point`. Long rows with few terms each take `elect` before it  |
| Any other update                            | `elect`, in rounds. Or copies, for many terms that may be regrouped  |

`scatter_kernels.py` then maps each pass.
"""

from collections.abc import Collection, Iterable, Mapping
from itertools import groupby
from math import prod
from typing import Literal

from polysched.analysis.dependences import is_parallel
from polysched.analysis.exits import exit_of, is_endless
from polysched.analysis.folds import update_of
from polysched.analysis.liveness import users, written_under
from polysched.analysis.regrouping import divisible, is_serial, may_regroup
from polysched.analysis.scatters.expansion import Expansion, Written
from polysched.analysis.scatters.fixed_point import MOST_UNCOUNTED
from polysched.analysis.scatters.writes import (
    commuting_operator,
    elected_arrays,
    indexed_arrays,
    scatters_into,
    shared_operator,
)
from polysched.analysis.segments import is_segment, needs_exit
from polysched.auto.accumulations import MOST_STATEMENTS
from polysched.auto.gpu.scatter_copies import may_have_copies, split_into_copies
from polysched.auto.gpu.scatter_kernels import map_atomically
from polysched.auto.nests import each_loop, name_of
from polysched.auto.plan import Candidate, Candidates, Declined, Plan, recognised
from polysched.auto.strategy import run
from polysched.auto.temporaries import inline
from polysched.cost.shapes import scatters as cost
from polysched.cost.shapes.scatters import ScatterSize
from polysched.model.state import State
from polysched.model.tree import Loop, Node, Place, Sequence, chain, loops, statement_names
from polysched.passes.declaration import Made
from polysched.passes.loops.assume import extent_in_sizes
from polysched.passes.rewrites.defer import running_values

Kind = Literal["atomic", "sum", "store", "update"]

# The kernels that each kind takes at the least.
_LAUNCHES: Mapping[Kind, int] = {"atomic": 1, "sum": 4, "store": 3, "update": 6}
# Up to so many iterations, their numbers fit an int32, and no element has to count its terms.
_MOST_ITERATIONS = min(MOST_UNCOUNTED, 2**31) // MOST_STATEMENTS


def share_scatters(plan: Plan, settled: Collection[str] = ()) -> set[str]:
    """Try each loop, outermost first, but for those of `settled` statements. Returns the new statements."""
    before = plan.state.statements
    for loop in each_loop(plan, [loop for loop in plan.state.loops.values() if indexed_arrays(plan.state, loop)]):
        if all(name in before and name not in settled for name in statement_names(loop)):
            run(plan, share_writes, [loop])
    return plan.state.statements.keys() - before.keys()


def share_writes(plan: Plan, loop: Loop) -> Candidates:
    """For a loop that is serial only by its writes through an index, or that is parallel around such a loop."""
    state, arrays = plan.state, indexed_arrays(plan.state, loop)
    if not arrays or not _is_plain(state, loop) or needs_exit(state, loop):
        return
    kinds = {array: kind for array in arrays if (kind := _kind(state, loop, array))}
    if not any(_lacks_threads(plan, loop, array, kinds.get(array, "atomic")) for array in arrays):
        return
    otherwise = f"The writes to {', '.join(arrays)} stay serial"
    if len(kinds) == len(arrays) and not is_serial(state, [loop], {*arrays, *divisible(state, loop)}):
        yield Candidate(otherwise, _share, loop.name, kinds)
    elif len(kinds) == len(arrays) and _follows_a_scan(state, loop, arrays):
        yield Candidate(otherwise, _share_after_scan, loop.name, arrays)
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
    """Whether a write is in long serial loops, with too few parallel ones beside them."""
    state = plan.state
    for place in state.places_under(top):
        if array in indexed_arrays(state, place.leaf):
            parallel = [loop for loop in place.loops if is_parallel(state, loop)]
            serial = [loop for loop in place.loops[place.loops.index(top) :] if loop not in parallel]
            is_long = cost.repays_launches(prod(map(plan.length, serial)), _LAUNCHES[kind], state.device)
            if is_long and prod(map(plan.length, parallel)) < cost.busy_threads(state.device):
                return True
    return False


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


def _inline_own(plan: Plan, loop: str) -> None:
    """The loop's own cheap temporaries may have been kept for a reduction, which it will not become."""
    state, top = plan.state, plan.state.loop(loop)
    own = {name for name in written_under(state, [top]) if all(place.is_under(top) for place in users(state, name))}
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
    written = _measured(plan, loop)
    size, device = max((_size(plan, one) for one in written), key=lambda one: one.accumulator_bytes), plan.state.device
    may_elect = all(len({place.loops for place in one.places}) == 1 for one in written)
    rows = "by_term" if may_elect and not _is_ragged(plan.state, loop) and cost.is_sparse(size, device) else "all"
    if (
        len(written) == 1
        and may_elect
        and not _is_ragged(plan.state, loop)
        and (rounds := cost.rounds_for_most(size, device))
    ):
        why = f"Most rows have at most {rounds} terms, which are added in their order and need no accumulators."
        (loop,) = _elect(plan, loop, size, rounds, why)["rest"]
        rows = "written" if rows == "all" else rows
        loop = _in_parts(plan, loop, size)
    why = "As integers, scaled to the largest of each element, the terms give the same sum in any order."
    options = {} if rows == "all" else {"rows": rows}
    _map_passes(plan, plan.take("fixed_point", loop, why=why, **options))


def _in_parts(plan: Plan, loop: str, size: ScatterSize) -> str:
    """Take the columns a part at a time, if the accumulators of all would outweigh the operands."""
    (written,) = Expansion(plan.state, plan.state.loop(loop)).written
    nest, columns = chain(plan.state.loop(loop)), max(written.columns.values(), key=plan.length)
    width = cost.columns_at_once(size, plan.length(columns))
    if width >= plan.length(columns) or columns not in nest:
        return loop
    why = "A part of the columns at a time keeps the accumulators smaller than the operands."
    made = plan.take("split", columns.name, width, why=why)
    around = [one.name for one in nest[: nest.index(columns)]]
    if around:
        plan.take("reorder", *made["outer"], *around, why=why)
    return loop if around else made["inner"][0]


def _share_in_order(plan: Plan, loop: str, kind: Kind) -> None:
    (written,) = _measured(plan, loop)
    size, array, is_ragged = _size(plan, written), written.array.name, _is_ragged(plan.state, loop)
    if not cost.repays_launches(size.terms, _LAUNCHES[kind], plan.state.device, size.rows):
        raise Declined(f"{array} has too many elements for its writes to repay a table of them")
    if kind == "store":
        _elect(plan, loop, size, 1, f"Only the last store to each element of {array} has to be made.")
        return
    # Ragged rows seldom overlap.
    rounds = 1 if is_ragged else cost.rounds_for_all(size)
    if not is_ragged and size.mean > 1 and may_have_copies(plan.state, plan.state.loop(loop)):
        split_into_copies(plan, loop)
    elif rounds:
        _elect(plan, loop, size, rounds, f"In each round, every element of {array} gets its next update.")
        more = "one update" if rounds == 1 else f"{rounds} updates"
        plan.note(f"If an element of {array} gets more than {more}, one thread makes the further ones, in their order.")
    else:
        raise Declined(f"each element of {array} gets many updates, whose order matters")


def _elect(plan: Plan, loop: str, size: ScatterSize, rounds: int, why: str) -> Made:
    """Elect, with a gather if that is better and legal, and map the passes."""
    is_ragged = _is_ragged(plan.state, loop)
    parts = 1 if is_ragged or rounds > 1 else cost.table_parts(size, plan.state.device)
    options = {name: value for name, value in (("rounds", rounds), ("parts", parts)) if value > 1}
    made = None
    if not is_ragged and cost.prefers_gather(size, rounds):
        made = recognised(plan.take, "elect", loop, gather=True, why=why, **options)
    made = made or plan.take("elect", loop, why=why, **options)
    _map_passes(plan, made)
    return made


def _map_passes(plan: Plan, made: Made) -> None:
    """Those that are parallel as they are go with the program's other nests, and may be fused with them."""
    for role, names in made.items():
        for name in names if role != "rest" else ():
            top = plan.state.loop(name)
            if role == "vote" or indexed_arrays(plan.state, top) or elected_arrays(plan.state, top):
                map_atomically(plan, name)


def _measured(plan: Plan, name: str) -> list[Written]:
    """What the loop writes. A symbolic length is first bounded, if its example allows it."""
    top = plan.state.loop(name)
    if len(loops(top)) == 1 or not any(is_endless(plan.state, loop) for loop in loops(top)):
        rows = {loop for one in Expansion(plan.state, top).written for at in one.places for loop in one.row_loops(at)}
        extent = extent_in_sizes(plan.state, name)
        is_alone = [loop for loop in loops(top) if loop in rows] == [top]
        if is_alone and not extent.is_constant and plan.knows(extent) and plan.estimate(extent) <= _MOST_ITERATIONS:
            plan.take("assume", name, most=_MOST_ITERATIONS, why="The numbers of the iterations then fit 32 bits.")
    return Expansion(plan.state, plan.state.loop(name)).written


def _size(plan: Plan, written: Written) -> ScatterSize:
    inner = (written.row_loops(place)[len(written.outer) :] for place in written.places)
    terms = sum(
        plan.iterations([x.name for x in some]) if len(some) == 1 else prod(map(plan.length, some)) for some in inner
    )
    rows = prod(plan.estimate(extent, max(terms, 1)) for extent in written.shape(written.chosen))
    columns = prod(map(plan.length, written.columns.values()))
    return ScatterSize(terms, rows, columns, written.array.dtype.itemsize)


def _is_ragged(state: State, top: str) -> bool:
    return any(
        is_segment(state, loop) or (exit_of(state, loop) and is_endless(state, loop)) for loop in loops(state.loop(top))
    )
