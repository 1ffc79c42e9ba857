"""PolyBench under `auto()`: the time to source and, on a GPU, the time of each kernel against its floor."""

from collections.abc import Sequence
from itertools import islice
from statistics import median
from typing import Any

import numpy as np

import polysched as ps
from benchmarks.contest import OURS, Contest, WrongResult, updating
from benchmarks.counts import registers
from benchmarks.gpu import Gpu
from benchmarks.polybench.problem import Problem, Sizes
from benchmarks.reporting import Row, print_table, timed
from polysched.runtime.binding import bind

# No more are counted.
MOST_LAUNCHES = 100_000
# Of float32 at full size, as a part of an array's largest element.
TOLERANCE = 1e-3


def run(problems: Sequence[Problem], small: bool) -> None:
    rows = print_table("PolyBench", (measured(problem, small) for problem in problems))
    seconds = {row["Workload"]: row["To source, s"] for row in rows}
    worst = max(seconds, key=seconds.__getitem__)
    print(f"\nTo source: median {median(seconds.values()):.2f} s (target 1), ", end="")
    print(f"worst {seconds[worst]:.2f} s (target 10), for {worst}.")


def measured(problem: Problem, small: bool) -> Row:
    sizes = problem.small if small else problem.large
    arguments, floor = problem.inputs(sizes), problem.floor(sizes).microseconds
    seconds, module = timed(_module, problem, arguments)
    every_launch = module.executable.launches(bind(module.executable, arguments).sizes)
    launches = sum(1 for _ in islice(every_launch, MOST_LAUNCHES + 1))
    return {
        "Workload": problem.name,
        "To source, s": seconds,
        "Kernels": len(module.kernels),
        "Launches": launches if launches <= MOST_LAUNCHES else f"over {MOST_LAUNCHES}",
        **registers(module),
        "H100 floor, µs": floor,
    }


def contest(problem: Problem, gpu: Gpu, small: bool) -> Contest:
    """Python would take hours at full size, so there the reference is target "cpu", in float64."""
    check(problem, ps.jit(problem.function, target="cuda"))
    sizes = problem.small if small else problem.large
    expected = problem.inputs(sizes, "f64")
    (problem.function if small else ps.jit(problem.function, target="cpu"))(*expected)

    def check_arrays(who: str, found: Sequence[np.ndarray]) -> None:
        for ours, theirs in zip(found, (x for x in expected if isinstance(x, np.ndarray)), strict=True):
            if not np.allclose(ours, theirs, 0, 0 if problem.integral else TOLERANCE * np.abs(theirs).max()):
                raise WrongResult(who, problem.name)

    inputs = problem.inputs(sizes)
    ours = {OURS: lambda: updating(gpu, ps.jit(problem.function, target="cuda"), inputs)}
    return Contest(problem.floor(sizes), check_arrays, ours)


def check(problem: Problem, compiled: Any, precision: str = "f32", sizes: Sizes | None = None) -> None:
    """Compare every argument after `compiled` with the same after the plain function in float64."""
    sizes = sizes or problem.small
    found, expected = problem.inputs(sizes, precision), problem.inputs(sizes, "f64")
    compiled(*found)
    problem.function(*expected)
    tolerance = {"f32": 2e-5, "f64": 1e-12}[precision]
    for position, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        message = f"argument {position} of {problem.name}"
        np.testing.assert_allclose(ours, theirs, 0, tolerance * np.abs(theirs).max(), equal_nan=False, err_msg=message)


def _module(problem: Problem, arguments: Sequence[Any]) -> Any:
    return ps.trace(problem.function, *arguments).auto().compile(target="cuda")
