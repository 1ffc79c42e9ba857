"""The strategy for a time loop that gets no tiles in time: each step is one sweep, between buffers that take turns.

for t                                       for t in pairs
  q = p.copy()                                p_spare = step(p), in one launch
  p[1:-1] = q[:-2] + q[2:]          ->        p = step(p_spare), in one launch
  p[0] = p[1]
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from typing import NamedTuple, TypeGuard

from polysched.analysis.access_patterns import access_patterns, full_width
from polysched.analysis.folds import update_of
from polysched.analysis.liveness import users, written_under
from polysched.analysis.spans import is_longer, loop_spans, outer_names
from polysched.auto.gpu.serial.block_loops import stays_in_one_block
from polysched.auto.gpu.stencils import map_time_tiles, tile_time_loop
from polysched.auto.nests import each_loop
from polysched.auto.plan import Candidate, Candidates, Plan, recognised
from polysched.auto.strategy import as_one, run
from polysched.cost.choice import is_clearly_faster
from polysched.cost.integers import ceil_div
from polysched.cost.shapes.stencil_tiles import Tiling, composed_and_apart, is_worth_composing
from polysched.cost.shapes.sweep_patches import LOADS_TOGETHER, Grid, Patch, best_patch, folding_threads, grid_of
from polysched.model.expressions import loads_of
from polysched.model.index import ZERO
from polysched.model.state import State
from polysched.model.tree import Leaf, Loop, Node, Place, chain, loops, parts_of, statement_names
from polysched.passes.declaration import Made
from polysched.passes.rewrites.alternate import copies_back
from polysched.passes.rewrites.stencils.composition import MOST_FIELDS, composed, is_fold
from polysched.passes.rewrites.stencils.sweeps import Sweep, coordinates, sweep_at
from polysched.passes.rewrites.stencils.wrapping import FURTHEST
from polysched.passes.rewrites.write_out import has_fixed_terms

# A limit on compile time: so many nests are composed at once.
MOST_NESTS = 64


class _Chunks(NamedTuple):
    """The arguments of `map_rows` for a sweep with a fold, whose chunks are counted from a vector if it `aligns`.

    The `finishing` statements fold the partial results.
    """

    rows: list[str]
    columns: str
    grid: Grid
    patch: Patch
    aligns: bool
    finishing: list[str]


def sweep_time_loops(plan: Plan) -> None:
    """Tiles that are left unmapped would be slower than none, so all is undone if the phase's budget ends here."""
    with plan.trying("Time loops get a launch for each statement"):
        _sweep_time_loops(plan)


def _sweep_time_loops(plan: Plan) -> None:
    """All rewriting comes before any mapping, since its proofs and dependences are quicker on plain loops."""
    times = list[Loop]()
    with as_one(plan, "sweep_time_loops"):
        times += _time_loops(plan)
    tiles, sweeps = list[tuple[Made, Tiling]](), list[str]()
    tiled = set[str]()
    for time in each_loop(plan, [*times, *(part for part in parts_of(plan.state.tree) if part not in times)]):
        tiled.update([time.name] * run(plan, tile_time_loop, [time], tiles))
    left = [time for time in each_loop(plan, times) if time.name in tiled and not _has_much_left(plan, time)]
    # Their sweeps are mapped as they are. Another strategy would spend more on these few iterations.
    sweeps += [part.name for time in left for part in parts_of(time.child) if _is_lone_sweep(part)]
    times = [time for time in each_loop(plan, times) if time not in left]
    for time in each_loop(plan, times):
        run(plan, _write_out_fields, [time])
        with as_one(plan, "compose"):
            for candidate in list(_compose(plan, plan.state.loop(time.name), sweeps)):
                plan.take_first([candidate])
    for time in each_loop(plan, [time for time in times if time.name not in tiled]):
        run(plan, _alternate, [time], sweeps)
    tops = [plan.state.loop(name) for name in sweeps if name in plan.state.loops]
    folding = [top for top in tops if any(is_fold(plan.state.statements[name]) for name in statement_names(top))]
    chunks = list[_Chunks]()
    run(plan, _split_folds, each_loop(plan, folding), chunks)
    run(plan, map_time_tiles, tiles)
    run(plan, _map_chunks, chunks)
    run(plan, _map_totals, chunks)
    run(plan, _map_sweep, each_loop(plan, [top for top in tops if top not in folding]))


def _has_much_left(plan: Plan, time: Loop) -> bool:
    """The few iterations that tiles leave over are worth a proof if they have temporaries, or would clearly gain."""
    state = plan.state
    has_own = any(
        state.arrays[name].role == "temporary" and all(place.is_under(time) for place in users(state, name))
        for name in written_under(state, [time])
    )
    return has_own or is_clearly_faster(*composed_and_apart(plan, time))


