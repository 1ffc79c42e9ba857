"""The on-chip buffers of one kernel."""

from collections.abc import Sequence

from polysched.analysis.progressions import Lane
from polysched.errors import DeviceLimit
from polysched.model.arrays import Array, Scope, dense_strides, room
from polysched.model.dtypes import ACCUMULATORS, DType
from polysched.model.expressions import Element
from polysched.model.index import index
from polysched.model.instructions import UNUSABLE_SHARED_BYTES
from polysched.model.state import State
from polysched.polyhedra.names import fresh


class Allocator:
    """Names the buffers, and keeps what later parts of lowering must know of each, by its name."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.buffers: dict[str, Array] = {}
        self.origins: dict[str, str] = {}  # The array that each buffer serves.
        self.panels: set[str] = set()  # Every element of these has a value whenever they are read.
        self.fetched: set[str] = set()  # These hold what is on its way to a panel.
        self.windows: set[str] = set()  # Of these, only a few rows are alive at a time.
        self.self_managed: set[str] = set()  # These get neither padding nor barriers.
        self.dynamic: list[str] = []  # The buffers that the launch asks for.
        self.replicated: dict[str, frozenset[str]] = {}  # The thread variables along which all threads hold the same.
        self.renewed: dict[str, frozenset[str]] = {}  # The variables that choose the element which a register holds.

    def dense(
        self, origin: str, purpose: str, dtype: DType, extents: Sequence[int], scope: Scope, order: Sequence[int] = ()
    ) -> Array:
        """A new buffer that serves the array `origin`. `order` lists its axes slowest first, if that is not C's."""
        shape, name = tuple(map(index, extents)), fresh(f"{origin}.{purpose}", {*self.state.arrays, *self.buffers})
        self.buffers[name] = Array(name, dtype, shape, dense_strides(shape, order or None), "temporary", scope=scope)
        self.origins[name] = origin
        return self.buffers[name]

    def managed(self, origin: str, purpose: str, dtype: DType, extents: Sequence[int]) -> Array:
        """A new buffer in shared memory whose maker lays it out, and places its barriers."""
        buffer = self.dense(origin, purpose, dtype, extents, "shared")
        self.self_managed.add(buffer.name)
        return buffer

    def by_lanes(self, origin: str, purpose: str, dtype: DType, lanes: Sequence[Lane]) -> Element:
        """A new register for each value of `lanes`."""
        buffer = self.dense(origin, purpose, dtype, [lane.extent for lane in lanes], "register")
        return Element(dtype, buffer.name, tuple(index(lane.variable) for lane in lanes))

    @property
    def shared_limit(self) -> int:
        static, most = self.state.device.shared_bytes, self.state.device.resident_shared_bytes - UNUSABLE_SHARED_BYTES
        return min(static + room(self.buffers[name] for name in self.dynamic), most) if self.dynamic else static

    def shared(self) -> list[Array]:
        """The buffers in shared memory. Raises `DeviceLimit` unless they fit."""
        buffers = [buffer for buffer in self.buffers.values() if buffer.scope != "register"]
        if (need := room(buffers)) > self.shared_limit:
            arrays = " with ".join(dict.fromkeys(self.origins[buffer.name] for buffer in buffers))
            raise DeviceLimit(f"array {arrays}", "bytes of shared memory", need, self.shared_limit)
        return buffers

    def registers(self) -> list[Array]:
        """The buffers in registers. Raises `DeviceLimit` if one is too large, and some step chose its size."""
        limit = self.state.device.registers_per_thread
        buffers = [buffer for buffer in self.buffers.values() if buffer.scope == "register"]
        for buffer in buffers:
            may_spill = buffer.name in self.windows or buffer.dtype in ACCUMULATORS
            if (need := -(-buffer.bytes // 4)) > limit and not may_spill:
                raise DeviceLimit(f"array {self.origins[buffer.name]}", "registers in a thread", need, limit)
        return buffers
