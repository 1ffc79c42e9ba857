"""The strategy that puts a serial loop inside the kernel, where a barrier does the work of each launch.

    for t                               for b                       # blocks
      for b: for j: for k: ...    ->      for t                     # with the state on chip
      for b: for j: ...                     for j: for k: ...       # threads, and a barrier
                                            for j: ...              # threads, and a barrier

Independent problems go to blocks, and a loop with none gets a single block. `cost/shapes/block_time.py` picks the
shape of a block, and says whether that beats launches, each of which has all of the device.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from math import inf, prod

from polysched.analysis.dependences import carried, edges, is_parallel, occurs
from polysched.analysis.eliminations import elimination
from polysched.analysis.folds import update_anywhere
from polysched.analysis.segments import is_segment, needs_exit
from polysched.analysis.spans import loop_spans
from polysched.auto.gpu.serial.batches import Batch, batches_in, bring_out, part_from_common_work
from polysched.auto.gpu.serial.serial_loops import expose_sum
from polysched.auto.nests import arrays_under, each_loop, merged, name_of, thread_loops
from polysched.auto.plan import Candidate, Candidates, Declined, Plan, recognised
from polysched.auto.strategy import run
from polysched.cost.choice import RESOLUTION, is_clearly_faster
from polysched.cost.integers import ceiling_power
from polysched.cost.shapes.block_time import BlockMapping, Cut, as_launches, block_mappings, least_in_blocks
from polysched.cost.shapes.block_work import BlockWork, is_shareable
from polysched.cost.workload import Workload
from polysched.lower.gpu.kernel import left_in_memory
from polysched.lower.gpu.kernel_regions import regions
from polysched.model.index import Index
from polysched.model.state import State
from polysched.model.tree import Loop, Node, chain, children, loops, parts_of
from polysched.passes.loops.assume import extent_in_sizes
from polysched.polyhedra.names import fresh
from polysched.process.libraries import nx

# A limit on the time to compile: the barriers of a block come from comparing its statements in pairs.
MOST_STATEMENTS = 48
# With no example, the first of these lengths at which the estimate prefers a block gets a version inside a kernel.
VERSIONS = (4096, 128, 32)
# A second version of more statements than this takes too long to compile.
MOST_COPIED = 20
# A split by this leaves a loop of one iteration around any time loop that ends within hours.
ALL_ITERATIONS = 1 << 30
# A limit on memory: a loop becomes a batch only if its temporaries then take at most so many times the second cache.
MOST_CACHES = 16
# Tuning tries so many shapes of a block.
SHAPES = 4


@dataclass(frozen=True)
class _Region:
    """`top` is the serial loop `time`, or the parallel loops of a batch around it."""

    top: str
    time: str
    batches: list[Batch]

    @property
    def batch(self) -> frozenset[str]:
        return frozenset().union(*self.batches)

    def work(self, workload: Workload) -> BlockWork:
        return BlockWork(workload, workload.state.loop(self.top), self.batch, workload.state.loop(self.time))

    def problems(self, workload: Workload) -> int:
        return prod(workload.length(workload.state.loop(min(batch))) for batch in self.batches)

    def is_known(self, workload: Workload) -> bool:
        """Whether the loops that threads would share have lengths in the example."""
        return all(workload.knows(extent_in_sizes(workload.state, x.name)) for x in self.shared_loops(workload.state))

    def shared_loops(self, state: State) -> list[Loop]:
        inside = loops(state.loop(self.top))
        return [loop for loop in inside if loop.name not in self.batch and is_shareable(state, loop)]


def unmapped_loops(plan: Plan, node: Node | None = None) -> Iterator[Loop]:
    """The outermost loops with no threads yet. Where one of them stays on the host, those in its body come next."""
    for part in each_loop(plan, parts_of(node or plan.state.tree)):
        if part.contents.bindings == {None} and part.child.contents.loops:
            steps = len(plan.steps)
            yield part
            if len(plan.steps) == steps and not thread_loops(plan.state, part):
                yield from unmapped_loops(plan, part.child)


def part_problems_from_totals(plan: Plan, top: Loop) -> Candidates:
    """Where only its last statements tie the iterations of a loop together, those before them are a batch.

    for z                               for z                   # blocks
      for k: ... x[z] ...       ->        for k: ... x[z] ...
      total += x[z]                     for z: total += x[z]
    """
    state, parts = plan.state, parts_of(top.child)
    if len(parts) < 2 or not _is_plain(state, top) or needs_exit(state, top):
        return
    if not any(part is not parts[-1] and any(_outermost_serial(state, part)) for part in parts):
        return
    tied = {place.leaf for edge in carried(state, [top]) for place in (edge.source, edge.sink)}
    first = next((part for part in parts if not tied.isdisjoint(part.contents.leaves)), parts[0])
    if first is parts[0]:
        return
    trial, why = plan.fork(), f"Without the statements that join them, the iterations of {top.name} can run at once."
    trial.take("distribute", top.name, before=[name_of(first)], why=why)
    region = _region(trial, trial.state.loop(top.name))
    if region and region.batches and region.is_known(trial) and _gains_as_batch(trial, region):
        yield Candidate(f"The iterations of loop {top.name} run one after another", Plan.follow, trial)


def _gains_as_batch(plan: Plan, region: _Region) -> bool:
    """Not if tiles of pivots would serve each problem, or if the temporaries of all would take too much memory."""
    state, top = plan.state, plan.state.loop(region.top)
    pivots = recognised(elimination, state, state.loop(region.time))
    if pivots or not plan.knows(extent_in_sizes(state, top.name)):
        return False
    work, problems, trips = region.work(plan), region.problems(plan), plan.length(top)
    kept = [state.arrays[name] for name in work.written - work.locals if state.arrays[name].role == "temporary"]
    if sum(plan.estimate(array.size) * array.dtype.itemsize for array in kept) > MOST_CACHES * state.device.cache_bytes:
        return False
    one_by_one = trips * min(as_launches(work, problems // trips), block_mappings(work, problems // trips)[0].seconds)
    return is_clearly_faster(block_mappings(work, problems)[0].seconds, one_by_one)


def keep_recurrence_inside(plan: Plan, top: Loop) -> Candidates:
    """Ahead of isl's scheduler, for an outermost loop in which that would find no further parallel loops."""
    if not _is_plain(plan.state, top):
        return
    trial, name = plan.fork(), top.name
    run(trial, expose_sum, each_loop(trial, _in_one_serial_loop(plan.state, top)))
    parted = trial.fork()
    if not is_shareable(plan.state, top) and (rest := recognised(part_from_common_work, parted, name)):
        trial, name = parted, rest
    state = trial.state
    if region := _region(trial, state.loop(name)):
        time = state.loop(region.time)
        has_one_level = all(is_shareable(state, loop) or _is_unit(state, loop) for loop in loops(time.child))
        if (region.batches or has_one_level) and _passes_values_on(state, time):
            for candidate in _candidates(trial, region, is_final=False):
                yield Candidate(candidate.otherwise, _after, trial, candidate)


