"""Contractions: what their kernels and inner loops are made of and, on a GPU, how long they take."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import ml_dtypes
import numpy as np

import polysched as ps
from benchmarks import peers
from benchmarks import product_programs as programs
from benchmarks.contest import OURS, Check, Contest, WrongResult, returning
from benchmarks.counts import registers
from benchmarks.floors import HALF_PRODUCTS_PER_SECOND, OPERATIONS_PER_SECOND, Floor
from benchmarks.gpu import Gpu
from benchmarks.machine_code import KINDS, disassembled, inner_loop
from benchmarks.reporting import Row, print_table, timed
from polysched.runtime.cuda.nvrtc import compile_source

# Blocks simulated at each end of a grid. Those between are counted as the first ones are.
EDGE_BLOCKS = 1
# The reference takes so many rows at a time, or NumPy would store all of a broadcast.
SLAB = 16


@dataclass(frozen=True)
class Workload:
    """`operands` gives each its extents, which are numbers or names in `sizes`. `small` shrinks some.

    There is a term for each combination of the `terms`, and one takes so many `instructions`.
    """

    name: str
    function: Callable[..., Any]
    operands: str
    terms: str
    sizes: Mapping[str, int]
    small: Mapping[str, int]
    dtype: Any = np.float32
    instructions: int = 1
    tensor_cores: str | None = None

    def extents(self, names: str, small: bool) -> list[int]:
        sizes = {**self.sizes, **(self.small if small else {})}
        return [sizes.get(name) or int(name) for name in names.split()]

    def blanks(self, small: bool) -> list[np.ndarray]:
        """Zeros, which take no memory until they are touched."""
        return [np.zeros(self.extents(names, small), self.dtype) for names in self.operands.split(",")]

    def inputs(self, small: bool) -> list[np.ndarray]:
        random = np.random.default_rng(0)
        return [random.standard_normal(x.shape, np.float32).astype(x.dtype) for x in self.blanks(small)]

    def floor(self, small: bool, result: np.ndarray) -> Floor:
        moved = sum(x.nbytes for x in self.blanks(small)) + result.nbytes
        rate = OPERATIONS_PER_SECOND if self.dtype == np.float32 else HALF_PRODUCTS_PER_SECOND
        return Floor(moved, self.instructions * prod(self.extents(self.terms, small)), rate)

    def checker(self, inputs: Sequence[np.ndarray]) -> tuple[Check, np.ndarray]:
        """The check of a result, and NumPy's result, which is computed in double precision.

        A sum may cancel, so errors are measured against the largest element. TF32 does not pass for float32.
        """
        first, *others = (x.astype(np.float64) for x in inputs)
        slabs = np.split(first, range(SLAB, len(first), SLAB)) if self.instructions > 1 else [first]
        expected = np.concatenate([self.function(slab, *others) for slab in slabs])
        tolerance = (256 if self.dtype == np.float32 else 2) * float(ml_dtypes.finfo(self.dtype).eps)

        def check(who: str, found: np.ndarray) -> None:
            alike = (found.dtype, found.shape) == (np.dtype(self.dtype), expected.shape)
            if not alike or not np.allclose(found.astype(np.float64), expected, 0, tolerance * np.abs(expected).max()):
                raise WrongResult(who, self.name)

        return check, expected.astype(self.dtype)


_MATRICES = programs.product, "M K, K N", "M N K"
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("sgemm", programs.product, "N N, N N", "N N N", {"N": 4096}, {"N": 128}),
        Workload("min_plus", programs.min_plus, "N N, N N", "N N N", {"N": 2048}, {"N": 64}, instructions=2),
        Workload(
            "linear_relu", programs.linear_relu, "N N, N N, N", "N N N", {"N": 4096}, {"N": 64}, ml_dtypes.bfloat16
        ),
        Workload("ragged", *_MATRICES, {"M": 4095, "N": 4097, "K": 4093}, {"M": 63, "N": 65, "K": 61}),
        Workload("batched", programs.product, "B N N, B N N", "B N N N", {"B": 128, "N": 512}, {"B": 3, "N": 32}),
        Workload("skinny", *_MATRICES, {"M": 64, "N": 64, "K": 1 << 20}, {"K": 1024}),
        Workload(
            "convolution",
            programs.convolution,
            "N C H H, K C 3 3",
            "N K H H C 3 3",
            {"N": 32, "C": 128, "H": 56, "K": 128},
            {"N": 2, "C": 4, "H": 6, "K": 16},
        ),
    )
}


def run(workloads: Sequence[Workload], small: bool) -> None:
    print_table("Contractions, counted on the simulator", (counted(workload, small) for workload in workloads))


def counted(workload: Workload, small: bool) -> Row:
    """The instructions are those of one trip of the inner loop."""
    inputs = workload.inputs(small=True)
    workload.checker(inputs)[0]("the simulator", ps.jit(workload.function, target="sim")(*inputs))

    operands = workload.blanks(small)
    seconds, module = timed(ps.jit(workload.function, target="cuda").module, *operands)
    traffic = module.traffic(*operands, edge_blocks=EDGE_BLOCKS)
    mix = inner_loop(disassembled(compile_source(module.source, module.executable.device.architecture).cubin))
    return {
        "Workload": workload.name,
        "H100 floor, µs": workload.floor(small, traffic.result).microseconds,
        "Launches": traffic.launches,
        **registers(module),
        "Bank conflicts": traffic.bank_conflicts,
        "Extra memory, MB": traffic.temporary_bytes / 1e6,
        "To source, s": seconds,
        **{kind.capitalize(): mix[kind] for kind in (*KINDS, "other")},
        "Arithmetic share": mix["arithmetic"] / max(mix.total(), 1),
    }


def contest(workload: Workload, gpu: Gpu, small: bool) -> Contest:
    inputs, function = workload.inputs(small), workload.function
    check, expected = workload.checker(inputs)
    jitted = ps.jit(function, target="cuda", tensor_cores=workload.tensor_cores)
    entrants = {OURS: lambda: returning(gpu, jitted, inputs), **peers.entrants(function.__name__, inputs)}
    return Contest(workload.floor(small, expected), check, entrants)
