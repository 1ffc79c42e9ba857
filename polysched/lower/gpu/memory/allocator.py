"""The on-chip buffers of one kernel."""

from collections.abc import Sequence

from polysched.analysis.progressions import Lane
from polysched.model.arrays import Array, Scope, dense_strides
from polysched.model.dtypes import DType
from polysched.model.expressions import Element
from polysched.model.index import index
from polysched.model.state import State
from polysched.polyhedra.names import fresh


class Allocator:
    """`origins` names the array that each buffer serves. Along the thread variables in `replicated`, every thread
    holds the same values in that buffer. Of a `rolling` one, only a few rows are alive at a time. Every
    element of the `panels` has a value whenever they are read.
    """

    def __init__(self, state: State) -> None:
        self.state = state
        self.buffers: dict[str, Array] = {}
        self.origins: dict[str, str] = {}
        self.panels: set[str] = set()
        self.rolling: set[str] = set()
        self.settled: set[str] = set()
        self.dynamic: str | None = None  # The buffer that the launch asks for, if there is one.
        self.replicated: dict[str, frozenset[str]] = {}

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
        """A new buffer in shared memory that is `settled`: its maker lays it out, and places its barriers."""
        buffer = self.dense(name, dtype, extents, "shared")
        self.settled.add(buffer.name)
        return buffer

    def by_lanes(self, name: str, dtype: DType, lanes: Sequence[Lane]) -> Element:
        """A new register for each value of `lanes`."""
        buffer = self.dense(name, dtype, [lane.extent for lane in lanes], "register")
        return Element(dtype, buffer.name, tuple(index(lane.variable) for lane in lanes))