def _in_one_serial_loop(state: State, top: Loop) -> Iterator[Loop]:
    """The innermost loops that may hide a sum, and around which all loops but one are parallel."""
    for place in state.places_under(top):
        *around, innermost = place.loops
        if innermost.child is place.leaf and sum(not is_parallel(state, loop) for loop in around) == 1:
            yield innermost


def _after(plan: Plan, trial: Plan, candidate: Candidate) -> None:
    plan.follow(trial.fork())
    candidate.take(plan)


def keep_loop_inside(plan: Plan, top: Loop) -> Candidates:
    """For a loop that is still serial after isl's scheduler, and would so take launches or leave threads idle."""
    state = plan.state
    if region := _region(plan, top):
        if not thread_loops(state, top) or _passes_values_on(state, state.loop(region.time)):
            yield from _candidates(plan, region, is_final=True)
    elif _is_plain(state, top) and not thread_loops(state, top) and (batches := batches_in(state, top)):
        yield Candidate(f"Each iteration of {top.name} takes launches of its own", bring_out, top.name, batches)


def stays_in_one_block(workload: Workload, loop: Loop, iterations_a_launch: int) -> bool:
    """Whether a loop is done sooner inside a block than in a launch for each so many iterations."""
    region = _region(workload, loop)
    if region is None or region.batches or not region.is_known(workload):
        return False
    work = region.work(workload)
    launches = as_launches(work, 1) / (iterations_a_launch * max(sum(phase.waits for phase in work.phases), 1))
    return least_in_blocks(work, 1) < launches and block_mappings(work, 1)[0].seconds < launches


