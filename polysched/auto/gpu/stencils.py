"""The strategy for stencils: overlapped tiles, over several steps of a time loop or over a pipeline."""

from collections.abc import Iterator
from math import prod

from polysched.analysis.exits import exit_of
from polysched.analysis.spans import fixed_span, loop_spans
from polysched.auto.gpu.serial.block_loops import stays_in_one_block
from polysched.auto.plan import Candidate, Candidates, Declined, Plan, recognised
from polysched.cost.choice import is_clearly_faster
from polysched.cost.gpu_time import launch_seconds
from polysched.cost.shapes.stencil_tiles import (
    Tiling,
    cost_with_waiting,
    rows_ahead,
    seconds_without_tiles,
    tiled_seconds,
    tilings,
    untiled_cost,
)
from polysched.cost.shapes.sweep_patches import flat_seconds, grid_of
from polysched.cost.workload import UNKNOWN_EXTENT, Workload
from polysched.model.expressions import variables_of
from polysched.model.index import Index
from polysched.model.state import State
from polysched.model.statements import Assign, Statement
from polysched.model.tree import Loop, parts_of, statement_names
from polysched.passes.declaration import Made
from polysched.passes.rewrites.overlap import pipeline
from polysched.passes.rewrites.stencils.chain import Chain
from polysched.passes.rewrites.stencils.composition import EDGE_CELLS
from polysched.passes.rewrites.stencils.tiles import vector_width
from polysched.passes.rewrites.tile_time import sweeps_in, time_chain, whole_steps
from polysched.polyhedra.sets import axis, union
from polysched.process.libraries import nx

# The candidates, which their costs rank.
DEPTHS = (1, 2, 3, 4, 5, 6, 8, 12, 16)
# A limit on compile time: each sweep of a chain is spelled out, in each unrolled turn, twice.
MOST_SWEEPS = 32
# Another: the proof has a case for each edge that a read wraps around. Symbolic sizes and a third axis slow it further.
MOST_WRAPPING_READS = 32
# A limit on search: tuning tries whatever is estimated to cost at most this many times the least.
WORTH_TRYING = 1.5
# The accuracy of the costs of one chain at several depths, whose errors are mostly the same.
AS_GOOD = 1.05


def read_at_offsets(state: State) -> set[str]:
    """The temporaries of which some statement reads neighbouring elements. Inlining would compute each of those."""
    found = (name for statement in state.statements.values() for name in _neighbourhoods(statement))
    return {name for name in found if state.arrays[name].role == "temporary"}


def tile_time_loop(plan: Plan, loop: Loop, unmapped: list[tuple[Made, Tiling]]) -> Candidates:
    """The tiles are added to `unmapped`, for `map_time_tiles`."""
    if _may_be_time(plan.state, loop) and not stays_in_one_block(plan, loop, max(DEPTHS)):
        yield Candidate(f"Loop {loop.name} gets no tiles in time", _tile_time, loop, unmapped)


def map_time_tiles(_: Plan, tiles: tuple[Made, Tiling]) -> Candidates:
    yield Candidate("The tiles in time get no registers", _map, *tiles)


def tile_pipeline(plan: Plan, names: list[str]) -> Candidates:
    """One or two sweeps that would still store a temporary are better left to inlining."""
    state = plan.state
    if chain := recognised(pipeline, state, [state.places_of(name)[0] for name in names]):
        stores_temporary = any(state.arrays[name].role == "temporary" for name in chain.stored)
        if (len(names) > 2 or not stores_temporary) and (len(names) > 1 or _gains_alone(plan, chain)):
            loss = "do not share tiles" if names[1:] else "gets no tiles with a halo"
            yield Candidate(f"{', '.join(names)} {loss}", _overlap, names, chain)


