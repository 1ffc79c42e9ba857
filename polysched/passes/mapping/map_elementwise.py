"""Map the spatial loops of each nest onto blocks, threads and vectors."""

from collections.abc import Iterator, Sequence

from polysched.analysis.dependences import is_parallel, parallel_loops
from polysched.model.index import ZERO
from polysched.model.state import State
from polysched.model.tree import Loop, Node, chain, children, loops, statement_names
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.edits import swapped
from polysched.passes.grid import Factors, bind_grid, cut_axes, factors_of
from polysched.passes.loops.reorder import reorder
from polysched.passes.rewrites.inline import inline
from polysched.passes.rewrites.shared.producers import producers
from polysched.passes.site import Offers, Site


def _offers(at: Site) -> Offers:
    rank = min(len(at.nest), at.pick(1, 2, 2))
    thread = [at.pick(32, 1, 2, 3, 4) for _ in range(rank)]
    step = [at.pick(4, 1, 1, 2) for _ in range(rank)]
    block = [threads * steps * at.pick(1, 1, 2) for threads, steps in zip(thread, step, strict=True)]
    yield at.offer(block=block, thread=thread, step=step, loop=at.pick(at.name, None))


@declare(_offers, makes={"block": "i.block", "vthread": "i.vthread", "thread": "i.thread", "step": "i.step"})
def map_elementwise(
    state: State,
    *,
    block: int | Sequence[int],
    thread: int | Sequence[int],
    step: int | Sequence[int],
    loop: str | None = None,
) -> Outcome:
    """Inline producers, then cut each spatial axis into blocks, virtual threads, threads and steps.

        for i                   for i.block*j.block, on block.x
          for j         ->        for j.vthread, then i.vthread, on vthread
            for k                   for i.thread*j.thread, on thread.x
              S                       for i.step, then j.step, a vector
                                        for k: S

    Along each axis `block` is elements a block, `thread` is threads and `step` is consecutive elements a thread. The
    factors belong to the innermost axes; further ones go to blocks. A nest with a bound loop is skipped, one with no
    spatial loop gets a unit loop, and a serial loop around spatial ones stays on the host. With `loop`, only the nest
    that starts there is mapped, and nothing is inlined. Legal if the factors fit the device.
    """
    factors = factors_of(block, thread, step)
    if loop is None:
        state = inline(state, *names) if (names := producers(state)) else state
    else:
        arguments.check_unbound(state.loop(loop))
    made: dict[str, list[str]] = {}
    for top, spatial in list(_nests(state, state.tree if loop is None else state.loop(loop))):
        state, of_nest = _mapped(state, top, spatial, factors) if spatial else _in_unit_loop(state, top)
        for role, new in of_nest.items():
            made.setdefault(role, []).extend(new)
    return Outcome(state, made)


def spatial_loops(state: State, top: Loop) -> list[Loop]:
    """The loops of the perfect nest at `top` along which no dependence inside the nest moves, in any order of them."""
    return parallel_loops(state, top, chain(top))


def _nests(state: State, node: Node) -> Iterator[tuple[str, list[str]]]:
    """The first loop of each nest to map, with the nest's spatial loops."""
    if isinstance(node, Loop):
        if not node.is_serial:
            return
        free = all(loop.is_serial for loop in loops(node))
        spatial = spatial_loops(state, node) if free else []
        if spatial or (free and not any(is_parallel(state, loop) for loop in loops(node))):
            yield node.name, [loop.name for loop in spatial]
            return
    for child in children(node):
        yield from _nests(state, child)


def _in_unit_loop(state: State, top: str) -> Outcome:
    nest = state.loop(top)
    zeros = {name: state.statements[name].function(ZERO) for name in statement_names(nest)}
    unit = Loop(arguments.new_name(state, None, "unit"), (zeros,), nest, binding="block.x")
    return Outcome(swapped(state, nest, unit), {"block": [unit.name]})


def _mapped(state: State, top: str, spatial: list[str], factors: list[Factors]) -> Outcome:
    others = [loop.name for loop in chain(state.loop(top)) if loop.name not in spatial]
    state, parts = cut_axes(state, spatial[-len(factors) :], factors[-len(spatial) :])
    blocks, virtual = [*spatial[: -len(factors)], *parts["block"]], parts["vthread"][::-1]
    state = reorder(state, *blocks, *virtual, *parts["thread"], *parts["step"], *others)
    return bind_grid(state, blocks, parts["thread"], virtual, parts["step"])