def seconds_in_blocks(plan: Plan, loop: Loop) -> float:
    """The time of a loop that runs inside a kernel as it stands. Infinite if it cannot, or a length has no example."""
    trial = plan.fork()
    run(trial, expose_sum, each_loop(trial, _in_one_serial_loop(plan.state, loop)))
    region = _region(trial, trial.state.loop(loop.name))
    if region is None or not region.is_known(trial):
        return inf
    return block_mappings(region.work(trial), region.problems(trial))[0].seconds


def _region(workload: Workload, top: Loop) -> _Region | None:
    """None unless a serial loop holds loops that threads can share, beside those of its batch."""
    state = workload.state
    if not _is_plain(state, top):
        return None
    holding = [loop for loop in _outermost_serial(state, top) if any(is_shareable(state, x) for x in loops(loop.child))]
    if not holding:
        return None
    time = max(holding, key=lambda loop: max(prod(map(workload.length, at.loops)) for at in state.places_under(loop)))
    own = batches_in(state, time)
    if not _Region(time.name, time.name, own).shared_loops(state):
        return None
    region = _Region(top.name, time.name, own if time is top else batches_in(state, top))
    between = state.places_under(time)[0].loops_above(time)[len(state.places_under(top)[0].loops_above(top)) :]
    return region if all(loop.name in region.batch or _is_unit(state, loop) for loop in between) else None


def _is_plain(state: State, top: Loop) -> bool:
    if len(top.contents.leaves) > MOST_STATEMENTS or any(place.is_marked for place in state.places_under(top)):
        return False
    return all(loop.is_serial and len(loop.dims) == 1 and not is_segment(state, loop) for loop in loops(top))


def _is_unit(state: State, loop: Loop) -> bool:
    extent = loop_spans(state, loop)[0].extent
    return extent.is_constant and extent.constant <= 1


def _outermost_serial(state: State, node: Node) -> Iterator[Loop]:
    if isinstance(node, Loop) and not node.child.contents.loops:
        return
    if isinstance(node, Loop) and not is_shareable(state, node) and not _is_unit(state, node):
        yield node
    else:
        yield from (loop for child in children(node) for loop in _outermost_serial(state, child))


def _passes_values_on(state: State, loop: Loop) -> bool:
    """Whether a cycle of dependences through the iterations, other than a sum's, holds a loop that threads share."""
    places = state.places_under(loop)
    updates = {place: update_anywhere(state.statements[place.leaf.statement].body) for place in places}
    sums = {(place, state.arrays[update.target.array].storage) for place, update in updates.items() if update}
    around = places[0].loops_above(loop)
    links = [edge for edge in edges(state, places) if occurs(state, edge.within(around))]
    flows = (x for x in links if x.dependence.kind == "flow" and (x.sink, x.dependence.storage) not in sums)
    passing = {(edge.source, edge.sink) for edge in carried(state, [loop], flows)}
    for cycle in nx.strongly_connected_components(nx.DiGraph([(edge.source, edge.sink) for edge in links])):
        inner = (inner for place in cycle for inner in place.loops[len(around) + 1 :])
        if any({*ends} <= cycle for ends in passing) and any(is_shareable(state, one) for one in inner):
            return True
    return False