def _gains_alone(plan: Plan, chain: Chain) -> bool:
    """Whether tiles, which load each row once, are quicker than a lone sweep that leaves its neighbours to the caches.

    A gain of less time than a launch takes is not worth their code.
    """
    (place,) = plan.state.places_of(chain.sweeps[0].statement)
    if not place.loops or recognised(lambda: chain.axes) is None:
        return False
    device, sized = plan.state.device, Workload(plan.state, plan.assumed_sizes())
    rows = {plan.state.arrays[version.array].shape[chain.axes[2]] for version in chain.versions}
    has_whole_rows = rows == {loop_spans(plan.state, place.loops[-1])[0].extent}
    plain = flat_seconds(grid_of(sized, place.loops), device, vector_width(chain), has_whole_rows)
    tiled = (tiled_seconds(sized, chain, tiling) for tiling in tilings(sized, chain, rows_ahead(chain), 1))
    return min(tiled, default=plain) + launch_seconds(device, 1) < plain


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
    if not 1 < len(places) <= MOST_SWEEPS or len(loop.contents.loops) < 2 or loop.contents.bindings != {None}:
        return False
    sweeps = recognised(sweeps_in, state, loop) or []
    written = {sweep.array for sweep in sweeps}
    return any(any(d) for sweep in sweeps for read, d in sweep.offsets.items() if read.array in written)


def _tile_time(plan: Plan, time: Loop, unmapped: list[tuple[Made, Tiling]]) -> None:
    """The depth with the least cost, counting the iterations left over and the copy before an odd number of passes."""
    if any(exit_of(plan.state, loop) for loop in (*plan.state.places_under(time)[0].loops_above(time), time)):
        raise Declined("data may end it, and tiles would not keep the test")
    single = time_chain(plan.state, time, 1)
    _check_grid(plan, single)
    count, each = whole_steps(plan.state, single)[1], untiled_cost(single)
    steps = plan.estimate(count, UNKNOWN_EXTENT)
    options, is_quicker = list[tuple[float, int, Tiling]](), False
    for depth in (n for n in DEPTHS if n <= _deepest(single) and (n <= steps or not count.is_constant)):
        chain = single if depth == 1 else time_chain(plan.state, time, depth)
        if (tiling := _best_tiling(plan, chain)) is None:
            break
        passes, rest = divmod(steps if count.is_constant else max(steps, 4 * depth), depth)
        copies = passes % 2 * sum(2 * plan.state.arrays[name].dtype.itemsize for name in chain.carried)
        is_quicker |= tiling.least_seconds < seconds_without_tiles(plan, chain)
        each_pass = cost_with_waiting(plan, chain, tiling)
        options.append(((passes * each_pass + rest * each + copies) / (passes * depth + rest), depth, tiling))
    options.sort(key=lambda option: option[:2])
    if options and not is_quicker:
        raise Declined("its grid makes so few tiles in time that a launch for each iteration is done sooner")
    if not options or not is_clearly_faster(options[0][0], than=each):
        raise Declined("its halo, or the registers for it, would cost more than tiles in time save")
    for name in single.carried:
        if not is_clearly_faster(options[0][0], than=each * _changed_share(plan, single, name)):
            raise Declined(f"it changes little of {name}, all of which a pass would move")
    # Where arithmetic is the limit, depths differ little. The deepest of those moves the fewest bytes.
    deepest = max((option for option in options if option[0] <= AS_GOOD * options[0][0]), key=lambda option: option[1])
    near = (option for option in options if option[0] <= WORTH_TRYING * options[0][0])
    cost, depth, tiling = plan.choose(f"{single.sweeps[0].statement}.depth", deepest, *near)
    if stays_in_one_block(plan, time, depth):
        raise Declined("it is done sooner inside one block")
    why = f"Iterations take {depth} to a pass over memory, at about {cost / each:.0%} of the cost. {_summary(tiling)}"
    arrays = set(plan.state.arrays)
    made = plan.take(
        "tile_time", time.name, depth, tile=tiling.tile, halo=tiling.halo, ahead=tiling.ahead or None, why=why
    )
    for name in plan.state.arrays.keys() - arrays:
        plan.boundaries[name] = "tiles overlap, so a pass cannot write the array that it reads"
    unmapped.append((made, tiling))


