"""The library that all native calls share: the threads of threads.cpp, and the memory of memory.cpp."""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from polysched.process import machine
from polysched.runtime.host.compiler import build_library, load

_OPTIONS = ["-O1", "-fno-exceptions", "-nodefaultlibs", "-lpthread", "-lc", "-lgcc"]
_ENTRY_POINTS = (
    "GOMP_parallel", "GOMP_parallel_loop_nonmonotonic_dynamic", "GOMP_loop_nonmonotonic_dynamic_start",
    "GOMP_loop_nonmonotonic_dynamic_next", "GOMP_loop_end_nowait", "omp_get_thread_num", "omp_get_num_threads",
)  # fmt: skip
# Ahead of a program, this sends its calls of OpenMP's runtime to the library.
REDIRECTIONS = "".join(f'asm(".set {name}, polysched_{name}");\n' for name in _ENTRY_POINTS)

# The place of PyDataMem_SetHandler in NumPy's table of C functions. The capsule keeps a pointer to its name.
_SET_HANDLER, _CAPSULE_NAME = 304, b"mem_handler"


def build_support() -> bytes:
    caller = (files("polysched.codegen.cpu") / "caller.h").read_text(encoding="utf-8")
    return build_library(f'{caller}#include "threads.cpp"\n#include "memory.cpp"\n', _OPTIONS, Path(__file__).parent)


@cache
def support() -> ctypes.CDLL:
    """It is loaded once, and stays. If two threads each load a copy, both then find the first, as programs do."""
    load(build_support(), os.RTLD_GLOBAL)
    library = ctypes.PyDLL(None)
    library.polysched_limit_threads(machine.wanted_threads() or 0, machine.quota_cores() or 0)
    library.polysched_call.restype = None
    return library


def in_kept_memory(make: Callable[[], list[NDArray[Any]]]) -> list[NDArray[Any]]:
    """The arrays that `make` allocates own their data as any do, but it comes from memory.cpp, and goes back there."""
    set_handler, ours = _handler()
    usual = set_handler(ours)
    try:
        return make()
    finally:
        set_handler(usual)


def release_kept_memory() -> None:
    if support.cache_info().currsize:
        support().polysched_release_memory()


@cache
def _handler() -> tuple[Callable[[object], object], object]:
    """NumPy's function that sets this context's allocator and returns the one before, and our allocator."""
    pointer, text, thing = ctypes.c_void_p, ctypes.c_char_p, ctypes.py_object
    opened = ctypes.PYFUNCTYPE(ctypes.POINTER(pointer), thing, text)(("PyCapsule_GetPointer", ctypes.pythonapi))
    wrapped = ctypes.PYFUNCTYPE(thing, pointer, text, pointer)(("PyCapsule_New", ctypes.pythonapi))
    allocator = ctypes.PYFUNCTYPE(pointer, ctypes.c_bool)(("polysched_memory_handler", support()))
    core = import_module("numpy._core._multiarray_umath")
    table, ours = opened(core._ARRAY_API, None), allocator(core._get_madvise_hugepage())
    return ctypes.PYFUNCTYPE(thing, thing)(table[_SET_HANDLER]), wrapped(ours, _CAPSULE_NAME, None)
