"""Reductions, layouts and pipelines: what their kernels move and, on a GPU, how long they take."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import polysched as ps
from benchmarks import array_programs as programs
from benchmarks import peers
from benchmarks.contest import OURS, Check, Contest, WrongResult, returning
from benchmarks.counts import over_floor, registers
from benchmarks.floors import Floor
from benchmarks.gpu import Gpu
from benchmarks.reporting import Row, print_table, timed

# Blocks simulated at each end of a grid. Those between are counted as the first ones are.
EDGE_BLOCKS = 8


@dataclass(frozen=True)
class Workload:
    """`operands` gives each a dtype and extents, which are numbers or names in `sizes`. `small` shrinks some."""

    function: Callable[..., Any]
    operands: str
    sizes: Mapping[str, int]
    small: Mapping[str, int]
    variant: str = ""
    has_peers: bool = True

    @property
    def name(self) -> str:
        return self.function.__name__ + self.variant

    def blanks(self, small: bool, longer: int = 0) -> list[np.ndarray]:
        """Zeros, which take no memory until they are touched. Each named extent is so much `longer`."""
        sizes = {name: n + longer for name, n in {**self.sizes, **(self.small if small else {})}.items()}
        specs = (spec.split() for spec in self.operands.split(","))
        return [np.zeros([sizes.get(extent) or int(extent) for extent in shape], dtype) for dtype, *shape in specs]

    def inputs(self, small: bool) -> list[np.ndarray]:
        random = np.random.default_rng(0)
        return [
            random.integers(0, 256, x.shape, x.dtype)
            if x.dtype == np.uint8
            else random.standard_normal(x.shape, np.float32).astype(x.dtype)
            for x in self.blanks(small)
        ]

    def checker(self, inputs: Sequence[np.ndarray]) -> tuple[Check, Floor]:
        """The check of a result, and the floor. The reference is NumPy's, in double precision.

        A sum may cancel, so errors are measured against the largest element.
        """
        dtype = inputs[-1].dtype
        expected = np.asarray(self.function(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in inputs)))
        tolerance = (4 if dtype == np.float16 else 64) * float(np.finfo(dtype).eps) * np.abs(expected).max()

        def check(who: str, found: np.ndarray) -> None:
            if (found.dtype, found.shape) != (dtype, expected.shape) or not np.allclose(found, expected, 0, tolerance):
                raise WrongResult(who, self.name)

        return check, Floor(sum(x.nbytes for x in inputs) + expected.size * dtype.itemsize)


_ROWS = {"M": 16384, "N": 4096}, {"M": 70}
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(programs.transpose_add, "f4 N N, f4 N N", {"N": 8192}, {"N": 208}),
        Workload(programs.nchw_to_nhwc, "f2 N C H H", {"N": 128, "C": 256, "H": 56}, {"N": 2, "H": 24}),
        Workload(programs.softmax, "f4 M N", *_ROWS),
        Workload(programs.softmax, "f2 M N", {"M": 131072, "N": 1001}, {"M": 70}, "_ragged"),
        Workload(programs.layer_norm, "f4 M N, f4 N, f4 N", *_ROWS),
        Workload(programs.column_sum, "f4 M N", *_ROWS),
        Workload(programs.squared_distance, "f4 N, f4 N", {"N": 67108867}, {"N": 10007}),
        Workload(programs.atax, "f4 M N, f4 N", *_ROWS),
        Workload(programs.harris, "f4 N N", {"N": 8192}, {"N": 208}),
        *(
            Workload(function, operands, sizes, small, has_peers=False)
            for function, operands, sizes, small in (
                (programs.to_planes, "u1 N H W 3, f4 3, f4 3", {"N": 97, "H": 375, "W": 500}, {"N": 2, "H": 11}),
                (programs.joined_rms_norm, "f4 M A, f4 M B", {"M": 30011, "A": 1000, "B": 333}, {"M": 70}),
                (programs.cosine, "f4 B T D, f4 B T D", {"B": 59, "T": 1013, "D": 777}, {"B": 2, "T": 9}),
                (programs.causal_softmax, "f4 B T T", {"B": 47, "T": 1237}, {"B": 2, "T": 301}),
                (programs.unsharp, "f4 H W", {"H": 6007, "W": 9004}, {"H": 150, "W": 300}),
                (programs.channel_variance, "f4 N C H H", {"N": 61, "C": 37, "H": 113}, {"N": 3, "C": 5}),
                (programs.cross_entropy, "f4 M N, f4 M N", {"M": 1021, "N": 50257}, {"M": 3}),
                (programs.roughness, "f4 B T 5", {"B": 211, "T": 44101}, {"B": 3}),
            )
        ),
    )
}


def run(workloads: Sequence[Workload], small: bool) -> None:
    for symbolic, sizes in (False, "fixed"), (True, "symbolic"):
        rows = (counted(workload, small, symbolic) for workload in workloads)
        print_table(f"Reductions, layouts and pipelines at {sizes} sizes, counted on the simulator", rows)


def counted(workload: Workload, small: bool, symbolic: bool = False) -> Row:
    inputs = workload.inputs(small=True)
    workload.checker(inputs)[0]("the simulator", _jitted(workload, True, symbolic, "sim")(*inputs))

    operands = workload.blanks(small)
    seconds, module = timed(_jitted(workload, small, symbolic, "cuda").module, *operands)
    traffic = module.traffic(*operands, edge_blocks=EDGE_BLOCKS)
    return {
        "Workload": workload.name,
        "Launches": traffic.launches,
        **over_floor(module, traffic, operands),
        "Bank conflicts": traffic.bank_conflicts,
        **registers(module),
        "Extra memory, MB": traffic.temporary_bytes / 1e6,
        "To source, s": seconds,
    }


def contest(workload: Workload, gpu: Gpu, small: bool) -> Contest:
    inputs = workload.inputs(small)
    check, floor = workload.checker(inputs)
    ours = {
        OURS: lambda: returning(gpu, _jitted(workload, small, False, "cuda"), inputs),
        "symbolic": lambda: returning(gpu, _jitted(workload, small, True, "cuda"), inputs),
    }
    others = peers.entrants(workload.function.__name__, inputs) if workload.has_peers else {}
    return Contest(floor, check, ours | others)


def _jitted(workload: Workload, small: bool, symbolic: bool, target: str) -> Any:
    """Having seen other sizes first, `jit` makes a symbol of each named extent."""
    jitted = ps.jit(workload.function, target=target)
    if symbolic:
        jitted.module(*workload.blanks(small, longer=16))
    return jitted
