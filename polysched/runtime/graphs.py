"""Long runs of launches as CUDA graphs, so that a repeated call costs the host one launch.

PyCUDA has no graphs, and hides the handles of its functions. So `cuda.bindings` loads the cubin again, in the same
context, and the nodes are added one by one. Capturing a stream instead would fail if any thread synchronised meanwhile.
"""

from __future__ import annotations

import ctypes
import struct
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from polysched.codegen.executable import Executable, Kernel
from polysched.runtime.bindings import Functions, call_driver, the_driver
from polysched.runtime.plan import Plan, parameter_format

# Fewer launches than this take the host less time than a graph saves.
FEWEST_LAUNCHES = 16
# Each node takes memory on the host and on the device. Past either limit, the graph that was used longest ago goes.
MOST_NODES = 1 << 18
MOST_CALLS = 64

# A plan, and the bytes of the addresses and scalars that its kernels take.
_Key = tuple["weakref.ref[Plan]", bytes]


@dataclass(frozen=True)
class _Graph:
    handle: Any
    nodes: int


class Graphs:
    """The graphs of one context, which must be current in each method. `cubin` compiles a program for it.

    A graph holds its arguments by value, and costs more to build than its launches do. So a call gets one only when it
    comes a second time with the same addresses and scalars.
    """

    def __init__(self, cubin: Callable[[Executable], bytes]) -> None:
        self._lock = threading.Lock()
        self._calls: OrderedDict[_Key, _Graph | None] = OrderedDict()
        self._functions = Functions(cubin)

    def launch(self, plan: Plan, slots: Sequence[Any]) -> bool:
        """Queue the plan's launches on the default stream, as a graph. False if the caller has to make them."""
        if not FEWEST_LAUNCHES <= len(plan.steps) <= MOST_NODES:
            return False
        key = weakref.ref(plan), plan.fingerprint(slots)
        with self._lock:
            if key not in self._calls:
                self._make_room(0)
                self._calls[key] = None
                return False
            self._calls.move_to_end(key)
            if (graph := self._calls[key]) is None:
                self._make_room(len(plan.steps))
                graph = self._calls[key] = _Graph(self._build(plan, slots), len(plan.steps))
            call_driver("cuGraphLaunch", graph.handle, the_driver().CU_STREAM_LEGACY)
        return True

    def release(self) -> None:
        """Destroy every graph. The driver lets one that is running finish."""
        with self._lock:
            for key in list(self._calls):
                self._forget(key)
            self._functions.loaded.sweep()

    def _make_room(self, nodes: int) -> None:
        """A plan may die on any thread, with no context current, so its graphs wait until here."""
        for key in [key for key in self._calls if key[0]() is None]:
            self._forget(key)
        while len(self._calls) >= MOST_CALLS or nodes + sum(g.nodes for g in self._calls.values() if g) > MOST_NODES:
            self._forget(next(iter(self._calls)))

    def _forget(self, key: _Key) -> None:
        if graph := self._calls.pop(key):
            call_driver("cuGraphExecDestroy", graph.handle)

    def _build(self, plan: Plan, slots: Sequence[Any]) -> Any:
        """A chain of nodes, each of which waits for the one before."""
        functions = self._functions.of(plan.executable)
        kernels = {kernel.name: _Parameters(kernel, functions[kernel.name]) for kernel in plan.executable.kernels}
        graph, last = call_driver("cuGraphCreate", 0), list[Any]()
        try:
            for step in plan.steps:
                node = kernels[step.kernel.name].holding(step.grid, step.block, [slots[n] for n in step.slots])
                last = [call_driver("cuGraphAddKernelNode", graph, last, len(last), node)]
            return call_driver("cuGraphInstantiate", graph, 0)
        finally:
            call_driver("cuGraphDestroy", graph)


class _Parameters:
    """One kernel's record for a node. The driver copies it, and the arguments that it points to, so it is reused."""

    def __init__(self, kernel: Kernel, function: Any) -> None:
        codes = parameter_format(kernel)
        self._layout = struct.Struct(codes)
        self._arguments = ctypes.create_string_buffer(self._layout.size)
        offsets = (struct.calcsize(codes[: n + 1]) - struct.calcsize(code) for n, code in enumerate(codes))
        self._pointers = (ctypes.c_void_p * len(codes))(*(ctypes.addressof(self._arguments) + n for n in offsets))
        self._node = the_driver().CUDA_KERNEL_NODE_PARAMS()
        self._node.func, self._node.kernelParams = function, ctypes.addressof(self._pointers)

    def holding(self, grid: Sequence[int], block: Sequence[int], arguments: Sequence[Any]) -> Any:
        node = self._node
        node.gridDimX, node.gridDimY, node.gridDimZ = grid
        node.blockDimX, node.blockDimY, node.blockDimZ = block
        self._layout.pack_into(self._arguments, 0, *arguments)
        return node