def _is_lone_sweep(node: Node) -> TypeGuard[Loop]:
    return isinstance(node, Loop) and len(node.contents.leaves) == 1


def _time_loops(plan: Plan) -> list[Loop]:
    """The loops around a sweep that reads other cells of what they write, innermost first.

    One that is done sooner inside a block is left to that strategy, unless it lies in another of these.
    """
    found: list[Loop] = []
    for loop in plan.state.loops.values():
        is_plain = not loop.binding and len(loop.dims) == 1 and len(loop.contents.leaves) > 1
        if is_plain and loop.child.contents.loops and _moves_values(plan.state, loop):
            around = plan.state.places_under(loop)[0].loops_above(loop)
            is_nested = any(outer in found for outer in around)
            if is_nested or not any(stays_in_one_block(plan, outer, 1) for outer in (*around, loop)):
                found.append(loop)
    return found[::-1]


def _moves_values(state: State, loop: Loop) -> bool:
    """Whether a sweep over more cells than a block has threads reads a neighbour in what the loop writes."""
    written = written_under(state, [loop])
    for sweep in filter(None, (_sweep(state, place, loop) for place in state.places_under(loop))):
        size, cell = state.arrays[sweep.array].size, set(coordinates(len(sweep.target.subscripts)))
        if size.is_constant and size.constant <= state.device.threads_per_block:
            continue
        reads = (read for read in loads_of(sweep.value) if read.array in written)
        for at in (at for read in reads for at in read.indices if len(at.variables & cell) == 1):
            if any(at.calls()) or (0 < abs(at.constant) <= FURTHEST and at.variables <= cell):
                return True
    return False


def _sweep(state: State, place: Place, time: Loop) -> Sweep | None:
    """The statement as a sweep in each iteration of `time`, if it is one."""
    around = (*place.loops_above(time), time)
    return recognised(sweep_at, state, place, around) if len(place.loops) > len(around) else None


def _write_out_fields(plan: Plan, time: Loop) -> Candidates:
    """A sum over the fields of each cell, such as a lattice's density, is a sweep once it is one expression."""
    state, sums = plan.state, []
    for place in state.places_under(time):
        update, inner = update_of(state.statements[place.leaf.statement].body), place.loops[-1]
        if update and update.target.subscripts and inner is not time and len(inner.contents.leaves) == 1:
            is_short = not is_longer(state, [inner], MOST_FIELDS) and has_fixed_terms(place, [inner])
            if is_short and len(place.loops) > len(place.loops_above(time)) + 2 and not _sweep(state, place, time):
                sums.append(inner.name)
    if sums:
        yield Candidate(f"The short sums in loop {time.name} stay loops", _write_out, sums)


def _write_out(plan: Plan, sums: list[str]) -> None:
    for name in sums:
        plan.take("write_out", name, why="As one expression, a sum over a cell's fields joins the sweeps around it.")


def _compose(plan: Plan, time: Loop, sweeps: list[str]) -> Candidates:
    """The first loop of each new nest is added to `sweeps`."""

    def compose(plan: Plan, names: tuple[str, ...]) -> None:
        arrays = set(plan.state.arrays)
        why = "One nest computes all that these leave behind, so nothing goes through memory between them."
        made = plan.take("compose", *names, why=why)
        for name in plan.state.arrays.keys() - arrays:
            plan.boundaries[name] = "a sweep cannot write the cells that its neighbours still read"
        tops = (part for part in parts_of(plan.state.loop(time.name).child) if isinstance(part, Loop))
        sweeps.extend(top.name for top in tops if top.name in (*made["sweep"], *made["copy"]))

    for names in [group for some in _runs(plan.state, time, sweeps) for group in _groups(plan, some, time)]:
        yield Candidate(f"{', '.join(names)} get a launch each", compose, names)


def _alternate(plan: Plan, time: Loop, sweeps: list[str]) -> Candidates:
    def alternate(plan: Plan) -> None:
        made = plan.take("alternate", time.name, why="Two buffers take turns, in place of a copy in each iteration.")
        sweeps.extend([odd for even, odd in zip(made["even"], made["odd"], strict=True) if even in sweeps])

    is_composed = not time.contents.loops.keys().isdisjoint(sweeps)
    # A time loop inside would be there twice, to spare a copy that costs little beside it.
    is_innermost = not any(len(parts_of(inner.child)) > 1 and inner.child.contents.loops for inner in loops(time.child))
    if is_innermost and is_composed and copies_back(plan.state, time) and plan.length(time) > 1:
        yield Candidate(f"Loop {time.name} copies its grid in each iteration", alternate)


