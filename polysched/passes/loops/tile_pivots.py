"""Take the pivots of a factorisation or a substitution a tile at a time.

The instances of one tile of pivots are split by where their row and their column lie. Those with both in the tile are
the diagonal block. Those with one beyond it are its panels, where each row or column is on its own. The others are the
trailing update, where each element is. A free axis, such as the columns of a right side, lies beyond every tile.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import islpy as isl

from polysched.analysis.coordinates import coordinates
from polysched.analysis.eliminations import Axis, Member, elimination
from polysched.errors import IllegalSchedule
from polysched.model.affine import to_set
from polysched.model.expressions import variables_of
from polysched.model.index import ONE, ZERO, Index, all_of, at_least, less, negation
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Leaf, Loop, Node, restricted, sequence
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.edits import names_outside, swapped, with_unique_names
from polysched.passes.site import Offers, Site
from polysched.polyhedra.names import fresh
from polysched.polyhedra.sets import simplified


def _offers(at: Site) -> Offers:
    if any(len(place.loops) > len(at.around) + 1 for place in at.state.places_under(at.loop)):
        yield at.offer(at.name, at.factor(32))


@declare(_offers, makes={"tile": "k.tile", "diagonal": "k.diagonal", "panel": "k.panel", "trailing": "S1.i"})
def tile_pivots(state: State, loop: str, size: int, lazy: bool = False) -> Outcome:
    """Run the statements of `loop` `size` pivots at a time: the diagonal block, its panels, and the trailing update.

        for k                               for k.tile
          for i > k: D(k, i)                  for k.diagonal, once: for k.point: D and U, with i and j in the tile
          for i > k, j > k:         ->        for k.panel: for k.point#2: D and U, with i or j = k.panel beyond it
            U(k, i, j)                        for U.i, U.j beyond the tile: for U.k in it: U

    If `lazy`, an update waits for the tile that needs its result, and then takes all earlier pivots: the tiles look
    left. A panel of rows then has a loop apart from one of columns.
    The source may nest its loops in any order. Statements that only prepare or use the results run before or after.
    Legal if the loops are serial, an update's results come back to it as pivots, and no dependence is reversed.
    """
    top, size = state.loop(loop), arguments.whole(size, "a tile size", 1)
    if any(place.is_marked or not all(x.is_serial for x in place.loops) for place in state.places_under(top)):
        raise IllegalSchedule(f"needs serial loops with no mark in or around {loop}")
    if (found := elimination(state, top)) is None:
        raise IllegalSchedule(f"finds no update in {loop} whose results come back to it as pivots")
    if found.backwards:
        reason = f"needs {found.backwards[0]} to take its terms in the order of their pivots"
        raise IllegalSchedule(reason, detail="See reverse_reduction.")

    others = with_unique_names((_with_only(top, x) for x in found.before + found.after), names_outside(state, top))
    before, after = others[: len(found.before)], others[len(found.before) :]
    tiler = _Tiler(state, loop, size, found.falling, {*state.loops, *sequence(others).contents.loops})
    pieces = [piece for member in found.members for piece in tiler.pieces(member)]
    if lazy := arguments.flag(lazy, "lazy"):
        pieces = [part for piece in pieces for part in tiler.postponed(piece)]
    prompt = [piece for piece in pieces if piece.awaited is None]
    diagonal, panels, trailing = ([piece for piece in prompt if len(piece.beyond) == n] for n in range(3))
    sides = [panels]
    if lazy and len({piece.member for piece in panels}) < len(panels):
        sides = [[piece for piece in panels if tiler.lies_along(piece) == along] for along in (False, True)]
    parts = {
        "diagonal": [tiler.by_pivot("diagonal", diagonal)] if diagonal else [],
        "panel": [tiler.by_pivot("panel", side) for side in sides if side],
        "trailing": [tiler.by_element(piece) for piece in trailing],
    }
    postponed = [tiler.by_element(piece) for piece in pieces if piece.awaited is not None]
    body = sequence([*postponed, *(nest for nests in parts.values() for nest in nests)])
    tiles = tiler.loop(f"{loop}.tile", pieces, [tiler.tile_of(piece) for piece in pieces], body)
    parts["trailing"] += postponed
    made = {"tile": [tiles.name], **{role: [nest.name for nest in nests] for role, nests in parts.items()}}
    return Outcome(swapped(state, top, sequence([*before, tiles, *after])), made)


def _with_only(node: Node, statements: Collection[str]) -> Node:
    return restricted(node, lambda leaf: leaf.instances if leaf.statement in statements else None)


@dataclass(frozen=True)
class _Piece:
    """The instances of a member that lie `beyond` their pivot's tile along some axes, and `inside` along the others.

    `step` is the pivot as a number that rises. An update that is postponed runs with the tile of its `awaited` axis.
    """

    member: Member
    leaf: Leaf
    step: Index
    inside: tuple[Axis, ...]
    beyond: tuple[Axis, ...]
    awaited: Axis | None = None


@dataclass(frozen=True)
class _Tiler:
    state: State
    name: str
    size: int
    falling: bool
    taken: set[str]

    def _rising(self, value: Index) -> Index:
        """Falling or not, a tile starts at a multiple of its size in the array."""
        return -1 - value if self.falling else value

    def pieces(self, member: Member) -> Iterator[_Piece]:
        statement, step = self.state.statements[member.statement], self._rising(member.pivot)
        start = step // self.size * self.size
        offsets = {axis: self._rising(axis.value) - start for axis in member.axes if not axis.is_free}
        in_tile = {axis: all_of(at_least(at, 0), less(at, self.size)) for axis, at in offsets.items()}
        for are_beyond in product(*((True,) if axis.is_free else (False, True) for axis in member.axes)):
            beyond = tuple(axis for axis, is_beyond in zip(member.axes, are_beyond, strict=True) if is_beyond)
            inside = tuple(axis for axis in member.axes if axis not in beyond)
            condition = all_of(*(negation(test) if axis in beyond else test for axis, test in in_tile.items()))
            instances = member.instances.intersect(to_set(condition, statement.name, statement.iterators))
            if not instances.is_empty():
                yield _Piece(member, Leaf(statement.name, simplified(instances)), step, inside, beyond)

    def tile_of(self, piece: _Piece) -> Index:
        return (piece.step if piece.awaited is None else self._rising(piece.awaited.value)) // self.size

    def postponed(self, piece: _Piece) -> Iterator[_Piece]:
        """An update wholly beyond its pivot's tile, in parts by which of its axes the tiles come to first."""
        member, statement = piece.member, self.state.statements[piece.leaf.statement]
        body, axes = coordinates(self.state, statement.name).body, [axis for axis in member.axes if not axis.is_free]
        own = {axis.iterator for axis in (*member.batch, *member.axes)}
        is_update = isinstance(body, Assign) and variables_of(body.target) & {*statement.iterators} <= own
        if piece.inside or not axes or not is_update:
            yield piece
            return
        tiles = [self._rising(axis.value) // self.size for axis in axes]
        for n, axis in enumerate(axes):
            is_first = all_of(*(less(tiles[n], x) for x in tiles[n + 1 :]), *(at_least(x, tiles[n]) for x in tiles[:n]))
            instances = piece.leaf.instances.intersect(to_set(is_first, statement.name, statement.iterators))
            if not instances.is_empty():
                yield replace(piece, leaf=Leaf(statement.name, simplified(instances)), awaited=axis)

    def lies_along(self, piece: _Piece) -> bool:
        """Whether a panel's rows or columns lie side by side in memory."""
        body = coordinates(self.state, piece.leaf.statement).body
        assert isinstance(body, Assign)
        address = self.state.arrays[body.target.array].address(body.target.static_subscripts)
        return address.slope(piece.beyond[0].iterator) == ONE

    def by_pivot(self, role: str, pieces: Sequence[_Piece]) -> Loop:
        """The diagonal block or the panels: one loop through the tile's pivots, around a nest for each piece."""
        nests = []
        for piece in pieces:
            node: Node = piece.leaf
            for axis in reversed(piece.inside):
                offset = self._rising(axis.value) - piece.step // self.size * self.size
                node = self.loop(f"{piece.leaf.statement}.{axis.iterator}", [piece], [offset], node)
            nests.append(node)
        pivots = self.loop(f"{self.name}.point", pieces, [x.step % self.size for x in pieces], sequence(nests))
        positions = [piece.beyond[0].value if piece.beyond else ZERO for piece in pieces]
        return self._in_batch(pieces, self.loop(f"{self.name}.{role}", pieces, positions, pivots))

    def by_element(self, piece: _Piece) -> Loop:
        """A trailing update: each element takes all the pivots of the tile, or if it is postponed all earlier ones."""
        name, step = piece.leaf.statement, piece.step % self.size if piece.awaited is None else piece.step
        nest = self.loop(f"{name}.point", [piece], [step], piece.leaf)
        for axis in reversed(piece.beyond):
            position = axis.value % self.size if axis is piece.awaited else axis.value
            nest = self.loop(f"{name}.{axis.iterator}", [piece], [position], nest)
        return self._in_batch([piece], nest)

    def _in_batch(self, pieces: Sequence[_Piece], nest: Loop) -> Loop:
        for axes in reversed(list(zip(*(piece.member.batch for piece in pieces), strict=True))):
            nest = self.loop(f"{self.name}.batch", pieces, [axis.value for axis in axes], nest)
        return nest

    def loop(self, name: str, pieces: Sequence[_Piece], values: Sequence[Index], body: Node) -> Loop:
        """A loop that takes one of `values` at each piece. Two pieces of one statement may have different ones."""
        cases: dict[str, dict[Index, isl.Set]] = {}
        for piece, value in zip(pieces, values, strict=True):
            by_value, instances = cases.setdefault(piece.leaf.statement, {}), piece.leaf.instances
            by_value[value] = by_value[value].union(instances) if value in by_value else instances
        dims = {}
        for statement, by_value in cases.items():
            (first, _), *others = by_value.items()
            function = self.state.statements[statement].function(first)
            for value, instances in others:
                there = self.state.statements[statement].function(value).intersect_domain(instances)
                function = function.subtract_domain(instances).union_add(there)
            dims[statement] = function
        self.taken.add(name := fresh(name, self.taken))
        return Loop(name, (dims,), body)
