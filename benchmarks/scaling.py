"""Time and memory from function to source, as programs grow from 30 statements to 300."""

import multiprocessing
import resource
import runpy
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import polysched as ps
from benchmarks.reporting import Row, print_table, timed

# Statement k of each kind of program. A and B are the arguments, and take turns as `x` and `y`.
PROGRAMS = {
    "elementwise": "    {y} += np.tanh({x}) * {k}",
    "stencil nests": """\
    for i in range(1, A.shape[0] - 1):
        for j in range(1, A.shape[1] - 1):
            {y}[i, j] = {x}[i - 1, j] + {x}[i, j + 1] * {k}""",
}


def run(small: bool) -> None:
    print_table("Scaling", _rows((2, 4) if small else (30, 100, 300)))


def _rows(counts: tuple[int, ...]) -> Iterator[Row]:
    # isl's memory shows only in the peak of the whole process, so each program gets a fresh one.
    context = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for kind in PROGRAMS:
            for count in counts:
                seconds, megabytes = pool.submit(_measure, kind, count).result()
                yield {
                    "Program": kind,
                    "Statements": count,
                    "To source, s": seconds,
                    "Per statement, ms": 1e3 * seconds / count,
                    "Peak memory added, MB": megabytes,
                }


def _measure(kind: str, count: int) -> tuple[float, float]:
    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6

    _seconds_to_source(kind, 1)  # Pays for the imports.
    before = peak()
    return _seconds_to_source(kind, count), peak() - before


def _seconds_to_source(kind: str, count: int) -> float:
    body = [PROGRAMS[kind].format(x="AB"[k % 2], y="BA"[k % 2], k=k + 2) for k in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "program.py")).write_text("\n".join(["import numpy as np", "def program(A, B):", *body]))
        function = runpy.run_path(str(path))["program"]
        return timed(lambda: ps.trace(function, "f32[M,N]", "f32[M,N]").auto().compile(target="cuda").source)[0]
