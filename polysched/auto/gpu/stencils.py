"""The strategy for stencils: overlapped tiles, over several steps of a time loop or over a pipeline."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod

from polysched.analysis.spans import axis, fixed_span
from polysched.auto.gpu.halos import WORTH_TRYING, Tiling, best_tiling, untiled_cost
from polysched.auto.plan import REFUSALS, Plan
from polysched.errors import IllegalSchedule
from polysched.model.index import Index
from polysched.model.state import State
from polysched.model.statements import Assign, Statement
from polysched.model.tree import Loop, parts_of, statement_names
from polysched.passes.rewrites.overlap import pipeline
from polysched.passes.rewrites.stencils.chain import Chain
from polysched.passes.rewrites.stencils.sweeps import sweep_at
from polysched.passes.rewrites.tile_time import time_chain, whole_steps
from polysched.polyhedra.sets import union
from polysched.process.libraries import nx

DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16)
# Each sweep of a chain is spelled out, in each unrolled turn, twice.
MOST_SWEEPS = 24
# Tiles must save this much to be worth their code.
LEAST_GAIN = 1.25
# From this many neighbours on, even a lone stencil gains from having each row loaded once.
MANY_NEIGHBOURS = 5
UNKNOWN_STEPS = 1000


def read_at_offsets(state: State) -> set[str]:
    """The temporaries of which some statement reads neighbouring elements. Inlining would compute each of those."""
    found = (name for statement in state.statements.values() for name in _neighbourhoods(statement))
    return {name for name in found if state.arrays[name].role == "temporary"}


def tile_stencils(plan: Plan, stays_whole: Callable[[Loop], bool]) -> None:
    """A time loop that `stays_whole` is left to another strategy."""
    for node in parts_of(plan.state.tree):
        if isinstance(node, Loop) and _may_be_time(plan.state, node) and not stays_whole(plan.state.loop(node.name)):
            with plan.trying(f"Loop {node.name} sweeps memory once for each statement and iteration"):
                _tile_time(plan, plan.state.loop(node.name))
    for names in list(_pipelines(plan.state)):
        with plan.trying(f"{', '.join(names)} do not share tiles"):
            _overlap(plan, names)


def _neighbourhoods(statement: Statement) -> dict[str, int]:
    """The arrays that the statement reads at several constant offsets from one another, with their number."""
    found: dict[tuple[object, ...], set[object]] = {}
    for access in statement.accesses:
        if access.element and not access.writes and not access.element.children:
            moving = [s - s.constant for s in access.element.subscripts if isinstance(s, Index)]
            if any(not s.variables.isdisjoint(statement.iterators) for s in moving):
                found.setdefault((access.array, *moving), set()).add(access.element.subscripts)
    return {str(key[0]): len(elements) for key, elements in found.items() if len(elements) > 1}


def _may_be_time(state: State, loop: Loop) -> bool:
    """Whether the loop's body is sweeps, of which one needs a neighbouring cell of what they write."""
    places = state.places_under(loop)
    if len(places) > MOST_SWEEPS or len(loop.contents.loops) < 2:
        return False
    try:
        sweeps = [sweep_at(state, place, loop) for place in places]
    except IllegalSchedule:
        return False
    written = {sweep.array for sweep in sweeps}
    return any(any(d) for sweep in sweeps for read, d in sweep.offsets.items() if read.array in written)


def _tile_time(plan: Plan, time: Loop) -> None:
    """The depth with the least cost, counting the iterations left over and the copy before an odd number of passes."""
    single = time_chain(plan.state, time, 1)
    _check_grid(plan, single)
    count, each = whole_steps(plan.state, single)[1], untiled_cost(single)
    steps = plan.estimate(count, UNKNOWN_STEPS)
    options: list[tuple[float, int, Tiling]] = []
    for depth in (n for n in DEPTHS if n * len(single.sweeps) <= MOST_SWEEPS and (n <= steps or not count.is_constant)):
        chain = single if depth == 1 else time_chain(plan.state, time, depth)
        if (tiling := best_tiling(plan, chain)) is None:
            break
        passes, rest = divmod(steps if count.is_constant else max(steps, 4 * depth), depth)
        copies = passes % 2 * sum(2 * plan.state.arrays[name].dtype.itemsize for name in chain.carried)
        options.append(((passes * tiling.cost + rest * each + copies) / (passes * depth + rest), depth, tiling))
    options.sort(key=lambda option: option[:2])
    if not options or options[0][0] * LEAST_GAIN > each:
        raise IllegalSchedule("its halo, or the registers for it, would cost more than tiles in time save")
    near = (option for option in options if option[0] <= WORTH_TRYING * options[0][0])
    cost, depth, tiling = plan.choose(f"{single.sweeps[0].statement}.depth", *near)
    why = f"Iterations take {depth} to a pass over memory, at about {cost / each:.0%} of the cost. {_summary(tiling)}"
    known, arrays = set(plan.state.statements), set(plan.state.arrays)
    plan.take("tile_time", time.name, depth, tile=tiling.tile, ahead=tiling.ahead or None, why=why)
    for name in plan.state.arrays.keys() - arrays:
        plan.boundaries[name] = "tiles overlap, so a pass cannot write the array that it reads"
    _map(plan, known, tiling)


