"""Plain NumPy functions whose speed is that of memory: what their kernels move and, on a GPU, how long they take."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import polysched as ps
from benchmarks import peers
from benchmarks.contest import OURS, Check, Contest, WrongResult, returning
from benchmarks.counts import over_floor, registers
from benchmarks.floors import Floor
from benchmarks.gpu import Gpu
from benchmarks.reporting import Row, print_table, timed


def copy(x):
    return x + 1


def bias_gelu(x, bias):
    v = x + bias
    return 0.5 * v * (1 + np.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v**3)))


def dequantize(codes, scale):
    return codes.astype(np.float16) * scale


@dataclass(frozen=True)
class Workload:
    """The result has the shape of the first operand and the dtype of the last."""

    function: Callable[..., Any]
    operands: tuple[tuple[type, tuple[int, ...]], ...]
    variant: str = ""

    @property
    def name(self) -> str:
        return self.function.__name__ + self.variant

    def blanks(self, small: bool) -> list[np.ndarray]:
        """Zeros, which take no memory until they are touched. Small ones keep the length of a row."""
        return [
            np.zeros([*(min(n, 3) for n in shape[:-1]), shape[-1]] if small else shape, dtype)
            for dtype, shape in self.operands
        ]

    def inputs(self, small: bool) -> list[np.ndarray]:
        random = np.random.default_rng(0)
        return [
            random.integers(-128, 128, x.shape, x.dtype)
            if x.dtype == np.int8
            else random.standard_normal(x.shape, np.float32).astype(x.dtype)
            for x in self.blanks(small)
        ]

    def floor(self, small: bool) -> Floor:
        operands = self.blanks(small)
        return Floor(sum(x.nbytes for x in operands) + operands[0].size * operands[-1].itemsize)

    def checker(self, inputs: Sequence[np.ndarray]) -> Check:
        """The reference is NumPy's, one precision up."""
        dtype = inputs[-1].dtype
        expected = self.function(*(x.astype(f"f{2 * dtype.itemsize}") for x in inputs))
        tolerance = 16 * float(np.finfo(dtype).eps)

        def check(who: str, found: np.ndarray) -> None:
            if (found.dtype, found.shape) != (dtype, expected.shape) or not np.allclose(
                found, expected, *[tolerance] * 2
            ):
                raise WrongResult(who, self.name)

        return check


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(copy, ((np.float32, (8192, 8192)),)),
        Workload(bias_gelu, ((np.float32, (8192, 8192)), (np.float32, (8192,)))),
        Workload(bias_gelu, ((np.float16, (128, 1000, 1001)), (np.float16, (1001,))), "_ragged"),
        Workload(dequantize, ((np.int8, (16384, 8191)), (np.float16, (16384, 1)))),
    )
}

# Blocks simulated at each end of a grid. Those between are counted as the first ones are.
EDGE_BLOCKS = 16


def run(workloads: Sequence[Workload], small: bool) -> None:
    print_table("Elementwise kernels, counted on the simulator", (counted(w, small) for w in workloads))


def counted(workload: Workload, small: bool) -> Row:
    inputs = workload.inputs(small=True)
    workload.checker(inputs)("the simulator", ps.jit(workload.function, target="sim")(*inputs))

    operands = workload.blanks(small)
    seconds, module = timed(ps.jit(workload.function, target="cuda").module, *operands)
    traffic = module.traffic(*operands, edge_blocks=EDGE_BLOCKS)
    return {
        "Workload": workload.name,
        "Launches": traffic.launches,
        **over_floor(module, traffic, operands),
        "Loads, MB by width": _by_width(traffic.load_widths),
        "Stores, MB by width": _by_width(traffic.store_widths),
        **registers(module),
        "Extra memory, MB": traffic.temporary_bytes / 1e6,
        "To source, s": seconds,
    }


def contest(workload: Workload, gpu: Gpu, small: bool) -> Contest:
    inputs, function = workload.inputs(small), workload.function
    ours = {OURS: lambda: returning(gpu, ps.jit(function, target="cuda"), inputs)}
    return Contest(workload.floor(small), workload.checker(inputs), ours | peers.entrants(function.__name__, inputs))


def _by_width(accesses: Mapping[int, int]) -> str:
    """Widest first, leaving out tails that come to under a thousandth of the bytes."""
    moved = {width: width * count for width, count in sorted(accesses.items(), reverse=True)}
    return ", ".join(f"{width} B: {n / 1e6:.3g}" for width, n in moved.items() if 1000 * n > sum(moved.values()))
