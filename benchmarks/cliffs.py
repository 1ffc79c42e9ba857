"""Scatters, recurrences, factorisations, all-pairs sums and time loops with boundaries, beside their peers."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import polysched as ps
from benchmarks import cliff_peers
from benchmarks import cliff_programs as programs
from benchmarks.contest import OURS, Contender, Contest, WrongResult, calling
from benchmarks.counts import registers
from benchmarks.estimates import estimate_of
from benchmarks.gpu import Gpu
from benchmarks.reporting import Row, print_table, timed
from benchmarks.turns import turn_on_gpu

# Of the largest element. Thousands of steps in float32 add up their roundings.
TOLERANCE = 1e-3


@dataclass(frozen=True)
class Workload:
    """`make` gives the arguments for a generator and the `sizes`, or the `small` ones.

    What is checked is the result or, if there is none, the `written` argument. A peer may differ outside its `part`.
    """

    function: Callable[..., Any]
    make: Callable[..., list[Any]]
    sizes: tuple[int, ...]
    small: tuple[int, ...]
    written: int = 0
    part: Callable[[np.ndarray], np.ndarray] = np.asarray

    @property
    def name(self) -> str:
        return self.function.__name__

    def inputs(self, small: bool) -> list[Any]:
        return self.make(np.random.default_rng(0), *(self.small if small else self.sizes))

    def outputs(self, result: Any, arguments: Sequence[Any]) -> Sequence[Any]:
        if result is None:
            return [arguments[self.written]]
        return result if isinstance(result, tuple) else [result]

    def on_host(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Sequence[Any]:
        arguments = copy.deepcopy(inputs)
        return self.outputs(function(*arguments), arguments)

    def check(self, who: str, found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> None:
        for ours, theirs in zip(map(self.part, found), map(self.part, expected), strict=True):
            tolerance = TOLERANCE * np.abs(theirs).max() if theirs.dtype.kind == "f" else 0
            if ours.shape != theirs.shape or not np.allclose(ours, theirs, 0, tolerance):
                raise WrongResult(who, self.name)

    def check_small(self, target: str) -> None:
        """Compare with the function as Python runs it."""
        inputs = self.inputs(small=True)
        self.check(
            OURS, self.on_host(ps.jit(self.function, target=target), inputs), self.on_host(self.function, inputs)
        )


def _floats(random: np.random.Generator, *shape: int) -> np.ndarray:
    return random.random(shape, np.float32)


def _indices(random: np.random.Generator, end: int, count: int) -> np.ndarray:
    return random.integers(0, end, count, np.int32)


def _dominant(random: np.random.Generator, n: int) -> np.ndarray:
    """Symmetric, with a diagonal that makes it positive definite but leaves the other elements some weight."""
    noise = _floats(random, n, n) - 0.5
    return noise + noise.T + np.float32(2 * n**0.5) * np.eye(n, dtype=np.float32)


def _lattice(random: np.random.Generator, n: int, steps: int) -> list[Any]:
    weights = np.array(programs.WEIGHTS, np.float32)[:, None, None]
    return [weights * (1 + _floats(random, 9, n, n) / 10), steps]


def _grid_and_source(random: np.random.Generator, n: int, steps: int) -> list[Any]:
    return [_floats(random, n, n), _floats(random, n, n) / 100, steps]


WORKLOADS: Mapping[str, Workload] = {
    workload.name: workload
    for workload in (
        Workload(programs.histogram, lambda r, n: [r.integers(0, 256, (n, n), np.uint8)], (8192,), (100,)),
        Workload(
            programs.scatter_add,
            lambda r, bins, n: [_floats(r, bins, 64), _indices(r, bins, n), _floats(r, n, 64)],
            (1_000_000, 4_000_000),
            (50, 200),
        ),
        Workload(
            programs.spmv_coo,
            lambda r, n, terms: [_floats(r, n), _indices(r, n, terms), _indices(r, n, terms), _floats(r, terms)],
            (1_000_000, 10_000_000),
            (500, 5000),
        ),
        Workload(programs.permute, lambda r, n: [_floats(r, n), r.permutation(n).astype("i4")], (1 << 24,), (5000,)),
        Workload(programs.ema, lambda r, n: [_floats(r, n), np.float32(0.01)], (1 << 24,), (5000,)),
        Workload(
            programs.viterbi,
            lambda r, batch, steps, states: [-_floats(r, states, states), -_floats(r, batch, steps, states)],
            (256, 1024, 64),
            (3, 9, 16),
        ),
        Workload(programs.cholesky_numpy, lambda r, n: [_dominant(r, n)], (4096,), (40,), part=np.tril),
        Workload(programs.lu_numpy, lambda r, n: [_dominant(r, n)], (4096,), (40,)),
        Workload(
            programs.triangular_solve,
            lambda r, n, m: [np.tril(_dominant(r, n)), _floats(r, n, m)],
            (4096, 1024),
            (40, 9),
        ),
        Workload(programs.nbody, lambda r, n: [_floats(r, n, 3), _floats(r, n)], (32768,), (70,)),
        Workload(
            programs.nbody_loops, lambda r, n: [_floats(r, n, 3), _floats(r, n), _floats(r, n, 3)], (32768,), (70,), 2
        ),
        Workload(programs.max_pool, lambda r, n, side: [_floats(r, n, n, side, side)], (64, 112), (2, 12)),
        Workload(programs.lbm_d2q9, _lattice, (2048, 100), (24, 3)),
        Workload(programs.life, lambda r, n, steps: [r.integers(0, 2, (n, n), "u1"), steps], (8192, 100), (48, 5)),
        Workload(programs.jacobi_converge, _grid_and_source, (4096, 1000), (40, 5)),
        Workload(programs.neumann, _grid_and_source, (4096, 100), (40, 5)),
        Workload(
            programs.leapfrog,
            lambda r, n, steps: [r.uniform(-n, n, n), r.normal(size=n), np.zeros(steps)],
            (1000, 100),
            (30, 4),
            2,
        ),
    )
}


def run(workloads: Sequence[Workload], small: bool) -> None:
    print_table("Cliffs, by their estimates", (counted(workload, small) for workload in workloads))


def counted(workload: Workload, small: bool) -> Row:
    workload.check_small("sim")
    inputs, jitted = workload.inputs(small), ps.jit(workload.function, target="cuda")
    seconds, module = timed(jitted.module, *inputs)
    estimate = estimate_of(jitted, inputs)
    return {
        "Workload": workload.name,
        "Launches": estimate.launches,
        "Estimate over floor": estimate.seconds / estimate.floor,
        **registers(module),
        "Extra memory, MB": estimate.temporary_bytes / 1e6,
        "To source, s": seconds,
    }


def contest(workload: Workload, gpu: Gpu, small: bool) -> Contest:
    """Python would take minutes at full size, so there the reference is eager PyTorch, or without it target "cpu"."""
    workload.check_small("cuda")
    inputs = workload.inputs(small)
    peers = cliff_peers.entrants(workload.name, inputs)
    if reference := peers["torch"]():
        with turn_on_gpu():
            expected = reference.fetch(reference.call())
    else:
        expected = workload.on_host(ps.jit(workload.function, target="cpu"), inputs)

    def ours() -> Contender:
        return calling(gpu, ps.jit(workload.function, target="cuda"), inputs, workload.outputs)

    return Contest(None, lambda who, found: workload.check(who, found, expected), {OURS: ours} | peers)
