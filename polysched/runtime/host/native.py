"""Building and calling the C++ function of a program for target "cpu"."""

import ctypes
import os
import platform
import re
import struct
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from polysched.runtime.call_plan import CallPlan
from polysched.runtime.host.caller import caller
from polysched.runtime.host.compiler import ARITHMETIC, build_library, load, unloaded_when_dropped
from polysched.runtime.host.host_call import HostCall

_OPTIONS = [
    *ARITHMETIC, "-O3", "-fopenmp", "-march=native", "-fvisibility=default", "-fno-exceptions", "-fno-trapping-math",
    "--param=vect-max-peeling-for-alignment=0",  # Else an address would decide which elements go in vectors.
    "-fno-tree-pre", "-fno-thread-jumps",  # They tangle a chain of choices into branches that fit no vector.
    "-fno-tree-sink",  # A load stays out of branches. See lower/cpu/vectors.py.
    *(["-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []),
    "-nostdlib", "-lgomp", "-lm", "-lc", "-lgcc",
]  # fmt: skip
# The compiler takes five to fifteen milliseconds to optimise a loop. With more, it does only what is quick.
_MOST_LOOPS = 700
# Where the function of a program, or of one of its routines, begins.
_FUNCTION = re.compile(r"^(?=struct \w+_arguments \{$)", re.MULTILINE)
_LOADED: WeakValueDictionary[str, ctypes.CDLL] = WeakValueDictionary()


def build(source: str) -> bytes:
    options = [*_OPTIONS, "-Og"] if source.count("for (") > _MOST_LOOPS else _OPTIONS
    headers, *functions = _FUNCTION.split(source)
    return build_library(f"// For {_processor()}\n{headers}", options, parts=functions)


def run_natively(plan: CallPlan, values: Sequence[object], slots: list[Any]) -> Any:
    """Other Python threads run meanwhile, and so do handlers of signals. What one of those raises ends the call."""
    call = HostCall(plan, values, slots)
    for launch in plan.launches:
        name = launch.kernel.name
        arguments = struct.pack(plan.formats[name], *[slots[n] for n in launch.slots])
        _function(plan.executable.source, name)(arguments, caller())
    call.raise_fault()
    return call.result()


@lru_cache(maxsize=256)
def _function(source: str, name: str) -> Callable[[bytes, bytes], None]:
    function = _library(source)[name]
    function.argtypes, function.restype = (ctypes.c_char_p, ctypes.c_char_p), None
    return function


def _library(source: str) -> ctypes.CDLL:
    """The routines of one program share it."""
    if (library := _LOADED.get(source)) is None:
        library = _LOADED[source] = unloaded_when_dropped(load(build(source)))
        ctypes.CDLL("libgomp.so.1", os.RTLD_NODELETE)  # Its threads outlive the library that started them.
    return library


@cache
def _processor() -> str:
    """What `-march=native` depends on. It keeps apart the libraries of machines that share a cache."""
    lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
    return next((line for line in lines if line.startswith(("flags", "Features"))), platform.node())
