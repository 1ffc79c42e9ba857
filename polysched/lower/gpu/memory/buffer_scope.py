"""What one copy of an on-chip buffer serves."""

from __future__ import annotations

from collections.abc import Sequence

from polysched.analysis.progressions import Lane
from polysched.errors import IllegalSchedule
from polysched.lower.gpu.memory.footprints import ArrayReference
from polysched.lower.gpu.thread_mapping import ThreadMapping
from polysched.lower.lowered import Item, works
from polysched.model.arrays import Scope
from polysched.model.tree import SPANNED, VIRTUAL, Loop


class BufferScope:
    """One iteration of the `outer` loops, as one copy of a buffer sees it.

    The copy's footprint covers every value of the `spanned` variables. Each value of the `private` ones has its own.
    """

    def __init__(self, mapping: ThreadMapping, items: Sequence[Item], outer: Sequence[Loop], name: Scope) -> None:
        self.mapping, self.outer, self.name = mapping, outer, name
        pieces = list(works(items))
        fixed = {variable for loop in outer for variable in mapping.serial.get(loop, ())}
        inner = [loop.variable for _, loops in pieces for loop in loops if loop.variable not in fixed]
        self.lanes: dict[str, Lane] = {}
        for lane in sorted((lane for work, _ in pieces for lane in work.lanes), key=lambda lane: lane.extent):
            self.lanes[lane.variable] = lane
        vectors = [lane.variable for lane in self.lanes.values() if lane.loop in {a.name for a in outer if a.vector}]
        self.own_lanes = (
            [] if VIRTUAL in SPANNED[name] else [v for v in (*mapping.virtual, *vectors) if v in self.lanes]
        )
        self.sharing = [a for a in mapping.thread_axes if a.name in SPANNED[name]]
        shared_by = [variable for axis in self.sharing for variable in axis.variables]
        own_threads = [variable for variable in mapping.thread_variables if variable not in shared_by]
        self.private = [*mapping.block_variables, *own_threads, *self.own_lanes]
        self.spanned = list(dict.fromkeys([*inner, *shared_by, *(v for v in self.lanes if v not in self.own_lanes)]))

    def copies(self, uses: Sequence[ArrayReference]) -> dict[str, int]:
        """The private variables that the hardware does not tell apart by itself, with their extents."""
        found: dict[str, int] = {}
        for axis in self.mapping.thread_axes if self.name == "warp" else ():
            if axis not in self.sharing and not axis.extent.is_constant:
                raise IllegalSchedule(f"needs a constant extent along {axis.name} for warp storage")
            found |= {variable: extent.constant for variable, extent in axis.dims if axis not in self.sharing}
        for variable in self.own_lanes:
            found[variable] = max(lane.extent for use in uses for lane in use.work.lanes if lane.variable == variable)
        return found