def _candidates(plan: Plan, region: _Region, is_final: bool) -> Candidates:
    """A loop of symbolic length gets a bound, so that what it touches can stay on chip."""
    state, unbounded = plan.state, dict[Index, str]()
    for loop in region.shared_loops(state):
        if not loop_spans(state, loop)[0].extent.is_constant:
            unbounded.setdefault(extent_in_sizes(state, loop.name), loop.name)
    known = {name: ceiling_power(plan.estimate(extent)) for extent, name in unbounded.items() if plan.knows(extent)}
    unknown = [name for name in unbounded.values() if name not in known]
    has_exit = needs_exit(state, state.loop(region.time))
    if unknown and (is_final or has_exit or len(state.loop(region.top).contents.leaves) > MOST_COPIED):
        return
    # Each problem of a batch may leave its loop at another iteration.
    may_launch = region.top == region.time or not has_exit
    for most in VERSIONS if unknown else VERSIONS[:1]:
        trial, versions = plan.fork(), dict.fromkeys(unknown, most)
        _bound(trial, known | versions)
        launches = as_launches(region.work(trial), region.problems(trial)) if may_launch else inf
        # The loop goes inside unless launches are clearly faster.
        if faster := _faster_than(RESOLUTION * launches, trial, region):
            region, mapping = plan.choose(f"{state.loop(region.top).contents.leaves[0].statement}.block", *faster)
            yield Candidate(f"Loop {region.time} does not run inside a kernel", _map, region, known, versions, mapping)
            return
    if is_final and thread_loops(state, state.loop(region.top)):
        yield Candidate(f"One thread takes each problem of loop {region.time}", _put_on_host, region)


def _faster_than(seconds: float, workload: Workload, region: _Region) -> list[tuple[_Region, BlockMapping]]:
    """The best few mappings. The last axis of a batch of several may go to a block's threads like any other loop."""
    options, found = [region], list[list[tuple[_Region, BlockMapping]]]()
    if len(region.batches) > 1 and region.top == region.time:
        last = (workload.state.loop(name) for name in region.batches[-1])
        if all(loop_spans(workload.state, loop)[0].extent.is_constant for loop in last):
            options.append(replace(region, batches=region.batches[:-1]))
    for one in options:
        work, problems = one.work(workload), one.problems(workload)
        if least_in_blocks(work, problems) < seconds:
            found.append([(one, mapping) for mapping in block_mappings(work, problems) if mapping.seconds < seconds])
    ranked = sorted(filter(None, found), key=lambda pairs: pairs[0][1].seconds)
    return [pair for pairs in ranked for pair in pairs][:SHAPES]


def _put_on_host(plan: Plan, region: _Region) -> None:
    """Take the time loop outside the batch, and give each part of its body loops over the batch of its own."""

    def around_time() -> list[str]:
        time = plan.state.loop(region.time)
        return [loop.name for loop in plan.state.places_under(time)[0].loops_above(time)]

    why = f"The problems are too large for a block each, so loop {region.time} launches kernels."
    if region.top != region.time:
        depth = around_time().index(region.top)
        innermost = plan.state.loop(around_time()[-1])
        if innermost not in chain(plan.state.loop(region.top)):
            raise Declined("the loops over its batch are no perfect nest")
        parts = parts_of(innermost.child)
        if starts := [name_of(part) for last, part in pairwise(parts) if region.time in (name_of(last), name_of(part))]:
            plan.take("distribute", region.top, before=starts, why=why)
        plan.take("reorder", region.time, *around_time()[depth:], why=why)
    body = plan.state.loop(region.time).child
    has_parts = isinstance(body, Loop) and len(parts_of(chain(body)[-1].child)) > 1
    if has_parts and thread_loops(plan.state, plan.state.loop(region.time)):
        plan.take("distribute", name_of(body), why=why)


def _bound(plan: Plan, bounds: dict[str, int]) -> None:
    for name, most in bounds.items():
        if not loop_spans(plan.state, plan.state.loop(name))[0].extent.is_constant:
            plan.take("assume", name, most=most, why="With a bound on this loop, what it touches can stay on chip.")