def _runs(state: State, time: Loop, done: Sequence[str]) -> Iterator[list[Place]]:
    """The sweeps and folds that follow one another, with only scalars between them, and need no fold's result."""
    run: list[Place] = []
    late: set[str] = set()  # The scalars that have their values only after the run.
    depth = len(state.places_under(time)[0].loops_above(time)) + 1
    for part in parts_of(time.child):
        places = state.places_under(part)
        is_done = not part.contents.loops.keys().isdisjoint(done)
        members = [place for place in places if not is_done and _may_join(state, place, time)]
        read, written = _arrays(state, places, writes=False), _arrays(state, places, writes=True)
        is_plain = all(place in members or len(place.loops) == depth for place in places)
        if not is_plain or (members and not late.isdisjoint(read | written)):
            yield run
            run, late = [], set()
        if is_plain and members:
            run += members
            folds = [place for place in members if is_fold(state.statements[place.leaf.statement])]
            late |= _arrays(state, folds, writes=True)
        elif read & (late | _arrays(state, run, writes=True)) or written & _arrays(state, run, writes=False):
            late |= written if run else set()
    yield run


def _may_join(state: State, place: Place, time: Loop) -> bool:
    around = (*place.loops_above(time), time)
    if is_fold(statement := state.statements[place.leaf.statement]):
        total = statement.accesses[-1].element
        is_number = total is not None and len(total.subscripts) <= len(around)
        return is_number and len(place.loops) > len(around) and not any(loop.binding for loop in place.loops)
    return recognised(sweep_at, state, place, around) is not None


def _arrays(state: State, places: Sequence[Place], writes: bool) -> set[str]:
    accesses = (access for place in places for access in state.statements[place.leaf.statement].accesses)
    return {access.array for access in accesses if access.writes == writes}


def _groups(plan: Plan, run: list[Place], time: Loop) -> Iterator[tuple[str, ...]]:
    """The longest leading parts of a run that compute little again. A lone statement stays as it is."""
    if len(run) < 2:
        return
    around = (*run[0].loops_above(time), time)
    nests = [[x.leaf.statement for x in own] for _, own in groupby(run, lambda x: (*x.loops, x.leaf)[len(around)])]
    while nests:
        taken = 1
        for count in range(min(len(nests), MOST_NESTS), 0, -1):
            names = tuple(name for nest in nests[:count] for name in nest)
            found = recognised(composed, plan.state, names, around) if len(names) > 1 else None
            if found and is_worth_composing(plan, found):
                yield names
                taken = count
                break
        del nests[:taken]


