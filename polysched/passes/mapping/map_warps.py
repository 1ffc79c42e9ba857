"""Cut two parallel loops into tiles for blocks, for warps and for each thread's registers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.state import State
from polysched.model.tree import VIRTUAL
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.edits import swapped
from polysched.passes.loops.merge import as_one_loop
from polysched.passes.loops.reorder import reorder
from polysched.passes.loops.split import cut
from polysched.passes.mapping.bind import bind
from polysched.passes.site import Site
from polysched.passes.step import Step

_PARTS = "step", "lane", "vthread", "warp"


def _offers(at: Site) -> Iterator[Step]:
    if len(at.nest) > 1:
        step = [at.pick(4, 1, 2), at.pick(4, 1, 2)]
        warp = [4 * step[0], 8 * step[1]]
        block = [warp[0] * at.pick(2, 1), warp[1] * at.pick(2, 1)]
        yield Step("map_warps", *at.nest[:2], block=block, warp=warp, lane=[4, 8], step=step)


@declare(
    _offers,
    makes={
        "block": "i.block*j.block",
        "thread": "i.warp*j.warp*i.lane*j.lane",
        "vthread": "i.vthread, j.vthread, i.step",
        "step": "j.step",
    },
)
def map_warps(
    state: State, *loops: str, block: Sequence[int], warp: Sequence[int], lane: Sequence[int], step: Sequence[int]
) -> Outcome:
    """Give a block a tile of the last two `loops`, each warp a part of that, and each thread a part of the warp's.

        for i                   for i.block*j.block, on block.x
          for j         ->        for i.warp*j.warp*i.lane*j.lane, on thread.x
            S                       for i.vthread, j.vthread and i.step, on vthread
                                      for j.step, a vector: S

    For rows and for columns, `block` is elements a block and `warp` elements a warp. A warp's threads are laid out as
    `lane`, and each takes runs of `step` elements. Earlier `loops` go to blocks.
    Legal if the loops are parallel, and the factors fit the device.
    """
    nest = arguments.perfect_nest(state, loops)
    if any(inner.binding or inner.vector for inner in nest[0].contents.loops.values()):
        raise IllegalSchedule(f"needs a nest with no bound loop, unlike {nest[0].name}")
    blocks, parts = [loop.name for loop in nest[:-2]], {part: list[str]() for part in _PARTS}
    for loop, factors in zip(nest[-2:], _factors(state, block, warp, lane, step), strict=True):
        blocks.append(arguments.new_name(state, None, f"{loop.name}.block"))
        rest = loop.name
        for part, size in zip(_PARTS, factors, strict=True):
            parts[part].append(arguments.new_name(state, None, f"{loop.name}.{part}"))
            state, rest = cut(state, rest, size, blocks[-1], parts[part][-1]), blocks[-1]
    threads, (*virtual, vector) = parts["warp"] + parts["lane"], parts["vthread"] + parts["step"]
    state = reorder(state, *blocks, *threads, *virtual, vector)

    state, grid = as_one_loop(state, blocks)
    state, thread = as_one_loop(state, threads)
    state = swapped(state, state.loop(vector), replace(state.loop(vector), vector=True, unroll=False))
    state = bind(state, dict.fromkeys(virtual, VIRTUAL) | {grid: "block.x", thread: "thread.x"})
    return Outcome(state, {"block": [grid], "thread": [thread], "vthread": virtual, "step": [vector]})


def _factors(state: State, *given: object) -> list[tuple[int, int, int, int]]:
    """The extent of each of `_PARTS`, for the rows and for the columns."""
    pairs = []
    for what, pair in zip(("block", "warp", "lane", "step"), given, strict=True):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise ArgumentError(f"{what} needs one factor for rows and one for columns, not {pair!r}", argument=what)
        pairs.append([arguments.whole(n, what, 1) for n in pair])
    if (threads := pairs[2][0] * pairs[2][1]) != state.device.warp_size:
        raise ArgumentError(f"a warp has {state.device.warp_size} threads, but lane makes {threads}", argument="lane")
    for block, warp, lane, step in zip(*pairs, strict=True):
        if block % warp:
            raise ArgumentError(f"a block of {block} is no multiple of a warp of {warp}")
        if warp % (lane * step):
            raise ArgumentError(f"a warp of {warp} is no multiple of {lane} lanes times a step of {step}")
    return [(step, lane, warp // (lane * step), block // warp) for block, warp, lane, step in zip(*pairs, strict=True)]
