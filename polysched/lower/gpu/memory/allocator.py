"""The on-chip buffers of one kernel."""

from collections.abc import Sequence

from polysched.analysis.progressions import Lane
from polysched.errors import DeviceLimit
from polysched.model.arrays import Array, Scope, dense_strides, room
from polysched.model.dtypes import ACCUMULATORS, DType
from polysched.model.expressions import Element
from polysched.model.index import index
from polysched.model.instructions import DYNAMIC_SHARED_BYTES
from polysched.model.state import State
from polysched.polyhedra.names import fresh


class Allocator:
    """Names the buffers, and keeps what later parts of lowering must know of each, by its name."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.buffers: dict[str, Array] = {}
        self.origins: dict[str, str] = {}  # The array that each buffer serves.
        self.panels: set[str] = set()  # Every element of these has a value whenever they are read.
        self.windows: set[str] = set()  # Of these, only a few rows are alive at a time.
        self.self_managed: set[str] = set()
        self.dynamic: str | None = None  # The buffer that the launch asks for, if there is one.
        self.replicated: dict[str, frozenset[str]] = {}  # The thread variables along which all threads hold the same.

    def name(self, wanted: str) -> str:
        return fresh(wanted, {*self.state.arrays, *self.buffers})

    def add(self, buffer: Array, origin: str) -> Array:
        self.buffers[buffer.name], self.origins[buffer.name] = buffer, origin
        return buffer

    def dense(self, name: str, dtype: DType, extents: Sequence[int], scope: Scope) -> Array:
        """A new buffer. `name` is that of the array that it serves, a dot, and its purpose."""
        shape = tuple(map(index, extents))
        buffer = Array(self.name(name), dtype, shape, dense_strides(shape), "temporary", scope=scope)
        return self.add(buffer, name.rpartition(".")[0])

    def managed(self, name: str, dtype: DType, extents: Sequence[int]) -> Array:
        """A new buffer in shared memory whose maker lays it out, and places its barriers."""
        buffer = self.dense(name, dtype, extents, "shared")
        self.self_managed.add(buffer.name)
        return buffer

    def by_lanes(self, name: str, dtype: DType, lanes: Sequence[Lane]) -> Element:
        """A new register for each value of `lanes`."""
        buffer = self.dense(name, dtype, [lane.extent for lane in lanes], "register")
        return Element(dtype, buffer.name, tuple(index(lane.variable) for lane in lanes))

    @property
    def shared_limit(self) -> int:
        static = self.state.device.shared_bytes
        return min(static + room([self.buffers[self.dynamic]]), DYNAMIC_SHARED_BYTES) if self.dynamic else static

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
