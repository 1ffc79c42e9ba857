"""Compute a pipeline of stencils tile by tile."""

from collections.abc import Sequence

from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.state import State
from polysched.model.tree import Place, sequence, statement_names
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.edits import around_gathered
from polysched.passes.rewrites.shared.builder import Builder
from polysched.passes.rewrites.stencils.chain import Chain
from polysched.passes.rewrites.stencils.sweeps import check_consecutive, sweep_at
from polysched.passes.rewrites.stencils.tiles import Tiles
from polysched.passes.site import Offers, Site


def _offers(at: Site) -> Offers:
    """The statements of this nest and the one before it."""
    position = at.siblings.index(at.loop)
    if not at.around:
        nests = at.siblings[max(position - 1, 0) : position + 1]
        statements = dict.fromkeys(name for nest in nests for name in statement_names(nest))
        yield at.offer(*statements, tile=[at.factor(32) for _ in at.nest], ahead=at.pick(None, 1))


@declare(_offers, makes={"tile": "y.tile0", "stream": "y.point0", "point": "S0.1"})
def overlap(
    state: State,
    *statements: str,
    tile: Sequence[int],
    halo: Sequence[int | Sequence[int]] | None = None,
    ahead: int = 0,
) -> Outcome:
    """Let each tile compute `statements` over its own cells and a halo, in buffers of its own.

        for i: t[i] = x[i] + x[i + 1]           for y.tile0
        for i: y[i] = t[i]*t[i + 1]       ->      for p in range(tile + halo): x_in[p] = x[...]
                                                  for p in range(tile + halo): t_0[p] = x_in[p] + x_in[p + 1]
                                                  for p in range(tile + halo): y_0[p] = t_0[p]*t_0[p + 1]
                                                  for p in range(tile): y[...] = y_0[p]

    `tile` is the cells along each axis of the arrays. The `halo` is derived, unless it is given as a number or a pair
    for each axis. With offsets along several axes, a tile streams row by row along the slowest, and loads its rows
    `ahead` iterations early. Legal if no statement changes what one of them has read, and the halo is wide enough.
    """
    places = []
    for name in arguments.names(statements, "the statements"):
        if name not in state.leaves:
            raise ArgumentError(f"there is no statement {name!r}")
        places += state.places_of(name)
    chain = pipeline(state, [place for place in state.places if place in places])
    chain.delay(arguments.whole(ahead, "ahead", 0))
    before, later = around_gathered(state, state.tree, {place.leaf for place in places})
    builder = Builder(state)
    tiles = Tiles(builder, chain, next(reversed(chain.stored)), tile, halo, None)
    loaded = {version.array for version in chain.versions if not version.sweep}
    for name in chain.written.keys() - chain.stored.keys() - loaded:
        del builder.arrays[name]
    for name in statements:
        del builder.statements[name]
    return Outcome(tiles.finish(sequence([*before, tiles.tree(), *later])), tiles.made)


def pipeline(state: State, places: list[Place]) -> Chain:
    """The chain of the statements at `places`, each of which has a nest of its own or runs as if it had."""
    sweeps = [sweep_at(state, place) for place in places]
    check_consecutive(state, places, ())
    chain = Chain(state, sweeps, 1, repeats=False)
    if clash := [name for name in chain.carried if name in chain.stored]:
        raise IllegalSchedule(
            f"would let a tile overwrite cells of {clash[0]} that its neighbours read", array=clash[0]
        )
    return chain
