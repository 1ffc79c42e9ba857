"""Map overlapped tiles onto blocks, and the positions in a tile onto threads that hold them."""

from collections import abc

from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.state import State
from polysched.model.tree import VIRTUAL, Loop, Node, Sequence, chain, loops, nest, sequence
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.edits import swapped
from polysched.passes.grid import Subloop, subloops
from polysched.passes.site import Offers, Site


def _offers(at: Site) -> Offers:
    """All of the perfect nest are tiles, or all but a last loop that streams."""
    depth = len(at.state.places_under(at.loop)[-1].loops) - len(at.around) - len(at.nest)
    if depth in (1, 2):
        step = [1] * (depth - 1) + [at.pick(1, 2, 4)]
        yield at.offer(*at.nest, step=step)
        if len(at.nest) > 1:
            yield at.offer(*at.nest[:-1], step=step, unroll=at.pick(4, None, 2))


@declare(
    _offers,
    makes={"block": "a.tile0*a.tile1", "stream": "a.point0.trip, a.point0.turn", "point": "S0.1.thread, S0.1.step"},
)
def map_tiles(state: State, *tiles: str, step: abc.Sequence[int], unroll: int = 1) -> Outcome:
    """Bind the nested loops `tiles` to blocks, and give each thread `step` neighbouring positions of every part.

        for a.tile0: for a.tile1                for a.tile0*a.tile1, on block.x
          for a.point0                    ->      for a.point0.trip: for a.point0.turn, unrolled
            for S0.1: S0                            for S0.1.thread, on thread.x: for S0.1.step, a vector: S0
            for S1.1: S1                            for S1.1.thread, on thread.x: for S1.1.step, a vector: S1

    `step` has a number for each of a part's one or two loops. A serial loop around the parts unrolls by `unroll`. If
    that is more than the rows between a write and its last read, `lower` keeps a rolling window of rows in registers,
    and fetches neighbours by shuffles or through shared memory. Legal if the tiles and each part's loops are parallel.
    """
    blocks = arguments.perfect_nest(state, tiles, 1)
    if not isinstance(step, list) or len(step) not in (1, 2):
        raise ArgumentError(f"step must list one or two integers, not {step!r}", argument="step")
    sizes = [arguments.whole(size, "step", 1) for size in step]
    stream = chain(blocks[-1].child)
    body = stream[-1].child if stream else blocks[-1].child
    parts = [chain(part) for part in body.children] if isinstance(body, Sequence) else [[]]
    plain = all(loop.is_serial and len(loop.dims) == 1 for loop in loops(blocks[0]))
    if not plain or len(stream) > 1 or any(len(part) != len(sizes) or part[-1].child.contents.loops for part in parts):
        raise IllegalSchedule(f"needs plain loops around a sequence of parts, each with {len(sizes)} of its own")
    taken = set(state.loops)

    def cut(loop: Loop, *parts: Subloop) -> list[Loop]:
        return subloops(loop.name, loop.dims[0], parts, taken)

    def mapped(part: list[Loop]) -> Node:
        fast = cut(part[-1], Subloop("step", sizes[-1], vector=True), Subloop("thread", binding="thread.x"))
        slow = []
        if len(part) > 1:
            slow = cut(part[0], Subloop("step", sizes[0], VIRTUAL), Subloop("thread", binding="thread.y"))
        return nest([*slow[:1], fast[0], *slow[1:], *fast[1:]], part[-1].child)

    streamed: list[Loop] = []
    for loop in stream:
        streamed += cut(loop, Subloop("turn", arguments.whole(unroll, "unroll", 1), unroll=True), Subloop("trip"))
    dims = tuple(dim for loop in blocks for dim in loop.dims)
    name = arguments.new_name(state, None, "*".join(tiles), tiles)
    positions = sequence(map(mapped, parts))
    made = {"block": [name], "stream": [loop.name for loop in streamed], "point": list(positions.contents.loops)}
    return Outcome(swapped(state, blocks[0], Loop(name, dims, nest(streamed, positions), "block.x")), made)