def _map_sweep(plan: Plan, top: Loop) -> Candidates:
    """A warp lies along a row."""
    nest = chain(top)
    grid, patch = _grid_and_patch(plan, nest)
    if patch.down > 1:
        wider = replace(patch, across=2 * patch.across, down=patch.down // 2)
        patch = plan.choose(f"{statement_names(top)[0]}.threads", patch, wider)

    def map_sweep(plan: Plan) -> None:
        factors = {name: pair[-len(nest) :] for name, pair in _factors(patch).items()}
        why = "A block takes a patch of the grid, so that the cache serves the cells that its threads share."
        made = plan.take("map_elementwise", loop=top.name, why=why, **factors)
        _hold_neighbours(plan, grid, patch, [*made["thread"], *made["step"]][-2])

    yield Candidate(f"Loop {top.name} gets no patches", map_sweep)


def _split_folds(plan: Plan, top: Loop, chunks: list[_Chunks]) -> Candidates:
    """A team of threads takes a chunk of a row, and leaves a partial result."""
    state, nest = plan.state, chain(top)
    grid, patch = _grid_and_patch(plan, nest)
    counts = patch.passes, ceil_div(patch.passes, 2), 2 * patch.passes
    patch = replace(patch, passes=plan.choose(f"{statement_names(top)[0]}.chunk", *counts))
    aligns = loop_spans(state, nest[-1])[0].first % patch.width != ZERO
    if patch.rows > 1:  # The rows of a thread must start at one column.
        stores = (pattern.address for pattern in access_patterns(state, nest[-2]) if pattern.access.writes)
        pitches = (address.slope(outer_names(nest)[-2]) for address in stores if address)
        aligns &= all(pitch is not None and pitch % patch.width == ZERO for pitch in pitches)

    def split(plan: Plan) -> None:
        arrays, (*rows, columns) = set(plan.state.arrays), (loop.name for loop in nest)
        made = plan.take("split_reduction", columns, patch.columns, why="Threads fold the cells as they compute them.")
        for name in plan.state.arrays.keys() - arrays:
            plan.partials.add(name)
            plan.boundaries[name] = "it holds the partial results of blocks, which cannot wait for one another"
        finishing = [name for loop in made["fold"] for name in statement_names(plan.state.loop(loop))]
        for row in reversed(rows):
            plan.take("distribute", row, before=finishing[:1], why="What needs every chunk is another kernel.")
        order = [*rows[:-1], *made["chunk"], *rows[-1:]]
        chunks.append(_Chunks(order, columns, grid, patch, aligns, finishing))

    yield Candidate(f"The reduction in loop {top.name} stays serial", split)


def _map_chunks(plan: Plan, chunks: _Chunks) -> Candidates:
    columns = plan.state.loop(chunks.columns)
    stores = (pattern for pattern in access_patterns(plan.state, columns) if pattern.access.writes)
    stored = next((pattern.array.name for pattern in stores if pattern.is_contiguous), None)
    factors = _factors(chunks.patch)
    if not chunks.patch.holds and chunks.patch.passes % 2 == 0:  # The loads of two passes are in flight together.
        factors["block"][1] *= 2

    def map_rows(plan: Plan) -> None:
        plan.take("reduce", columns.name, why="The threads of a team fold their cells in any order.")
        why = "A block takes the same chunk of neighbouring rows, so that the cache serves the cells that they share."
        made = plan.take("map_rows", *chunks.rows, align=stored if chunks.aligns else None, why=why, **factors)
        for team in (name for name in made["columns"] if plan.state.loop(name).binding == "thread.x"):
            _hold_neighbours(plan, chunks.grid, chunks.patch, team)

    yield Candidate(f"One thread takes each chunk of loop {columns.name}", map_rows)


def _map_totals(plan: Plan, chunks: _Chunks) -> Candidates:
    """One block folds the partial results, and runs the scalars that wait for them or that start the totals."""
    state = plan.state
    (first,) = state.places_of(chunks.finishing[0])
    depth = len(first.loops) - len(chunks.rows)
    parts = parts_of(first.loops[depth - 1].child)
    position = parts.index(first.loops[depth])
    totals = {state.statements[name].accesses[-1].array for name in chunks.finishing}
    # The last scalar before the sweep that writes each total.
    writers = {state.statements[x.statement].accesses[-1].array: x for x in parts[:position] if isinstance(x, Leaf)}
    later = takewhile(lambda part: isinstance(part, Leaf), parts[position + 1 :])
    together = [*(leaf for array, leaf in writers.items() if array in totals), parts[position], *later]
    places = (place for part in together for place in state.places_under(part))
    statements = {place.leaf.statement: [loop.name for loop in place.loops[depth:]] for place in places}
    threads = folding_threads(plan.iterations(loop.name for loop in first.loops[depth:]), state.device)

    def map_rows(plan: Plan) -> None:
        made = plan.take("fuse_rows", statements, rows=0, why="One kernel finishes the folds, and all that needs them.")
        factors = {"block": [1, threads * LOADS_TOGETHER], "thread": [1, threads], "step": [1, 1]}
        plan.take("map_rows", *made["row"], why="The partial results are few enough for one block.", **factors)

    yield Candidate(f"One thread folds the partial results of {chunks.finishing[0]}", map_rows)


def _grid_and_patch(plan: Plan, nest: Sequence[Loop]) -> tuple[Grid, Patch]:
    """A thread may have a vector of cells if all stores are in whole ones."""
    stores = (pattern for pattern in access_patterns(plan.state, nest[-1]) if pattern.access.writes)
    widest = full_width(plan.state, nest[-1])[0] if all(x.is_contiguous or x.slope == ZERO for x in stores) else 1
    grid = grid_of(plan, nest)
    return grid, best_patch(grid, plan.state.device, widest)


def _factors(patch: Patch) -> dict[str, list[int]]:
    """For the rows and the columns of one pass. A thread's rows are virtual threads."""
    block = [patch.down * patch.rows, patch.across * patch.width]
    return {"block": block, "thread": [patch.down, patch.across], "step": [1, patch.width]}


def _hold_neighbours(plan: Plan, grid: Grid, patch: Patch, at: str) -> None:
    """A fold may have fewer cells than its sweep. The two then share only what is staged, so all of it is."""
    if patch.holds:
        held = (one.array for one in grid.operands if one.is_held or (one.may_be_held and grid.folds))
        arrays = [*dict.fromkeys(held), *grid.numbers]
        why = "A thread loads each cell of its patch once, and gets those beside it from the threads that have them."
        plan.stage(arrays, "register", at, why)
