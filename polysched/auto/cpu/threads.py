"""Give the outermost parallel loops to threads."""

from polysched.analysis.dependences import is_parallel, parallel_loops
from polysched.auto.cpu import costs
from polysched.auto.cpu.nesting import is_flat
from polysched.auto.cpu.products import shares_panel
from polysched.auto.nests import extent_of
from polysched.auto.plan import Plan
from polysched.model.tree import Loop, Node, chain, children, statement_names

# Fewer accesses than this take no longer than waking the threads.
LEAST_WORK = 1 << 16
# The elements of a loop that has no other around or inside it, for each turn of a thread.
STRIP = 4096
# Of a row that is swept again and again.
NARROW_STRIP, NARROWEST_STRIP = 512, 128
# A loop needs so many iterations to keep threads busy, if another could be taken.
MANY = 8


def share_out(plan: Plan) -> None:
    for name in _outermost(plan.state.tree):
        plan.run(_share, name, top=True)


def shareable(plan: Plan, loop: Loop) -> list[Loop]:
    """The loops of its perfect nest that could go outermost, and keep threads busy there. The best is first."""
    state = plan.state
    still = parallel_loops(state, loop, [x for x in chain(loop) if not x.unroll])
    outer = [x for x in still if not is_flat(x) and costs.length(plan, x) >= MANY and not shares_panel(state, x)]
    wide = [x for x in still if is_flat(x) and costs.length(plan, x) >= 2 * NARROWEST_STRIP]
    return outer or ([] if is_flat(loop) or loop in still else wide)


def _outermost(node: Node) -> list[str]:
    return [node.name] if isinstance(node, Loop) else [name for child in children(node) for name in _outermost(child)]


def _share(plan: Plan, name: str, top: bool) -> None:
    state, loop = plan.state, plan.state.loop(name)
    unknown = not plan.knows(extent_of(state, list(loop.contents.loops)))
    if (
        loop.unroll
        or loop.contents.bindings != {None}
        or (costs.work(plan, loop) < LEAST_WORK and not (top and unknown))
    ):
        return
    flat = is_flat(loop)
    if candidates := [] if is_parallel(state, loop) and costs.length(plan, loop) >= MANY else shareable(plan, loop):
        chosen = candidates[0].name
    elif is_parallel(state, loop) and costs.length(plan, loop) > 1:
        chosen = name
    else:
        for inner in _outermost(loop.child):
            _share(plan, inner, top=False)
        return
    with plan.trying(f"One thread runs loop {name}"):
        if is_flat(state.loop(chosen)):
            statement = statement_names(loop)[0]
            narrow = NARROW_STRIP if costs.length(plan, state.loop(chosen)) >= 2 * NARROW_STRIP else NARROWEST_STRIP
            strip = plan.choose(f"{statement}.strip", STRIP if flat else narrow, 1024, 16384)
            plan.take("split", chosen, strip, why="Threads take strips, and run each in vectors.")
            chosen = next(x for x in plan.state.loops if x not in state.loops)
        if not flat and chosen != name:
            others = [x.name for x in chain(plan.state.loop(name))]
            plan.take("reorder", chosen, *others[: others.index(chosen)], why="The parallel loop goes outermost.")
        plan.take("bind", {chosen: "block.x"}, why="The host's threads share out what a GPU's blocks would.")
