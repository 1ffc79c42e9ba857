"""What is timed: the workloads at reduced sizes, and PolyBench in float64."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from benchmarks import array_programs, elementwise, time_programs
from benchmarks.cpu import by_numpy
from benchmarks.polybench import PROBLEMS
from benchmarks.product_programs import product


@dataclass(frozen=True)
class Case:
    """`inputs(small)` makes the arguments. NumPy runs `by_numpy`, and with `is_blas` spends its time in the BLAS."""

    name: str
    function: Callable[..., Any]
    by_numpy: Callable[..., Any]
    inputs: Callable[[bool], list[Any]]
    is_blas: bool = False


def _workload(function: Callable[..., Any], *operands: Any, dtype: str = "f4") -> Case:
    """An operand is a shape, or a number of steps."""

    def inputs(small: bool) -> list[Any]:
        random = np.random.default_rng(0)
        shapes = [tuple(min(n, 19 + n % 2) for n in x) if small and isinstance(x, tuple) else x for x in operands]
        low, high = (0.01, 0.25) if dtype == "f4" else (0, 4)
        return [random.uniform(low, high, x).astype(dtype) if isinstance(x, tuple) else x for x in shapes]

    name = function.__name__
    return Case(name, function, getattr(by_numpy, name, function), inputs, function is product)


_SQUARE, _GRID = (2000, 2000), (1000, 1000)
_WORKLOADS = [
    _workload(elementwise.copy, (1 << 22,)),
    _workload(elementwise.bias_gelu, (4096, 1001), (1001,)),
    _workload(array_programs.transpose_add, _SQUARE, _SQUARE),
    _workload(array_programs.nchw_to_nhwc, (16, 64, 56, 56)),
    _workload(array_programs.softmax, (4096, 1024)),
    _workload(array_programs.layer_norm, (4096, 1024), (1024,), (1024,)),
    _workload(array_programs.column_sum, (4096, 2048)),
    _workload(array_programs.squared_distance, (1 << 22,), (1 << 22,)),
    _workload(array_programs.harris, _SQUARE),
    _workload(time_programs.jacobi2d, _GRID, _GRID, 32),
    _workload(time_programs.heat3d, (100, 100, 100), (100, 100, 100), 16),
    _workload(time_programs.fdtd2d, _GRID, _GRID, _GRID, 16),
    _workload(time_programs.acoustic2d, _GRID, _GRID, _GRID, 16),
    _workload(time_programs.edit_distance, (2000,), (2000,), (2001, 2001), dtype="i4"),
    _workload(time_programs.floyd_by_slices, (400, 400)),
    replace(_workload(product, _GRID, _GRID), name="sgemm"),
]

_BLAS = {
    "correlation": (600, 500), "covariance": (600, 500), "gemm": (500, 550, 600), "symm": (400, 480),
    "syr2k": (480, 400), "syrk": (480, 400), "trmm": (400, 480), "two_mm": (320, 360, 440, 480),
    "three_mm": (320, 360, 400, 480, 440), "doitgen": (60, 50, 160),
    "gesummv": (1300,), "atax": (1900, 2100), "bicg": (1900, 2100), "mvt": (2000,),
}  # fmt: skip
_OTHERS = {
    "gemver": (2000,), "cholesky": (600,), "durbin": (2000,), "gramschmidt": (400, 360), "lu": (600,),
    "ludcmp": (600,), "trisolv": (2000,), "deriche": (1080, 1920), "floyd_warshall": (400,), "nussinov": (600,),
    "adi": (10, 500), "fdtd_2d": (40, 600, 700), "heat_3d": (20, 80), "jacobi_1d": (50, 400_000),
    "jacobi_2d": (40, 700), "seidel_2d": (10, 700),
}  # fmt: skip


def _kernel(name: str) -> Case:
    problem = PROBLEMS[name]
    sizes = dict(zip(problem.extents, {**_BLAS, **_OTHERS}[name], strict=True))

    def inputs(small: bool) -> list[Any]:
        return problem.inputs(problem.small if small else sizes, "f64")

    return Case(name, problem.function, getattr(by_numpy, name), inputs, name in _BLAS)


CASES = {case.name: case for case in (*_WORKLOADS, *map(_kernel, PROBLEMS))}
