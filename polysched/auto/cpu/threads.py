"""Give the outermost parallel loops to threads."""

from collections.abc import Iterator
from itertools import takewhile

from polysched.analysis.dependences import is_parallel, parallel_loops
from polysched.analysis.segments import needs_exit
from polysched.auto.cpu.nesting import is_innermost, is_settled
from polysched.auto.cpu.products import tile_loops
from polysched.auto.nests import name_of, outermost_under
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.cost.host_time import repays_threads
from polysched.cost.shapes.host_loops import plain_seconds
from polysched.cost.workload import extent_of
from polysched.model.tree import BLOCKS, Loop, Node, chain, statement_names

# The elements of a loop that has no other around or inside it, that a thread takes at a time.
STRIP = 4096
# Of a row that is swept again and again.
NARROW_STRIP, NARROWEST_STRIP = 512, 128
# A loop needs so many iterations to keep threads busy, if another could be taken.
MANY = 8


def shared_loops(plan: Plan, name: str, is_top: bool = True) -> Iterator[tuple[Loop, Loop]]:
    """The outermost nests at or under a loop that are worth threads, each with the loop that those are to share."""
    state, loop = plan.state, plan.state.loop(name)
    may_be_long = is_top and not plan.knows(extent_of(state, loop.contents.loops))
    if loop.unroll or loop.binding:
        return
    if loop.contents.bindings != {None}:  # A strategy has mapped a part of it.
        for inner in outermost_under(loop.child):
            yield from () if is_settled(plan, inner) else shared_loops(plan, inner.name, is_top=False)
        return
    if not may_be_long and not repays_threads(plain_seconds(plan, loop)):
        return
    iterations = plan.length(loop) if is_parallel(state, loop) else 1
    if iterations > 1 and tile_loops(plan, loop):
        yield loop, loop
    elif iterations < MANY and not tile_loops(plan, loop) and (others := shareable(plan, loop)):
        yield loop, others[0]
    elif iterations > 1:
        yield loop, loop
    else:
        for inner in outermost_under(loop.child):
            yield from shared_loops(plan, inner.name, is_top=False)


def shareable(plan: Plan, top: Loop) -> list[Loop]:
    """The loops of its perfect nest that could go outermost, and keep threads busy there. The best is first."""
    state = plan.state
    parallel = parallel_loops(state, top, [loop for loop in chain(top) if not loop.unroll])
    long = [loop for loop in parallel if plan.length(loop) >= (2 * NARROWEST_STRIP if is_innermost(loop) else MANY)]
    tiled = tile_loops(plan, top)
    outer = [loop for loop in long if not is_innermost(loop) and loop not in tiled]
    if outer or is_innermost(top) or top in parallel:
        return outer
    return [loop for loop in long if is_innermost(loop)]


def share_out(_: Plan, loops: tuple[Loop, Loop]) -> Candidates:
    yield Candidate(f"One thread runs loop {loops[0].name}", _bind, *loops)


def _further_blocks(plan: Plan, top: Loop) -> list[str]:
    """The loops directly inside `top` that also go through the blocks of a product."""
    tiled = tile_loops(plan, top)
    around = chain(top)[1 : -len(tiled)] if tiled else ()
    return [loop.name for loop in takewhile(lambda loop: is_parallel(plan.state, loop), around)]


def _is_long_row(plan: Plan, node: Node) -> bool:
    if not isinstance(node, Loop) or not is_innermost(node) or needs_exit(plan.state, node):
        return False
    return plan.length(node) >= MANY * STRIP and is_parallel(plan.state, node)


def _bind(plan: Plan, top: Loop, shared: Loop) -> None:
    name = shared.name
    if is_innermost(shared):
        narrow = NARROW_STRIP if plan.length(shared) >= 2 * NARROW_STRIP else NARROWEST_STRIP
        strip = plan.choose(f"{statement_names(top)[0]}.strip", STRIP if is_innermost(top) else narrow, 1024, 16384)
        (name,) = plan.take("split", name, strip, why="Threads take strips, and run each in vectors.")["outer"]
    if shared is not top:
        nest = [loop.name for loop in chain(plan.state.loop(top.name))]
        plan.take("reorder", name, *nest[: nest.index(name)], why="The parallel loop goes outermost.")
    further = _further_blocks(plan, plan.state.loop(name))
    if shared is top and _is_long_row(plan, top.child) and plan.length(top) < MANY:
        why = "The rows are too few for threads, which take strips of them."
        further = list(plan.take("split", name_of(top.child), STRIP, why=why)["outer"])
    axes = dict(zip([name, *further], BLOCKS, strict=False))
    plan.take("bind", axes, why="The host's threads share out what a GPU's blocks would.")
