"""The statements of an overlapped tile: each version of a chain, over the tile and its halo, in a private buffer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import islpy as isl

from polysched.analysis.spans import fixed_span
from polysched.errors import ArgumentError
from polysched.model.affine import from_set, to_set
from polysched.model.arrays import VECTOR_BYTES, Array
from polysched.model.expressions import Element, Expression, constant, rewrite, substitute, where
from polysched.model.index import FALSE, TRUE, Index, all_of, at_least, equal, index, less, maximum, negation
from polysched.model.rewrite import Origin, Rewrite, Untouched
from polysched.model.state import State
from polysched.model.statements import Assign, substituted
from polysched.model.tree import Leaf, Loop, Node, sequence
from polysched.passes import arguments
from polysched.passes.rewrites.shared.builder import Builder
from polysched.passes.rewrites.stencils.chain import Chain, Version
from polysched.passes.rewrites.stencils.sweeps import TIME, bounds, clocks, coordinates
from polysched.passes.rewrites.stencils.wrapping import wrapped
from polysched.polyhedra.sets import SET, union
from polysched.polyhedra.sets import axis as along


@dataclass(frozen=True)
class Passes:
    """The chain runs `count` times, from the time `first`. Each carried array alternates with one of `spares`.

    All that happens in each of the `iterations` of the loops `around`.
    """

    count: Index
    first: Index
    spares: Mapping[str, Array]
    around: tuple[Loop, ...]
    iterations: isl.Set


def aligned_halo(chain: Chain, width: int) -> list[tuple[int, int]]:
    """The chain's halo, in whole vectors along the fastest axis, so that a tile's loads and stores stay aligned."""
    halo = chain.halo
    before, after = halo[fastest := chain.axes[2]]
    halo[fastest] = -(-before // width) * width, -(-after // width) * width
    return halo


def vector_width(chain: Chain) -> int:
    widest = max(chain.state.arrays[version.array].dtype.itemsize for version in chain.versions)
    return max(VECTOR_BYTES // widest, 1)


def wrapping(chain: Chain, axis: int) -> tuple[int, int]:
    """Along an axis that wraps around, the cell at which the first tile starts, and the fewest cells that it needs.

    No halo then lies before the grid. The last tiles go past its end, and so have only one place at which to wrap.
    """
    before = max(0, *(version.margin[axis][0] + version.shift[axis] for version in chain.versions))
    after = max(0, *(version.margin[axis][1] - version.shift[axis] for version in chain.versions))
    whole = vector_width(chain) if axis == chain.axes[2] else 1
    start = -(-before // whole) * whole
    return start, start + after


def warm_up(chain: Chain) -> tuple[int, int]:
    """Along the streamed axis, the iterations that a tile runs before its first row's, and after its last row's."""
    stream = chain.axes[0]
    assert stream is not None
    before = max(version.margin[stream][0] - version.lag for version in chain.versions)
    return before, max(version.margin[stream][1] + version.lag for version in chain.versions)


class Tiles:
    """Every version is computed over the same box of positions, with no guard: values at its edge go unused.

    A statement's iterators are the pass, the tile along each axis, and the position in the box along each axis. Along
    the streamed axis that is the iteration, which a version's own row trails by its lag.
    """

    def __init__(
        self, builder: Builder, chain: Chain, name: str, tile: object, halo: object, passes: Passes | None
    ) -> None:
        self.builder, self.arrays, self.chain, self.passes = builder, builder.arrays, chain, passes
        self.tile = _per_axis(tile, "tile", chain.rank)
        self.stream = chain.axes[0]
        derived, margins = (
            chain.halo,
            aligned_halo(chain, vector_width(chain)) if halo is None else _halo(halo, chain.rank),
        )
        # By how much a halo that was given falls short. Positions so near the edge stand for nothing.
        self.shortfall = [
            (max(least[0] - given[0], 0), max(least[1] - given[1], 0))
            for least, given in zip(derived, margins, strict=True)
        ]
        if self.stream is not None:
            change = (given - least for given, least in zip(margins[self.stream], derived[self.stream], strict=True))
            before, after = (a + b for a, b in zip(warm_up(chain), change, strict=True))
            margins[self.stream] = before, after
        self.starts = {axis: wrapping(chain, axis)[0] for axis in chain.periods}
        self.before = [before for before, _ in margins]
        self.extents = [max(size + before + after, 1) for size, (before, after) in zip(self.tile, margins, strict=True)]

        self.pass_counts = [passes.count] if passes else []
        self.counter = [builder.loop_name(f"{name}.pass")] if passes else []
        self.blocks = [builder.loop_name(f"{name}.tile{axis}") for axis in range(chain.rank)]
        self.points = [builder.loop_name(f"{name}.point{axis}") for axis in range(chain.rank)]
        self.outer = builder.iterators(passes.around) if passes else []
        self.iterators = (*self.counter, *self.blocks, *self.points)
        cells = union(chain.written[array] for array in chain.stored)
        spans = [fixed_span(along(cells, axis), builder.sizes.names) for axis in range(chain.rank)]
        self.lasts = [(s.first + (s.extent - 1) * s.stride) // size for s, size in zip(spans, self.tile, strict=True)]
        for axis, period in chain.periods.items():
            self.lasts[axis] = (period - 1) // self.tile[axis]
        self.known = builder.sizes.given(cells).params()
        # A bound on the sizes in a domain would be read as the constant extent of the grid.
        self.runs = self.known.gist(builder.sizes.context)

        reads = [self._distance(v, source, d) for v in chain.versions for source, d in v.links()]
        self.pads = [max([0, *(abs(d[axis]) for d in reads)]) for axis in range(chain.rank)]
        self.buffers = {version: self._buffer(version) for version in chain.versions}
        self.leaves: list[Leaf] = []
        for version in chain.versions:
            self.leaves += [self._computed(version)] if version.sweep else self._loaded(version)
        for version in chain.stored.values():
            self.leaves += self._stored(version)

    def finish(self, tree: Node) -> State:
        """The new state, under a tree that holds that of the tiles."""
        is_short = any(map(any, self.shortfall))
        within = self.passes.around[-1].name if self.passes and self.passes.around else ""
        refusal = "has too small a halo for" if is_short else Rewrite.refusal
        return self.builder.finish(tree, refusal=refusal, within=within)

    def tree(self) -> Node:
        """The passes, the tiles, the streamed axis, and then each statement with loops of its own over the rest."""
        order = self.arrays[next(iter(self.chain.stored))].memory_order
        wide = [axis for axis in order if axis != self.stream and self.extents[axis] > 1]
        parts = []
        for leaf in self.leaves:
            node: Node = leaf
            for axis in reversed(wide):
                node = self.builder.loop_over(
                    self.builder.loop_name(f"{leaf.statement}.{axis}"), self.points[axis], node
                )
            parts.append(node)
        node = sequence(parts)
        tiles = [self.blocks[axis] for axis in order]
        streamed = [] if self.stream is None else [self.points[self.stream]]
        self.made = {"pass": self.counter, "tile": tiles, "stream": streamed, "point": list(node.contents.loops)}
        for name in reversed([*self.counter, *tiles, *streamed]):
            node = self.builder.loop_over(name, name, node)
        return node

    def _distance(self, reader: Version, source: Version, offset: Sequence[int]) -> list[int]:
        """From the reader's position in the box to the source's."""
        return [d + (source.lag - reader.lag) * (axis == self.stream) for axis, d in enumerate(offset)]

    def _own(self, version: Version) -> list[Index]:
        """The position that an instance computes, counted from the tile's first."""
        lags = (version.lag * (axis == self.stream) for axis in range(self.chain.rank))
        return [index(point) - before - lag for point, before, lag in zip(self.points, self.before, lags, strict=True)]

    def _position(self, version: Version, axis: int) -> Index:
        """The same, counted from the first position of the first tile."""
        return index(self.blocks[axis]) * self.tile[axis] + self._own(version)[axis]

    def _is_near_grid(self, version: Version) -> Index:
        """Whether a position is one that the grid's own cells need, along the axes that wrap around."""
        tests = []
        for axis, period in self.chain.periods.items():
            whole = 1 if version.sweep or axis != self.chain.axes[2] else vector_width(self.chain)
            beyond = -(-version.margin[axis][1] // whole) * whole
            at = self._position(version, axis)
            tests += [less(at, period + beyond), less(at + self.starts[axis] - version.shift[axis], period * 2)]
        return all_of(*tests)

    def _cell(self, version: Version) -> dict[str, Index]:
        """The coordinates of the cell that an instance computes, and its time."""
        values = dict(zip(clocks(len(self.outer) + 1), map(index, self.outer), strict=False))
        for axis, name in enumerate(coordinates(self.chain.rank)):
            values[name] = self._position(version, axis) - version.shift[axis]
            if axis in self.starts:
                values[name] = wrapped(values[name] + self.starts[axis], self.chain.periods[axis], below=False)
        if self.passes:
            values[TIME] = self.passes.first + index(self.counter[0]) * self.chain.depth + version.step
        return values

    def _buffer(self, version: Version) -> Array:
        shape = [*self.pass_counts, *(maximum(last + 1, 0) for last in self.lasts)]
        shape += [index(extent + 2 * pad) for extent, pad in zip(self.extents, self.pads, strict=True)]
        name = f"{version.array}_{'in' if version.sweep is None else version.step}"
        return self.builder.array(name, self.arrays[version.array].dtype, shape)

    def _held(self, version: Version, distance: Sequence[int] | None = None) -> Element:
        offsets = zip(self.points, self.pads, distance or [0] * self.chain.rank, strict=True)
        position = (index(point) + pad + d for point, pad, d in offsets)
        subscripts = (*map(index, [*self.counter, *self.blocks]), *position)
        return Element(self.buffers[version].dtype, self.buffers[version].name, subscripts)

    def _in_memory(self, array: Array, guard: Index = TRUE) -> Element:
        return Element(array.dtype, array.name, tuple(map(index, coordinates(self.chain.rank))), guard)

    def _inside(self, cells: isl.Set) -> Index:
        names = coordinates(self.chain.rank)
        return from_set(cells, names, to_set(TRUE, None, names).intersect_params(self.known))

    def _whole_axes(self, array: Array) -> list[int]:
        """Those along which the array is as long as the grid that wraps around, so that it has every cell."""
        return [axis for axis, period in self.chain.periods.items() if array.shape[axis] == period]

    def _is_odd(self) -> Index:
        """Whether an odd number of passes is left, with this one. It then goes from the spare to the array."""
        return equal((self.passes.count - index(self.counter[0])) % 2, 1) if self.passes else FALSE

    def _statement(self, name: str, version: Version, body: Assign, condition: Index = TRUE) -> Leaf:
        """`body` and `condition` may speak of the version's cell, and of the time."""
        values = self._cell(version)
        limits = [*self.pass_counts, *(last + 1 for last in self.lasts), *map(index, self.extents)]
        box = []
        for iterator, limit in zip(self.iterators, limits, strict=True):
            box += [at_least(index(iterator), 0), less(index(iterator), limit)]
        points = to_set(all_of(*box, condition.substitute(values)), None, self.iterators).intersect_params(self.runs)
        around = self.passes.around if self.passes else ()
        points = self.passes.iterations.flat_product(points) if self.passes and around else points
        iterators = (*self.outer, *self.iterators)
        return self.builder.statement(name, iterators, points.coalesce(), substituted(body, values), around)

    def _computed(self, version: Version) -> Leaf:
        sweep = version.sweep
        assert sweep is not None
        inside = self._inside(sweep.cells)
        sources = dict(zip([*version.sources, None], version.links(), strict=False))
        held = {read: self._held(source, self._distance(version, source, d)) for read, (source, d) in sources.items()}
        value = _with_reads(sweep.value, held, inside)
        if version.kept:
            value = where(inside, value, held[None])
        name = sweep.statement + (f"_{version.step}" if self.passes else "_tile")
        leaf = self._statement(name, version, Assign(self._held(version), value))

        # The version is right as far from the tile's own positions as later ones need it.
        needed, values = [self._is_near_grid(version)], self._cell(version)
        for at, size, margin, short in zip(self._own(version), self.tile, version.margin, self.shortfall, strict=True):
            needed += [at_least(at, short[0] - margin[0]), less(at, size + margin[1] - short[1])]
        point = tuple(value.substitute(values) for value in sweep.point)
        origins = self.builder.origins.setdefault(leaf.statement, [])
        origins.append(Origin(sweep.statement, point, all_of(*needed, inside.substitute(values))))
        if version.kept and self.passes and version.array in self.passes.spares:
            array = self.arrays[version.array]
            swept = self._inside(union(one.cells for one in self.chain.sweeps if one.array == array.name))
            untouched = all_of(*needed, bounds(array), negation(swept)).substitute(values)
            origins.append(Untouched(substitute(self._in_memory(array), values), untouched))
        return leaf

    def _loaded(self, version: Version) -> list[Leaf]:
        """Of an array that is written and not carried, only the cells that no sweep writes are needed."""
        array, guard = self.arrays[version.array], bounds(self.arrays[version.array])
        if self.chain.periods:
            # In positions, which unlike cells rise from lane to lane, so that a vector has one test.
            tests = [self._is_near_grid(version)]
            for axis, (name, extent) in enumerate(zip(coordinates(self.chain.rank), array.shape, strict=True)):
                is_whole = axis in self._whole_axes(array)
                at = self._position(version, axis) + self.starts[axis] if is_whole else index(name)
                tests += [at_least(at, 0), TRUE if is_whole else less(at, extent)]
            guard = all_of(*tests)
        if self.stream is not None:
            own, (before, after) = self._own(version)[self.stream], version.margin[self.stream]
            guard = all_of(guard, at_least(own, -before), less(own, self.tile[self.stream] + after))
        homes = [(array, TRUE)]
        if self.passes and (spare := self.passes.spares.get(array.name)):
            homes = [(array, negation(self._is_odd())), (spare, self._is_odd())]
        elif array.name in self.chain.stored:
            guard = all_of(guard, negation(self._inside(self.chain.written[array.name])))
        loads = []
        for home, when in homes:
            body = Assign(self._held(version), self._in_memory(home, guard))
            loads.append(self._statement(f"load_{home.name}", version, body, when))
        return loads

    def _stored(self, version: Version) -> list[Leaf]:
        """An array that is not carried is dead until the last pass."""
        array = self.arrays[version.array]
        own = [all_of(at_least(at, 0), less(at, size)) for at, size in zip(self._own(version), self.tile, strict=True)]
        rows = TRUE if self.stream is None else own.pop(self.stream)
        cells = self.chain.written[array.name]
        if self.chain.periods and array.name in self.chain.carried:  # All of it moves.
            for axis in self._whole_axes(array):
                cells = cells.drop_constraints_involving_dims(SET, axis, 1)
        own += [less(self._position(version, axis), period) for axis, period in self.chain.periods.items()]
        guard = all_of(*own, self._inside(cells))
        homes = [(array, equal(index(self.counter[0]), self.passes.count - 1) if self.passes else TRUE)]
        if self.passes and (spare := self.passes.spares.get(array.name)):
            homes = [(array, self._is_odd()), (spare, negation(self._is_odd()))]
        stores = []
        for home, when in homes:
            body = Assign(self._in_memory(home, guard), self._held(version))
            stores.append(self._statement(f"store_{home.name}", version, body, all_of(rows, when)))
        return stores


def _with_reads(value: Expression, held: Mapping[Element | None, Element], inside: Index) -> Expression:
    """`value` on the tile's buffers. Any other read is in bounds only `inside` the sweep's cells."""
    new: dict[Expression, Expression] = {}
    for read, element in held.items():
        if read is not None:
            new[read] = where(read.guard, element, constant(0, read.dtype))

    def change(node: Expression) -> Expression:
        if node in new or not isinstance(node, Element):
            return new.get(node, node)
        return replace(node, guard=all_of(node.guard, inside))

    return rewrite(value, change)


def _per_axis(given: object, what: str, rank: int, least: int = 1) -> list[int]:
    if not isinstance(given, list) or len(given) != rank:
        raise ArgumentError(f"{what} must list {rank} integers, not {given!r}", argument=what)
    return [arguments.whole(number, what, least) for number in given]


def _halo(given: object, rank: int) -> list[tuple[int, int]]:
    if not isinstance(given, list) or len(given) != rank:
        raise ArgumentError(
            f"halo must have a number or a pair for each of {rank} axes, not {given!r}", argument="halo"
        )
    pairs = (_per_axis(one if isinstance(one, list) else [one, one], "halo", 2, 0) for one in given)
    return [(before, after) for before, after in pairs]
