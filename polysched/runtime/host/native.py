"""Building and calling the C++ function of a program for target "cpu"."""

import ctypes
import platform
import re
import struct
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any
from weakref import WeakValueDictionary

from numpy.typing import NDArray

from polysched.arguments.buffers import address_of
from polysched.process import machine
from polysched.process.threads import side_by_side
from polysched.runtime.call_plan import CallPlan, picker
from polysched.runtime.host.caller import caller
from polysched.runtime.host.compiler import ARITHMETIC, build_library, load, unloaded_when_dropped
from polysched.runtime.host.host_call import raise_fault, require_host_arrays
from polysched.runtime.host.support import REDIRECTIONS, in_kept_memory, support

_OPTIONS = [
    *ARITHMETIC, "-O3", "-fopenmp", "-march=native", "-fvisibility=default", "-fno-exceptions", "-fno-trapping-math",
    "--param=vect-max-peeling-for-alignment=0",  # Else an address would decide which elements go in vectors.
    "-fno-tree-pre", "-fno-thread-jumps",  # They tangle a chain of choices into branches that fit no vector.
    "-fno-tree-sink",  # A load stays out of branches. See lower/cpu/vectors.py.
    *(["-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []),
    "-nostdlib", "-lm", "-lc", "-lgcc",
]  # fmt: skip
# The compiler takes five to fifteen milliseconds to optimise a loop. With more, it does only what is quick.
_MOST_LOOPS = 700
# Where the function of a program, or of one of its routines, begins.
_FUNCTION = re.compile(r"^(?=struct \w+_arguments \{$)", re.MULTILINE)
_LOADED: WeakValueDictionary[str, ctypes.CDLL] = WeakValueDictionary()
# The C library keeps smaller blocks by itself.
_LEAST_KEPT_BYTES = 1 << 17


def build(source: str) -> bytes:
    options = [*_OPTIONS, "-Og"] if source.count("for (") > _MOST_LOOPS else _OPTIONS
    headers, *functions = _FUNCTION.split(source)
    # The features are what `-march=native` depends on. They keep apart the libraries of machines that share a cache.
    processor = " ".join(machine.features()) or platform.node()
    return build_library(f"// For {processor}\n{REDIRECTIONS}{headers}", options, parts=functions)


class NativeCalls:
    """Runs the calls of one plan. All that they share is worked out here, since a small call takes microseconds.

    Other Python threads run during a call, and so do handlers of signals. What one of those raises ends it.
    """

    def __init__(self, plan: CallPlan) -> None:
        require_host_arrays(plan)
        self._makers = [allocation.on_host for allocation in plan.allocations]
        self._is_large = any(allocation.nbytes >= _LEAST_KEPT_BYTES for allocation in plan.allocations)
        # For each launch: the address of its function, and how to pick and pack its arguments.
        self._launches: list[tuple[bytes, Callable[[list[Any]], Any], Callable[..., bytes]]] = []
        if plan.launches:
            self._library, self._call = _library(plan.executable.source), support().polysched_call
        for launch in plan.launches:
            name = launch.kernel.name
            pick, layout = picker(launch.slots), struct.Struct(plan.formats[name])
            self._launches.append((bytes(self._library[name]), pick, layout.pack))

    def run(self, plan: CallPlan, values: Sequence[object], slots: list[Any]) -> Any:
        allocated = in_kept_memory(self._allocate) if self._is_large else self._allocate()
        fault = ctypes.c_int32()
        slots += map(address_of, allocated)
        slots.append(ctypes.addressof(fault))
        plan.finish(slots)
        for function, pick, pack in self._launches:
            self._call(function, pack(*pick(slots)), caller(get_ident()))
        if fault:
            raise_fault(plan, fault.value)
        return plan.result([*values, *allocated])

    def _allocate(self) -> list[NDArray[Any]]:
        return [make() for make in self._makers]


def _library(source: str) -> ctypes.CDLL:
    """The plans of one program share it."""
    if (library := _LOADED.get(source)) is None:
        images: list[bytes] = []
        side_by_side([lambda: images.append(build(source)), support])
        library = _LOADED[source] = unloaded_when_dropped(load(images[0]))
    return library