def _deepest(single: Chain) -> int:
    """The greatest depth that is proved and compiled in a few seconds."""
    wrapping = sum(any(offset) for sweep in single.sweeps if sweep.wraps for offset in sweep.offsets.values())
    is_fixed = all(period.is_constant for period in single.periods.values())
    most_reads = MOST_WRAPPING_READS // (1 if is_fixed else 2) // (3 if len(single.periods) > 2 else 1)
    return min(MOST_SWEEPS // len(single.sweeps), max(most_reads // wrapping, 1) if wrapping else MOST_SWEEPS)


def pipelines(plan: Plan) -> Iterator[list[str]]:
    """The sweeps outside any other loop, grouped by the arrays that they pass on or both read."""
    state = plan.state
    if not any(map(_neighbourhoods, state.statements.values())):
        return
    graph: nx.Graph[str] = nx.Graph()
    for node in parts_of(state.tree):
        names = statement_names(node)
        if len(names) == 1 and node.contents.bindings == {None} and _is_sweep(statement := state.statements[names[0]]):
            arrays = {access.array for access in statement.accesses} & state.written | _neighbourhoods(statement).keys()
            graph.add_edges_from((statement.name, f"@{array}") for array in sorted(arrays))
    order = statement_names(state.tree)
    for part in nx.connected_components(graph):
        names = [name for name in order if name in part]
        counts = [count for name in names for count in _neighbourhoods(state.statements[name]).values()]
        if counts and (len(names) > 1 or _reads_a_grid(state.statements[names[0]])) and len(names) <= MOST_SWEEPS:
            yield names


def _reads_a_grid(statement: Statement) -> bool:
    """A table of distances does not: `p[i, 0]` and `p[j, 1]` each move with one loop."""
    reads = (access.element for access in statement.accesses if access.element and not access.writes)
    return any(len(variables_of(read).intersection(statement.iterators)) > 1 for read in reads)


def _is_sweep(statement: Statement) -> bool:
    """By its subscripts alone, which spares isl the statements that are no stencils."""
    if not isinstance(statement.body, Assign):
        return False
    subscripts = [subscript for subscript in statement.body.target.subscripts if isinstance(subscript, Index)]
    return all(sum(name in subscript.variables for subscript in subscripts) == 1 for name in statement.iterators)


def _overlap(plan: Plan, names: list[str], chain: Chain) -> None:
    _check_grid(plan, chain)
    if (tiling := _best_tiling(plan, chain)) is None:
        raise Declined("their halo, or the registers for it, would cost more than tiles save")
    why = f"In overlapped tiles each input is read once, and what passes between them stays on chip. {_summary(tiling)}"
    made = plan.take("overlap", *names, tile=tiling.tile, halo=tiling.halo, ahead=tiling.ahead or None, why=why)
    _map(plan, made, tiling)


def _best_tiling(plan: Plan, chain: Chain) -> Tiling | None:
    """None if no shape of tile holds the chain."""
    name, ahead, stretch = chain.sweeps[0].statement, rows_ahead(chain), 1.0
    if ahead:
        ahead = plan.choose(f"{name}.ahead", ahead, ahead + 1, max(ahead - 1, 1))
        stretch = plan.choose(f"{name}.rows", stretch, 2.0, 0.5)
    found = sorted(tilings(plan, chain, ahead, stretch), key=lambda tiling: tiling.cost)
    near = [tiling for tiling in found if tiling.cost <= WORTH_TRYING * found[0].cost]
    return plan.choose(f"{name}.shape", *near) if near else None


def _check_grid(plan: Plan, chain: Chain) -> None:
    """A warp lies along the fastest axis."""
    array = plan.state.arrays[next(iter(chain.stored))]
    if (length := array.shape[chain.axes[2]]).is_constant and length.constant < plan.state.device.warp_size // 2:
        raise Declined(f"the rows of {array.name} are too short for a warp")


def _changed_share(plan: Plan, chain: Chain, array: str) -> float:
    """That of the array's cells which the sweeps write, with their edges. A pass moves all of a carried array."""
    cells = union(sweep.cells for sweep in chain.sweeps if sweep.array == array)
    spans = [fixed_span(axis(cells, n), plan.state.sizes.names) for n in range(chain.rank)]
    changed = prod(plan.estimate(span.extent) + 2 * EDGE_CELLS for span in spans)
    return min(changed / prod(map(plan.estimate, plan.state.arrays[array].shape)), 1)


def _summary(tiling: Tiling) -> str:
    return f"Halos add {tiling.redundancy - 1:.0%} to the work, and a thread needs about {tiling.registers} registers."


def _map(plan: Plan, made: Made, tiling: Tiling) -> None:
    unroll = tiling.unroll if tiling.unroll > 1 else None
    why = (
        "A block takes a tile. Its threads keep the last rows in registers, and get their neighbours' cells from them."
    )
    plan.take("map_tiles", *made["tile"], step=tiling.step, unroll=unroll, why=why)
