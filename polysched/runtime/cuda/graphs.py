"""Long runs of launches as CUDA graphs, so that a repeated call costs the host one launch.

The nodes are added one by one. Capturing a stream instead would fail if any thread synchronised meanwhile.
"""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from polysched.cost.gpu_time import GRAPH_LAUNCHES
from polysched.runtime.call_plan import CallPlan
from polysched.runtime.cuda.driver import call
from polysched.runtime.cuda.launchers import DriverLauncher

# Each node takes memory on the host and on the device. Past either limit, the graph that was used longest ago goes.
MOST_NODES = 1 << 18
MOST_CALLS = 64

# A plan, and the bytes of the addresses and scalars that its kernels take.
_Key = tuple["weakref.ref[CallPlan]", bytes]


@dataclass(frozen=True)
class _ExecutableGraph:
    handle: Any
    nodes: int


class Graphs:
    """The graphs of one context, which must be current in each method.

    A graph holds its arguments by value, and costs more to build than its launches do. So a call gets one only when it
    comes a second time with the same addresses and scalars.
    """

    def __init__(self, launcher: DriverLauncher) -> None:
        self._lock = threading.Lock()
        self._calls: OrderedDict[_Key, _ExecutableGraph | None] = OrderedDict()
        self._launcher = launcher

    def launch(self, plan: CallPlan, slots: Sequence[Any], stream: int) -> bool:
        """Queue the plan's launches on the stream, as a graph. False if the caller has to make them."""
        if not GRAPH_LAUNCHES <= len(plan.launches) <= MOST_NODES:
            return False
        key = weakref.ref(plan), plan.fingerprint(slots)
        with self._lock:
            if key not in self._calls:
                self._make_room(0)
                self._calls[key] = None
                return False
            self._calls.move_to_end(key)
            if (graph := self._calls[key]) is None:
                self._make_room(len(plan.launches))
                graph = self._calls[key] = _ExecutableGraph(self._build(plan, slots), len(plan.launches))
            call("cuGraphLaunch", graph.handle, stream)
        return True

    def release(self) -> None:
        """Destroy every graph. The driver lets one that is running finish."""
        with self._lock:
            for key in list(self._calls):
                self._forget(key)

    def _make_room(self, nodes: int) -> None:
        """A plan may die on any thread, with no context current, so its graphs wait until here."""
        for key in [key for key in self._calls if key[0]() is None]:
            self._forget(key)
        while len(self._calls) >= MOST_CALLS or nodes + sum(g.nodes for g in self._calls.values() if g) > MOST_NODES:
            self._forget(next(iter(self._calls)))

    def _forget(self, key: _Key) -> None:
        if graph := self._calls.pop(key):
            call("cuGraphExecDestroy", graph.handle)

    def _build(self, plan: CallPlan, slots: Sequence[Any]) -> Any:
        graph = call("cuGraphCreate", 0)
        try:
            self._launcher.add_nodes(graph, plan, slots)
            return call("cuGraphInstantiate", graph, 0)
        finally:
            call("cuGraphDestroy", graph)