def _map(plan: Plan, region: _Region, known: dict[str, int], versions: dict[str, int], mapping: BlockMapping) -> None:
    _bound(plan, known)
    for name, most in versions.items():
        if not loop_spans(plan.state, plan.state.loop(name))[0].extent.is_constant:
            why = f"With up to {most} iterations of {name}, loop {region.time} is best run inside a kernel."
            plan.take("branch", region.top, by=name, most=most, why=why)
    cuts = {name: cut for name, cut in mapping.cuts.items() if cut != Cut()}
    block, problem = _make_blocks(plan, region, mapping)
    for name in mapping.sums:
        plan.take("reduce", name, why="The terms may be combined in any order, so threads can share them.")

    for name in (name for name in mapping.homes if plan.state.arrays[name].role == "temporary"):
        plan.boundaries.setdefault(name, f"it is set or used outside loop {region.time}, which is a kernel of its own")
    time, tiles = region.time, None
    if "tile" in mapping.homes.values():
        tiles, time = _split(plan, time, mapping.tile, "tile", "point", "Operands are loaded for many iterations.")
    for cut in dict.fromkeys(cuts.values()):
        factors = {factor: count for factor, count in cut._asdict().items() if count > 1}
        why = f"A block's threads share these loops, and barriers take the place of launches in {region.time}."
        plan.take("map_threads", *(name for name in cuts if cuts[name] == cut), **factors, why=why)

    def stage(home: str, scope: str, at: str | None, why: str, among: set[str] | None = None) -> None:
        if at is not None:
            used = arrays_under(plan.state, plan.state.loop(at)) if among is None else among
            plan.stage([name for name, own in mapping.homes.items() if own == home and name in used], scope, at, why)

    stage("registers", "register", problem, "Each thread needs the same elements in every iteration.")
    stage("whole", "shared", block, "The threads of a block use these over and over.")
    stage("tile", "shared", tiles, "One wait for global memory serves a tile of iterations.")
    if not {"iteration", "thread"}.isdisjoint(mapping.homes.values()):
        kernel = next(one for one in regions(plan.state.tree) if any(time in node.contents.loops for node in one.nodes))
        passed = left_in_memory(plan.state, kernel)
        stage("iteration", "shared", time, "Threads pass these to one another.", passed)
        stage("thread", "shared", time, "Threads pass these to one another.", passed)


def _make_blocks(plan: Plan, region: _Region, mapping: BlockMapping) -> tuple[str | None, str | None]:
    """Returns the loops of which an iteration is a block's work, and a problem's. A single block may need none."""
    shape = mapping.shape
    if not region.batches:
        if {"registers", "whole"}.isdisjoint(mapping.homes.values()):
            return None, None
        extent = loop_spans(plan.state, plan.state.loop(region.time))[0].extent
        count = max(extent.constant, 1) if extent.is_constant else ALL_ITERATIONS
        whole = fresh(f"{region.time}.all", plan.state.loops)
        why = "A loop around all the iterations gives a place to load and store what stays on chip."
        plan.take("split", region.time, count, names=[whole, region.time], why=why)
        return whole, whole
    *outer, problem = bring_out(plan, region.top, region.batches)
    axes, inner = {}, problem
    if shape.problems > 1:
        inner, problem = _split(plan, problem, shape.problems, "block", "thread", "Small problems share a block.")
        axes[problem] = "thread.z" if shape.y > 1 else "thread.y" if shape.x > 1 else "thread.x"
    block = merged(plan, [*outer, inner], "One axis of blocks covers the batch.")
    plan.take("bind", {block: "block.x", **axes}, why="No problem of the batch waits for another.")
    return block, problem if axes else block


def _split(plan: Plan, loop: str, factor: int, outer: str, inner: str, why: str) -> tuple[str, str]:
    outer, inner = (fresh(f"{loop}.{part}", plan.state.loops) for part in (outer, inner))
    plan.take("split", loop, factor, names=[outer, inner], why=why)
    return outer, inner
