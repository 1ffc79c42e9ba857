"""How long a user waits: for source, for a kernel, for a call, for a new process, and for one step by hand."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from itertools import count, islice
from pathlib import Path
from statistics import median
from timeit import repeat
from typing import Any
from unittest.mock import patch

import numpy as np

import polysched as ps
from benchmarks.elementwise import bias_gelu, copy
from benchmarks.gpu import Gpu
from benchmarks.polybench.products import add_product
from benchmarks.reporting import Row, print_table, timed

IMPORTS = "import numpy, networkx, islpy"
FIRST_SOURCE = """
import numpy as np
import polysched as ps

def scaled(x, bias):
    return np.tanh(x + bias) * 2

ps.trace(scaled, "f32[8192,8192]", "f32[8192]").auto().compile(target="cuda").source
"""

STEPS: dict[str, Callable[[Any], Any]] = {
    "tile": lambda s: s.tile(i=16, j=16, k=16),
    "bind": lambda s: s.bind({"i.tile": "block.y", "j.tile": "block.x", "i.point": "thread.y", "j.point": "thread.x"}),
    "stage in shared memory": lambda s: s.stage("A", "B", scope="shared", at="k.tile"),
    "stage in registers": lambda s: s.stage("C", scope="register", at="j.tile"),
}


def run(gpu: Gpu | None, small: bool) -> None:
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, POLYSCHED_CACHE_DIR=folder):
        print_table("Latency", _rows(gpu, 1 if small else 7, Path(folder)), first_width=52)


def _rows(gpu: Gpu | None, repeats: int, folder: Path) -> Iterator[Row]:
    def row(what: str, value: float, target: float | str, unit: str) -> Row:
        return {"What": what, "Median": value, "Target": target, "Unit": unit}

    # Each repeat has rows of another ragged length, so that no cache has seen it.
    lengths = count(1001, 2)

    def warm(action: Callable[..., object]) -> float:
        samples = [[np.ones((1000, n), np.float16), np.ones(n, np.float16)] for n in islice(lengths, repeats + 1)]
        return median([timed(action, *(gpu.upload(arrays) if gpu else arrays))[0] for arrays in samples][1:])

    def module(*arrays: Any) -> Any:
        return ps.trace(bias_gelu, *arrays).auto().compile(target="cuda")

    yield row("Function to source, in a warm process", warm(lambda *arrays: module(*arrays).source), 0.1, "s")
    if gpu:
        yield row("Function to a loaded kernel", warm(lambda *arrays: ps.jit(bias_gelu)(*arrays)), 0.5, "s")
        yield row("A cached call, host time", _call_microseconds("cuda", *gpu.upload([np.ones(8, "f4")])), 15, "µs")
    else:
        yield row("Function to a cubin, not loaded", warm(lambda *arrays: module(*arrays).resources()), 0.5, "s")
        yield row("A cached call on target cpu, with its kernel", _call_microseconds("cpu", np.ones(8, "f4")), "", "µs")

    pairs = [(_process(IMPORTS, folder), _process(FIRST_SOURCE, folder)) for _ in range(repeats + 1)][1:]
    imports, first = (median(column) for column in zip(*pairs, strict=True))
    yield row("A process that imports NumPy, networkx and islpy", imports, "", "s")
    yield row("A process that reaches its first source", first, 2 * imports, "s")

    runs = [_step_seconds() for _ in range(repeats)]
    for name in STEPS:
        yield row(f"One step on a matrix product: {name}", median(seconds[name] for seconds in runs), 0.1, "s")


def _call_microseconds(target: str, x: Any) -> float:
    """Batches are short enough for a GPU's queue, so that no call waits for a kernel."""
    function, calls = ps.jit(copy, target=target), 200
    function(x)
    return 1e6 * median(repeat(lambda: function(x), ps.synchronize, number=calls, repeat=15)) / calls


def _process(code: str, folder: Path) -> float:
    """The first process leaves bytecode for the others, as an installation does."""
    (script := folder / "script.py").write_text(code, encoding="utf-8")
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": str(folder), "PYTHONDONTWRITEBYTECODE": ""}
    return timed(lambda: subprocess.run([sys.executable, script], env=environment, check=True))[0]


def _step_seconds() -> dict[str, float]:
    """The first step also pays for the dependences."""
    schedule = ps.trace(add_product, C="f32[M,N]", A="f32[M,K]", B="f32[K,N]").schedule()
    seconds = {}
    for name, step in STEPS.items():
        seconds[name], schedule = timed(step, schedule)
    return seconds
