"""The cells of an array, coloured by the tile that writes each, and numbered by how many tiles read it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from polysched.analysis.accesses import touch
from polysched.errors import ArgumentError
from polysched.model.affine import to_set
from polysched.model.arrays import Array
from polysched.model.index import all_of, at_least, index, less
from polysched.model.state import State
from polysched.model.statements import Barrier, Statement
from polysched.model.tree import Leaf, Loop, Place
from polysched.polyhedra.context import budget, locked
from polysched.polyhedra.names import escape, fresh
from polysched.polyhedra.sets import OUT, at_sizes, enumerated, integer
from polysched.views.html import Html
from polysched.views.lattice import Lattice
from polysched.views.plot import MOST_COLUMNS, MOST_ROWS, Picture, chosen_sizes, conditions
from polysched.views.sample import Dot, Sample, lay_out, sample

# Pairs of a tile and a cell in view, for one access.
MOST_PAIRS = 50_000


class Footprint(Picture):
    """What `Schedule.footprint` returns."""

    @locked
    def __init__(self, state: State, array: str, tiles: Sequence[str], sizes: Mapping[str, int]) -> None:
        shown, loops = state.array(array), [state.loop(name) for name in tiles]
        if len(shown.shape) not in (1, 2):
            raise ArgumentError(
                f"only one or two axes can be drawn, and {array} has {len(shown.shape)}", argument="array"
            )
        places = [place for place in state.places if all(loop in place.loops for loop in loops)]
        if not loops or not places:
            raise ArgumentError(f"expected the nested loops that count the tiles, not {list(tiles)}", argument="tiles")
        with budget("drawing a footprint"):
            self._sample = _cells(state, shown, chosen_sizes(state, sizes, places))
            readers, writers = (_tiles(self._sample, state, shown, places, loops, writes) for writes in (False, True))
        order = sorted({min(found) for found in writers.values()})
        self._writers = {dot: order.index(min(found)) for dot, found in writers.items()}
        self._numbers = {dot: len(found) for dot, found in readers.items()}

    def _drawn(self, room: int) -> tuple[Html, list[str]]:
        svg, _ = Lattice(self._sample).draw(self._writers, {}, room, labels=self._numbers)
        return svg, ["Cells of one colour are written by one tile."]

    def _caption(self) -> str:
        meaning = "A number says how many tiles read the cell." if self._sample.dots else "The array is empty."
        return " ".join([meaning, *conditions(self._sample)])


def _cells(state: State, array: Array, sizes: Mapping[str, int]) -> Sample:
    """The first rows and columns, as the instances of a statement that has the array's name."""
    axes = tuple(fresh(f"{array.name}.{n}", state.sizes.names) for n in range(len(array.shape)))
    inside = (
        all_of(at_least(index(x), 0), less(index(x), n.evaluate(sizes))) for x, n in zip(axes, array.shape, strict=True)
    )
    cells = Statement(array.name, axes, to_set(all_of(*inside), array.name, axes), Barrier(""))
    alone = replace(state, statements={cells.name: cells}, tree=Leaf(cells.name, cells.domain))
    return sample(alone, sizes, lay_out([cells], axes), (MOST_ROWS, MOST_COLUMNS))


def _tiles(
    cells: Sample, state: State, array: Array, places: list[Place], loops: list[Loop], writes: bool
) -> dict[Dot, set[tuple[int, ...]]]:
    """For each cell in view, the tiles that read it, or those that write it."""
    found: dict[Dot, set[tuple[int, ...]]] = {}
    rank = len(array.shape)
    for place in places:
        statement = state.statements[place.leaf.statement]
        for access in (a for a in statement.accesses if (a.array, a.writes) == (array.name, writes)):
            # [tile] -> array[cell]
            pairs = place.times(loops).reverse().apply_range(touch(statement, access, array).relation)
            pairs = at_sizes(pairs, cells.sizes).set_tuple_name(OUT, escape(array.name))
            points = pairs.intersect_range(cells.shown[array.name]).wrap()
            if integer(points.count_val()) > MOST_PAIRS:
                raise ArgumentError(
                    f"too many tiles touch {array.name} to draw them; give smaller sizes", argument="tiles"
                )
            for values in enumerated(points):
                found.setdefault(Dot(array.name, values[-rank:]), set()).add(values[:-rank])
    return found
