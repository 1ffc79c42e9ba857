"""Tell the loops and the arrays of a chain's one pass apart, by what moves along them.

for batch, for row
  for tile
    for column: s[row, column] = 0                              s is one of the cells
      for depth: s[row, column] += q[row, depth]*k[column, depth]
    for column: m[row] = maximum(m[row], s[row, column])        a column that folds
    for column: e[row, column] = exp(s[row, column] - m[row])   e is one of the cells, and a weight
    for width                                                   o is one of the sums
      for term: o[row, width] += e[row, term]*v[term, width]
  for width: out[row, width] = o[row, width]
"""

from collections.abc import Sequence
from dataclasses import dataclass

from polysched.analysis.accumulation import accumulators
from polysched.analysis.liveness import users
from polysched.auto.nests import accesses_under, outermost_under
from polysched.model.state import State
from polysched.model.tree import Loop, chain


@dataclass(frozen=True)
class ChainLoops:
    """The names of the loops, and of the arrays that the tile loop writes. The `partials` outlive the kernel."""

    batch: tuple[str, ...]
    row: str
    tile: str
    columns: tuple[str, ...]
    folding: tuple[str, ...]
    widths: tuple[str, ...]
    depths: tuple[str, ...]
    terms: tuple[str, ...]
    cells: tuple[str, ...]
    weights: tuple[str, ...]
    sums: tuple[str, ...]
    partials: tuple[str, ...]


def chain_loops(state: State, batch: Sequence[str], row: str, tile: str) -> ChainLoops:
    """Those of a pass that has no threads yet, and no `nested_axes`. `row` is the innermost of its outer loops."""
    tiles = state.loop(tile)
    body = state.loop(row).child
    columns, widths = list[Loop](), [loop for loop in outermost_under(body) if loop is not tiles]
    depths, terms, cells, sums = list[Loop](), list[Loop](), list[str](), list[str]()
    for loop in outermost_under(tiles.child):
        written = _written(state, loop)
        # A cell is used within its tile, and a sum is started ahead of the tiles.
        own = [name for name in written if all(place.is_under(tiles) for place in users(state, name))]
        inner = outermost_under(loop.child)
        if inner and not own:
            widths.append(loop)
            terms, sums = terms + inner, sums + written
        else:
            columns.append(loop)
            depths, cells = depths + inner, cells + own

    read = {access.array for loop in terms for access in accesses_under(state, loop)}
    kept = (name for name in _written(state, tiles) if not all(x.is_under(body) for x in users(state, name)))
    return ChainLoops(
        tuple(batch),
        row,
        tile,
        columns=_names(columns),
        folding=_names([loop for loop in columns if accumulators(state, loop)]),
        widths=_names(widths),
        depths=_names(depths),
        terms=_names(terms),
        cells=tuple(dict.fromkeys(cells)),
        weights=tuple(name for name in dict.fromkeys(cells) if name in read),
        sums=tuple(dict.fromkeys(sums)),
        partials=tuple(kept),
    )


def nested_axes(state: State, row: str, tile: str) -> list[tuple[str, ...]]:
    """The loops of each depth and of each width that has several."""
    tiles = state.loop(tile)
    outer = [loop for loop in outermost_under(state.loop(row).child) if loop is not tiles]
    found = []
    for top in outer + outermost_under(tiles.child):
        if results := [loop for loop in chain(top) if not accumulators(state, loop)]:
            found += [results, *map(chain, outermost_under(results[-1].child))]
    return [_names(loops) for loops in found if len(loops) > 1]


def _written(state: State, loop: Loop) -> list[str]:
    return list(dict.fromkeys(access.array for access in accesses_under(state, loop) if access.writes))


def _names(loops: Sequence[Loop]) -> tuple[str, ...]:
    return tuple(loop.name for loop in loops)