def _pipelines(state: State) -> Iterator[list[str]]:
    """The sweeps outside any other loop, grouped by the arrays that they pass on or both read."""
    graph: nx.Graph[str] = nx.Graph()
    for node in parts_of(state.tree):
        names = statement_names(node)
        if (
            len(names) == 1
            and node.contents.bindings == {None}
            and _is_sweep(state, statement := state.statements[names[0]])
        ):
            arrays = {a.array for a in statement.accesses if a.array in state.written}
            graph.add_edges_from(
                (statement.name, f"@{name}") for name in sorted(arrays | _neighbourhoods(statement).keys())
            )
    order = statement_names(state.tree)
    for part in nx.connected_components(graph):
        names = [name for name in order if name in part]
        counts = [count for name in names for count in _neighbourhoods(state.statements[name]).values()]
        lone = len(names) == 1 and (
            max(counts, default=0) < MANY_NEIGHBOURS or len(state.statements[names[0]].iterators) < 2
        )
        if counts and not lone and len(names) <= MOST_SWEEPS:
            yield names


def _is_sweep(state: State, statement: Statement) -> bool:
    """By its subscripts alone, which spares isl the statements that are no stencils."""
    if not isinstance(statement.body, Assign):
        return False
    moving = [
        s.variables.intersection(statement.iterators) for s in statement.body.target.subscripts if isinstance(s, Index)
    ]
    return sorted(name for names in moving for name in names) == sorted(statement.iterators)


def _overlap(plan: Plan, names: list[str]) -> None:
    state = plan.state
    try:
        chain = pipeline(state, [state.places_of(name)[0] for name in names])
        _check_grid(plan, chain)
    except REFUSALS:
        return
    if len(names) <= 2 and any(state.arrays[name].role == "temporary" for name in chain.stored):
        return
    if (tiling := best_tiling(plan, chain)) is None:
        raise IllegalSchedule("their halo, or the registers for it, would cost more than tiles save")
    why = f"In overlapped tiles each input is read once, and what passes between them stays on chip. {_summary(tiling)}"
    plan.take("overlap", *names, tile=tiling.tile, ahead=tiling.ahead or None, why=why)
    _map(plan, set(state.statements), tiling)


def _check_grid(plan: Plan, chain: Chain) -> None:
    """A warp lies along the fastest axis, and a pass moves all of each array that it carries."""
    array = plan.state.arrays[next(iter(chain.stored))]
    if (length := array.shape[chain.axes[2]]).is_constant and length.constant < plan.state.device.warp_size // 2:
        raise IllegalSchedule(f"the rows of {array.name} are too short for a warp")
    for name in chain.carried:
        cells = union(sweep.cells for sweep in chain.sweeps if sweep.array == name)
        spans = [fixed_span(axis(cells, n), plan.state.sizes.names) for n in range(chain.rank)]
        if 4 * prod(plan.estimate(span.extent) for span in spans) < prod(
            map(plan.estimate, plan.state.arrays[name].shape)
        ):
            raise IllegalSchedule(f"it changes little of {name}, all of which a pass would move")


def _summary(tiling: Tiling) -> str:
    return f"Halos add {tiling.redundancy - 1:.0%} to the work, and a thread needs about {tiling.registers} registers."


def _map(plan: Plan, known: set[str], tiling: Tiling) -> None:
    last = [name for name in statement_names(plan.state.tree) if name not in known][-1]
    loops = plan.state.places_of(last)[0].loops[: -len(tiling.step)]
    tiles = [loop.name for loop in loops[: len(loops) - bool(tiling.ahead)][-len(tiling.tile) :]]
    why = (
        "A block takes a tile. Its threads keep the last rows in registers, and get their neighbours' cells from them."
    )
    plan.take("map_tiles", *tiles, step=tiling.step, unroll=tiling.unroll if tiling.unroll > 1 else None, why=why)
