"""What is timed. The arrays leave a cache of 32 MB wherever a call can then still take only tens of milliseconds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks import array_programs, chain_programs, elementwise, time_programs
from benchmarks.cpu import by_numpy, programs
from benchmarks.polybench import PROBLEMS
from benchmarks.polybench.problem import Maker, positive_definite, uniform
from benchmarks.product_programs import product


@dataclass(frozen=True)
class Case:
    """`inputs(small)` makes the arguments. `function` either returns its result or updates its arguments."""

    name: str
    function: Callable[..., Any]
    inputs: Callable[[bool], list[Any]]

    @property
    def by_numpy(self) -> Callable[..., Any]:
        return getattr(by_numpy, self.name, self.function)


def _fractions(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return random.random(shape)


def _letters(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return random.integers(0, 4, shape)


def _arrays(
    function: Callable[..., Any], dtype: str, *shapes: tuple[int, ...], name: str = "", maker: Maker = _fractions
) -> Case:
    def inputs(small: bool) -> list[Any]:
        random = np.random.default_rng(0)
        chosen = [tuple(min(n, 19 + n % 2) for n in shape) for shape in shapes] if small else shapes
        return [maker(random, shape).astype(dtype, copy=False) for shape in chosen]

    return Case(name or function.__name__, function, inputs)


def _polybench(name: str, **sizes: int) -> Case:
    problem = PROBLEMS[name]
    return Case(name, problem.function, lambda small: problem.inputs(problem.small if small else sizes, "f64"))


_CASES = [
    # Sweeps, layouts and reductions.
    _arrays(elementwise.bias_gelu, "f4", (8192, 2001), (2001,)),
    _arrays(programs.blend, "f2", *[(1 << 23,)] * 3, name="blend_f16"),
    _arrays(array_programs.transpose_add, "f4", (3000, 3000), (3000, 3000)),
    _arrays(array_programs.nchw_to_nhwc, "f4", (64, 64, 56, 56)),
    _arrays(array_programs.softmax, "f4", (8192, 2048)),
    _arrays(array_programs.layer_norm, "f4", (8192, 2048), (2048,), (2048,)),
    _arrays(array_programs.column_sum, "f4", (8192, 4096)),
    _arrays(array_programs.harris, "f4", (3000, 3000)),
    _arrays(programs.cumsum, "f8", (1 << 23,)),
    _arrays(programs.argmax, "f8", (1 << 24,)),
    _arrays(programs.histogram, "f8", (1 << 23,)),
    # Products.
    _arrays(product, "f4", (1700, 1700), (1700, 1700), name="product_f32"),
    _arrays(product, "f8", (1400, 1400), (1400, 1400), name="product_f64"),
    _arrays(product, "f2", (1000, 1000), (1000, 1000), name="product_f16"),
    _arrays(programs.gram, "f8", (5000, 1000)),
    _arrays(chain_programs.attention, "f4", *[(16, 1024, 64)] * 3, maker=uniform),
    _polybench("covariance", N=4000, M=1100),
    _polybench("mvt", N=4000),
    _polybench("gemver", N=3000),
    # Factorisations and substitutions.
    _arrays(programs.cholesky_numpy, "f8", (2000, 2000), maker=positive_definite),
    _arrays(programs.solve, "f8", (1500, 1500), (1500,), maker=uniform),
    _polybench("trisolv", N=5000),
    # Time loops and dynamic programs.
    _polybench("jacobi_2d", T=10, N=2000),
    _polybench("heat_3d", T=5, N=160),
    _polybench("fdtd_2d", T=10, M=1500, N=1700),
    _polybench("seidel_2d", T=3, N=2300),
    _arrays(time_programs.edit_distance, "i4", (4000,), (4000,), (4001, 4001), maker=_letters),
    _polybench("floyd_warshall", N=600),
    _polybench("nussinov", N=800),
]
CASES = {case.name: case for case in _CASES}
