"""A run of sweeps as versions of their arrays: which version each read sees, and how much of it a tile needs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import sub

import islpy as isl

from polysched.analysis.liveness import users
from polysched.errors import IllegalSchedule
from polysched.model.affine import to_map, to_set
from polysched.model.expressions import Element
from polysched.model.index import index
from polysched.model.state import State
from polysched.passes.rewrites.stencils.sweeps import Offset, Sweep, bounds, coordinates
from polysched.passes.rewrites.stencils.wrapping import neighbour
from polysched.polyhedra.sets import union

MOST_VERSIONS = 96


@dataclass(eq=False)
class Version:
    """An array after a `sweep` in one time `step` of the chain, or with no sweep as it lies in memory.

    A tile holds the cell `c` of it at the position `c + shift`. `sources` gives what each read at an offset sees.
    Cells that the sweep leaves alone, if any are needed, are `kept` from the `earlier` version.
    `margin` has, for each axis, how many positions are needed before the tile's own and after them.
    Along the streamed axis, it is computed `lag` rows behind the tile's loop.
    """

    array: str
    sweep: Sweep | None = None
    step: int = 0
    earlier: Version | None = None
    sources: dict[Element, Version] = field(default_factory=dict)
    kept: Version | None = None
    needed: list[isl.Set] = field(default_factory=list)
    shift: Offset = ()
    margin: list[tuple[int, int]] = field(default_factory=list)
    lag: int = 0

    def links(self) -> Iterator[tuple[Version, Offset]]:
        """Each version that this one reads, and where, from position to position."""
        offsets = [(source, self.sweep.offsets[read]) for read, source in self.sources.items() if self.sweep]
        for source, offset in [*offsets, *([(self.kept, (0,) * len(self.shift))] if self.kept else [])]:
            yield source, tuple(d + a - b for d, a, b in zip(offset, source.shift, self.shift, strict=True))


class Chain:
    """`sweeps`, `depth` times over.

    `stored` has the last version of each array that is read elsewhere. The `carried` ones are also read from there, so
    neighbouring tiles need the old values that a tile replaces. If the chain `repeats`, those move whole, and so all
    their cells count as `written`: tests of bounds are cheaper than tests of a sweep's cells.
    Along each axis in `periods` the grid wraps around, and so does the halo.
    """

    def __init__(self, state: State, sweeps: Sequence[Sweep], depth: int, repeats: bool) -> None:
        self.state, self.sweeps, self.depth = state, sweeps, depth
        arrays = dict.fromkeys(sweep.array for sweep in sweeps)
        if len({len(state.arrays[name].shape) for name in arrays}) > 1:
            raise IllegalSchedule("needs arrays with the same number of axes")
        if clash := sorted(arrays.keys() & {name for sweep in sweeps for name in sweep.others}):
            raise IllegalSchedule(f"needs every read of {clash[0]} at a fixed offset from the cell", array=clash[0])
        if depth * len(sweeps) > MOST_VERSIONS:
            raise IllegalSchedule(f"would chain more than {MOST_VERSIONS} sweeps")
        self.rank = len(state.arrays[sweeps[0].array].shape)
        self.written = {name: union(s.cells for s in sweeps if s.array == name) for name in arrays}
        self._moved: dict[tuple[Sweep, Element], isl.Set] = {}
        self.periods = {axis: state.arrays[sweep.array].shape[axis] for sweep in sweeps for axis in sweep.wraps}
        for name in {*arrays, *(read.array for sweep in sweeps for read in sweep.offsets)} if self.periods else ():
            excess = (state.arrays[name].shape[axis] - period for axis, period in self.periods.items())
            if any(not cells.is_constant or cells.constant > 0 for cells in excess):
                raise IllegalSchedule("needs arrays that are no longer than the grid that wraps around")
        own = {sweep.statement for sweep in sweeps}
        stored = []
        for name in arrays:
            others = (state.statements[x.leaf.statement] for x in users(state, name) if x.leaf.statement not in own)
            is_read_elsewhere = any(a.array == name and not a.writes for one in others for a in one.accesses)
            if is_read_elsewhere or state.arrays[name].role != "temporary":
                stored.append(name)
        while True:
            self._find_versions(stored)
            loads = (v for v in self.versions if v.sweep is None and v.array in arrays)
            self.carried = [v.array for v in loads if not union(v.needed).is_disjoint(self.written[v.array])]
            if not repeats or set(self.carried) <= set(stored):
                break
            stored = [name for name in arrays if name in (*stored, *self.carried)]
        if repeats and self.carried:
            self.written |= {name: self._whole(name) for name in self.carried}
            self._find_versions(stored)
        if not self.stored:
            raise IllegalSchedule("has nothing to do: nothing uses what the sweeps write")
        self._find_margins()

    @cached_property
    def axes(self) -> tuple[int | None, int | None, int]:
        """The axis that a tile streams along, the one that it holds beside the fastest, and the fastest in memory."""
        *slower, fastest = self.state.arrays[next(iter(self.stored))].memory_order
        moving = [axis for axis in slower if any(d[axis] for version in self.versions for _, d in version.links())]
        if len(moving) > 2:
            raise IllegalSchedule("needs offsets along at most three axes")
        stream, middle = [*moving, None, None][:2]
        return stream, middle, fastest

    @property
    def halo(self) -> list[tuple[int, int]]:
        """Along each axis, how many positions a tile needs before its own and after them."""
        margins = zip(*(version.margin for version in self.versions), strict=True)
        return [(max(0, *(a for a, _ in axis)), max(0, *(b for _, b in axis))) for axis in margins]

    def delay(self, ahead: int) -> None:
        """Set the rows by which each version trails, so that all it reads is there. Loads come `ahead` rows early.

        A neighbour along the middle axis comes from another warp, so it is read a row later, behind a barrier.
        """
        stream, middle, _ = self.axes
        if stream is None:
            return
        waits: dict[Version, list[tuple[Version, int]]] = {version: [] for version in self.versions}
        for version in self.versions:
            for source, offset in version.links():
                crosses_warps = middle is not None and offset[middle] != 0
                waits[version].append((source, offset[stream] + crosses_warps + (0 if source.sweep else ahead)))
            version.lag = max((source.lag + wait for source, wait in waits[version]), default=0)
        for load in (version for version in self.versions if version.sweep is None):
            load.lag = min(v.lag - wait for v, own in waits.items() for source, wait in own if source is load)

    def _whole(self, array: str) -> isl.Set:
        return to_set(bounds(self.state.arrays[array]), None, coordinates(self.rank))

    def _find_versions(self, stored: Sequence[str]) -> None:
        """Set `versions` to those that the last version of a `stored` array needs."""
        versions: list[Version] = []
        latest: dict[str, Version] = {}

        def current(array: str) -> Version:
            if array not in latest:
                versions.append(latest.setdefault(array, Version(array)))
            return latest[array]

        for step in range(self.depth):
            for sweep in self.sweeps:
                sources = {read: current(read.array) for read in sweep.offsets}
                versions.append(Version(sweep.array, sweep, step, current(sweep.array), sources))
                latest[sweep.array] = versions[-1]
        self.versions, self.stored = versions, {name: latest[name] for name in stored}
        self._find_needs()

    def _find_needs(self) -> None:
        """Work out from the last version back which cells each must hold, and drop those that need none."""
        running = union(sweep.cells.params() for sweep in self.sweeps)
        for name, version in self.stored.items():
            version.needed.append(self.written[name])
        for version in reversed(self.versions):
            if version.sweep is None or not version.needed:
                continue
            sweep, needed = version.sweep, union(version.needed)
            for read, source in version.sources.items():
                source.needed.append(self._cells_read(sweep, read))
            if not (rest := needed.subtract(sweep.cells).intersect_params(running)).is_empty():
                version.kept = version.earlier
                assert version.kept is not None
                version.kept.needed.append(rest)
        self.versions = [version for version in self.versions if version.needed]

    def _cells_read(self, sweep: Sweep, read: Element) -> isl.Set:
        if (sweep, read) not in self._moved:
            names, offset = coordinates(self.rank), sweep.offsets[read]
            cell = [index(name) + d for name, d in zip(names, offset, strict=True)]
            for axis in sweep.wraps:
                cell[axis] = neighbour(index(names[axis]), offset[axis], self.periods[axis])
            self._moved[sweep, read] = sweep.cells.apply(to_map(cell, None, names)).coalesce()
        return self._moved[sweep, read]

    def _find_margins(self) -> None:
        """Set each version's `shift` and `margin`, from the last to the first.

        A temporary that its last reader reads at one offset is shifted by that, so that no neighbour is needed.
        """
        zero = (0,) * self.rank
        for version in self.versions:
            is_free = version.sweep and not version.kept and version.array not in self.stored
            version.shift = () if is_free else zero
            version.margin = [(0, 0)] * self.rank if version in self.stored.values() else []
        for version in reversed(self.versions):
            offsets: dict[Version, set[Offset]] = {}
            for read, source in version.sources.items():
                assert version.sweep is not None
                offsets.setdefault(source, set()).add(version.sweep.offsets[read])
            for source, (offset, *others) in offsets.items():
                source.shift = source.shift or (zero if others else tuple(map(sub, version.shift, offset)))
            if version.kept:
                version.kept.shift = version.kept.shift or zero
            for source, offset in version.links():
                wanted = [(before - d, after + d) for (before, after), d in zip(version.margin, offset, strict=True)]
                both = zip(source.margin or wanted, wanted, strict=True)
                source.margin = [(max(old[0], new[0]), max(old[1], new[1])) for old, new in both]
