"""A program compiled for the host, and launches of its kernels. The structures here mirror those of the engine."""

from __future__ import annotations

import ctypes
import math
import os
import re
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import POINTER, Structure, c_char, c_char_p, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Literal, TypeVar, get_args

from polysched.arguments.buffers import Buffer
from polysched.errors import SimulationError, ToolError
from polysched.process.threads import side_by_side
from polysched.runtime.host.caller import caller
from polysched.runtime.host.compiler import load, unloaded_when_dropped
from polysched.runtime.simulator.build import build_engine, build_program, symbols

Space = Literal["read-only", "writable", "shared", "report"]

_T = TypeVar("_T")

_SPACES = get_args(Space)
_MAX_THREADS = 1024
_KERNEL = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\s*\(\s*(\d+)[^)]*\)\s*)?(\w+)\s*\(")

# The engine's state, and each program's shared memory, are global.
_LOCK = threading.RLock()
_is_running = False
_LOADED: weakref.WeakValueDictionary[tuple[str, bool], SimulatedProgram] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class AllowedBuffer:
    """Memory that a kernel may touch. Any thread may write a "report", with no order among them."""

    name: str
    buffer: Buffer
    space: Space
    # Counted runs add to these two words the bytes asked of the buffer, and their sectors.
    counters: ctypes.Array[c_uint64] | None = None


class Counts(Structure):
    """`accesses[stores][n]` counts the global accesses of 2**n bytes, and `sectors[stores]` their 32-byte sectors."""

    _fields_ = (
        ("accesses", c_uint64 * 5 * 2),
        ("sectors", c_uint64 * 2),
        ("shared_bytes", c_uint64),
        ("bank_conflicts", c_uint64),
        ("atomics", c_uint64 * 2),
    )

    def add(self, other: Counts, times: float) -> None:
        words = c_uint64 * (ctypes.sizeof(self) // 8)
        mine = words.from_buffer(self)
        mine[:] = [a + round(b * times) for a, b in zip(mine, words.from_buffer(other), strict=True)]


class _EngineView(Structure):
    _fields_ = (
        ("name", c_char_p),
        *((field, c_uint64) for field in ("low", "high", "itemsize", "space", "origin", "rank")),
        ("axes", POINTER(c_uint64)),
        ("counters", POINTER(c_uint64)),
    )


class _EngineLaunch(Structure):
    _fields_ = (
        ("port", c_void_p),
        ("entry", c_void_p),
        ("parameters", c_char_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("first_block", c_uint64),
        ("block_count", c_uint64),
        ("views", POINTER(_EngineView)),
        ("view_count", c_uint64),
        ("constants_low", c_uint64),
        ("constants_high", c_uint64),
        ("counts", POINTER(Counts)),
        ("fault", c_char_p),
        ("detail", c_char * 512),
    )


class SimulatedProgram:
    """The kernels of one source. Unless it is `checked`, only divergent barriers and bad launches are caught."""

    def __init__(self, source: str, checked: bool) -> None:
        self.launch_bounds = {name: int(bound or _MAX_THREADS) for bound, name in _KERNEL.findall(source)}
        self._checked = checked
        image = build_program(source, list(self.launch_bounds), checked)
        self._library = unloaded_when_dropped(load(image))
        self._port = self._address("__sim_port")
        table = list(symbols(image)) if checked else []
        base = self._port - next((offset for name, offset, _, _ in table if name == "__sim_port"), 0)
        self._variables = [(name, base + offset, size) for name, offset, size, blank in table if blank]
        ends = [base + offset + size for _, offset, size, _ in table]
        self._constants = base, min([max(ends, default=base), *(address for _, address, _ in self._variables)])

    def parameter_sizes(self, kernel: str) -> list[int]:
        return list(c_char_p.in_dll(self._library, f"__sim_sizes_{kernel}").value or b"")

    def bind(self, kernel: str, buffers: Sequence[AllowedBuffer]) -> BoundKernel:
        """The kernel, allowed to touch these buffers and its own shared arrays."""
        views = []
        if self._checked:
            views = [_view(allowed) for allowed in buffers if allowed.buffer.size] + self._shared(kernel)
        launch = _EngineLaunch(port=self._port, entry=self._address(f"__sim_run_{kernel}"), view_count=len(views))
        launch.views = (_EngineView * len(views))(*views)
        launch.constants_low, launch.constants_high = self._constants
        return BoundKernel(kernel, min(self.launch_bounds[kernel], _MAX_THREADS), launch, self)

    def _shared(self, kernel: str) -> list[_EngineView]:
        """The static variables of the kernel, and those of helpers. A kernel's are mangled as _ZZ<n>kernelE<n>name."""
        views = []
        for symbol, address, size in self._variables:
            owner, _, name = re.sub(r"^_ZZ\d+(\w+)E\d+", r"\1 ", symbol).rpartition(" ")
            if "__sim_gap" not in symbol and (owner == kernel or owner not in self.launch_bounds):
                views.append(
                    _EngineView(f"shared {name}".encode(), address, address + size, 1, _SPACES.index("shared"))
                )
        return views

    def _address(self, symbol: str) -> int:
        return ctypes.addressof(c_char.in_dll(self._library, symbol))


@dataclass(frozen=True)
class BoundKernel:
    name: str
    max_threads: int
    launch: _EngineLaunch
    library: SimulatedProgram  # Its code is unloaded when nothing holds it.

    def run(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        parameters: bytes,
        blocks: range | None = None,
        counts: Counts | None = None,
    ) -> None:
        """Run `blocks` of the grid, by default all, and add to `counts`. Raises `SimulationError` at a fault."""
        if not 0 < math.prod(block) <= self.max_threads:
            detail = f"a block of {math.prod(block)} threads, where the kernel allows {self.max_threads}"
            raise SimulationError("bad launch", self.name, detail)
        blocks = range(math.prod(grid)) if blocks is None else blocks
        with _LOCK:
            if _is_running:
                raise ToolError("simulator", "a handler of a signal cannot use the simulator in the middle of a kernel")
            launch = self.launch
            launch.grid, launch.block, launch.parameters, launch.fault = tuple(grid), tuple(block), parameters, None
            launch.first_block, launch.block_count = blocks.start, len(blocks)
            launch.counts = None if counts is None else ctypes.pointer(counts)
            if not _simulate(launch):
                raise MemoryError(f"the host has too little memory to simulate kernel {self.name}")
            if launch.fault:
                raise SimulationError(launch.fault.decode(), self.name, launch.detail.decode(errors="replace"))


@lru_cache(16)
def load_program(source: str, checked: bool) -> SimulatedProgram:
    """It stays loaded while it is among the latest, or a caller holds it."""
    key = source, checked
    return with_engine(lambda: _LOADED.get(key) or _LOADED.setdefault(key, SimulatedProgram(source, checked)))


def with_engine(work: Callable[[], _T]) -> _T:
    """What `work` returns. Meanwhile the engine is loaded, and compiled if the cache lacks it."""
    if _engine.cache_info().currsize:
        return work()

    def load_engine() -> None:
        with _LOCK:
            _engine()

    found: list[_T] = []
    side_by_side([lambda: found.append(work()), load_engine])
    return found[0]


@cache
def _engine() -> Any:
    simulate = load(build_engine()).simulate
    simulate.restype = ctypes.c_bool
    return simulate


def _simulate(launch: _EngineLaunch) -> bool:
    global _is_running
    try:
        _is_running = True
        return bool(_engine()(ctypes.byref(launch), caller(threading.get_ident())))
    finally:
        _is_running = False


def _take_over() -> None:
    """A forked child leaves alone an engine that was running. Its next launch loads a new one."""
    global _LOCK, _is_running
    if _is_running:
        _engine.cache_clear()
    _LOCK, _is_running = threading.RLock(), False


os.register_at_fork(after_in_child=_take_over)


def _view(allowed: AllowedBuffer) -> _EngineView:
    buffer, axes = allowed.buffer, _axes(allowed.buffer)
    low, high = buffer.bounds
    view = _EngineView(
        allowed.name.encode(), low, high, buffer.dtype.itemsize, _SPACES.index(allowed.space), low - low % 16
    )
    view.rank, view.axes = len(axes) // 2, (c_uint64 * len(axes))(*axes)
    view.counters = allowed.counters
    return view


def _axes(buffer: Buffer) -> list[int]:
    """Stride and extent of each axis, widest first. None if there are no gaps, or if the axes interleave."""
    axes: list[int] = []
    span = buffer.dtype.itemsize
    for stride, extent in sorted((abs(s), n) for n, s in zip(buffer.shape, buffer.strides, strict=True) if s and n > 1):
        if stride < span:
            return []
        axes = [stride, extent, *axes]
        span += stride * (extent - 1)
    return axes if span > math.prod(axes[1::2]) * buffer.dtype.itemsize else []
