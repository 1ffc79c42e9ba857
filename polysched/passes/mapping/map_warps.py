"""Cut two parallel loops into tiles for blocks, for warps and for each thread's registers."""

from collections.abc import Sequence

from polysched.errors import ArgumentError
from polysched.model.state import State
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.grid import Factors, bind_grid, cut_axes
from polysched.passes.loops.reorder import reorder
from polysched.passes.site import Offers, Site


def _offers(at: Site) -> Offers:
    if len(at.nest) > 1:
        step = [at.pick(4, 1, 2), at.pick(4, 1, 2)]
        warp = [4 * step[0], 8 * step[1]]
        block = [warp[0] * at.pick(2, 1), warp[1] * at.pick(2, 1)]
        yield at.offer(*at.nest[:2], block=block, warp=warp, lane=[4, 8], step=step)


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
    arguments.check_unbound(arguments.perfect_nest(state, loops)[0])
    state, parts = cut_axes(state, loops[-2:], _factors(state, block, warp, lane, step))
    blocks, threads = [*loops[:-2], *parts["block"]], parts["warp"] + parts["lane"]
    *virtual, vector = parts["vthread"] + parts["step"]
    state = reorder(state, *blocks, *threads, *virtual, vector)
    return bind_grid(state, blocks, threads, virtual, [vector])


def _factors(state: State, *given: object) -> list[Factors]:
    """Those of the rows, and those of the columns."""
    pairs = []
    for what, pair in zip(("block", "warp", "lane", "step"), given, strict=True):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise ArgumentError(f"{what} needs one factor for rows and one for columns, not {pair!r}", argument=what)
        pairs.append([arguments.whole(n, what, 1) for n in pair])
    if (threads := pairs[2][0] * pairs[2][1]) != state.device.warp_size:
        raise ArgumentError(f"a warp has {state.device.warp_size} threads, but lane makes {threads}", argument="lane")
    factors: list[Factors] = []
    for block, warp, lane, step in zip(*pairs, strict=True):
        if block % warp:
            raise ArgumentError(f"a block of {block} is no multiple of a warp of {warp}")
        if warp % (lane * step):
            raise ArgumentError(f"a warp of {warp} is no multiple of {lane} lanes times a step of {step}")
        factors.append({"step": step, "lane": lane, "vthread": warp // (lane * step), "warp": block // warp})
    return factors
