"""Tile a band of loops."""

from collections.abc import Mapping
from dataclasses import replace

from polysched.model.state import State
from polysched.model.tree import Band
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.edits import swapped
from polysched.passes.loops.reorder import reorder
from polysched.passes.loops.split import cut
from polysched.passes.site import Offers, Site


def _offers(at: Site) -> Offers:
    for depth in range(1, at.pick(2, 3) + 1):
        yield at.offer({name: at.factor(16) for name in at.nest[:depth]})


@declare(_offers, per_loop="size", makes={"tile": "i.tile", "point": "i.point"}, mendable=True)
def tile(state: State, sizes: Mapping[str, int]) -> Outcome:
    """Run nested loops tile by tile. A tile starts at a multiple of its size.

        for i                   for i.tile
          for j         ->        for j.tile
            S(i, j)                 for i.point
                                      for j.point
                                        S(16*i.tile + i.point, 16*j.tile + j.point)

    Loops that are not nested in one another are tiled apart. Legal if no dependence goes backwards along a tiled
    loop; the verifier also accepts what is legal for these tile sizes alone.
    """
    nests: dict[str, list[str]] = {}
    for name in [name for name in state.loops if name in arguments.by_loop(state, sizes, "tile sizes")]:
        above = state.places_under(state.loop(name))[0].loops
        nests.setdefault(next(loop.name for loop in above if loop.name in sizes), []).append(name)
    made: dict[str, list[str]] = {"tile": [], "point": []}
    for nest in nests.values():
        tiles, points = [], []
        for name in nest:
            tiles.append(arguments.new_name(state, None, f"{name}.tile"))
            points.append(arguments.new_name(state, None, f"{name}.point"))
            state = cut(state, name, arguments.whole(sizes[name], "a tile size", 1), tiles[-1], points[-1])
        state = reorder(state, *tiles, *points)
        first = state.loop(points[0])
        state = swapped(state, first, replace(first, band=Band()))
        made["tile"] += tiles
        made["point"] += points
    return Outcome(state, made)
