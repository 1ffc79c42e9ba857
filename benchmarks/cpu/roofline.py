"""The most that this machine computes and moves in a second, measured by the loops of roof.cpp on all of its cores."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import polysched as ps
from benchmarks.cpu.racing import ROUNDS, fastest
from polysched.cost.floor import Work
from polysched.process.machine import usable_cores
from polysched.runtime.host.compiler import build_library, load

_PAGE = 4096
_OPTIONS = ["-O3", "-march=native", "-ffp-contract=fast"]
# A call through this lets go of Python's lock.
_LOOP = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long)


@dataclass(frozen=True)
class Roofline:
    """Each in a second: multiply-adds of float32, bytes that are read, and bytes that a copy reads plus writes."""

    multiply_adds: float
    read_bytes: float
    copy_bytes: float

    def seconds(self, work: Work) -> float:
        """The least that `work` can take from memory. An instruction on float64 takes the place of two."""
        computing = (work.instructions + work.doubles + work.half_products) / self.multiply_adds
        return max(computing, work.bytes / max(self.read_bytes, self.copy_bytes))

    def __str__(self) -> str:
        return (
            f"The roofline: {2e-9 * self.multiply_adds:.0f} GFLOP/s in float32 and half of that in float64."
            f" Memory is read at {self.read_bytes / 1e9:.1f} GB/s, and a copy moves {self.copy_bytes / 1e9:.1f} GB/s."
        )


def _floats_at(offset: int, count: int) -> np.ndarray:
    """They start so many bytes into a page. A copy is slower if its two arrays start alike, or within a cache line."""
    room = np.full(count + _PAGE, 0.5, np.float32)
    return room[(offset - room.ctypes.data) % _PAGE // 4 :][:count]


def measure(small: bool) -> Roofline:
    library = load(build_library(Path(__file__).with_name("roof.cpp").read_text(encoding="utf-8"), _OPTIONS))
    cores = usable_cores()
    floats = 1024 if small else 2 * max(ps.Host.present().last_cache_bytes, 32 << 20) // cores
    sources, targets = ([_floats_at(offset, floats) for _ in range(cores)] for offset in (0, _PAGE // 2))

    def rate(name: str, count: int) -> float:
        loop = _LOOP((name, library))

        def one_core(source: np.ndarray, target: np.ndarray) -> None:
            loop(source.ctypes.data, target.ctypes.data, count)

        with ThreadPoolExecutor(cores) as pool:
            turns = [fastest(lambda: list(pool.map(one_core, sources, targets)), tuple, small) for _ in range(ROUNDS)]
        return cores * count / min(turns)

    copied = max(rate(name, floats) for name in ("copy_in_order", "copy_in_streams", "copy_by_library"))
    return Roofline(rate("multiply_add", 1024 if small else 1 << 30), 4 * rate("read_floats", floats), 8 * copied)
