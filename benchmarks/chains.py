"""A product and the reductions that read it: what their kernels are made of and, on a GPU, how long they take."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import polysched as ps
from benchmarks import chain_peers
from benchmarks import chain_programs as programs
from benchmarks.contest import OURS, Check, Contest, WrongResult, returning
from benchmarks.counts import registers
from benchmarks.floors import HALF_PRODUCTS_PER_SECOND, OPERATIONS_PER_SECOND, Floor
from benchmarks.gpu import Gpu
from benchmarks.machine_code import disassembled, inner_loop
from benchmarks.reporting import Row, print_table, timed
from polysched.runtime.cuda.nvrtc import compile_source

H100 = ps.Device(architecture=90, multiprocessors=132)
# Blocks simulated at each end of a grid. Those between are counted as the first ones are.
EDGE_BLOCKS = 1
# Of the largest element. The plain peers round each score to float16.
TOLERANCES = {np.dtype(np.float16): 1e-2, np.dtype(np.float32): 1e-4}
KINDS = {
    "tensor": ("HMMA", "HGMMA"),
    "arithmetic": ("FFMA", "FADD", "FMUL", "FMNMX", "FSEL", "FSETP", "MUFU", "F2FP", "HADD2", "HMUL2", "HFMA2"),
    "shuffles": ("SHFL",),
    "shared loads": ("LDS", "LDSM"),
    "shared stores": ("STS",),
    "global loads": ("LDG", "LDGSTS", "UTMALDG"),
    "barriers": ("BAR",),
}

Inputs = Sequence[np.ndarray]
# The part of the result that is checked, and what it should be.
Reference = Callable[[Callable[..., Any], Inputs], tuple[Any, np.ndarray]]


def _last_head(function: Callable[..., Any], inputs: Inputs) -> tuple[Any, np.ndarray]:
    part = np.s_[-1:, -1:]
    return part, function(*((x[part] if x.ndim == 4 else x).astype(np.float64) for x in inputs))


def _some_rows(function: Callable[..., Any], inputs: Inputs) -> tuple[Any, np.ndarray]:
    first, *others = (x.astype(np.float64) for x in inputs)
    part = np.s_[:: len(first) // 200 | 1]
    return part, function(first[part], *others)


def _means_of_clusters(_: Callable[..., Any], inputs: Inputs) -> tuple[Any, np.ndarray]:
    """`_near` has put each point beside the centre of its own number."""
    points, centres = inputs
    return ..., np.stack([points[n :: len(centres)].mean(axis=0, dtype=np.float64) for n in range(len(centres))])


def _normal(*inputs: np.ndarray) -> Inputs:
    return inputs


def _near(noise: np.ndarray, points: np.ndarray) -> Inputs:
    """Each row lies close to one of the `points`, so that rounding cannot change which is the nearest."""
    return points[np.arange(len(noise)) % len(points)] + noise / 16, points


def _small_weights(x: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> Inputs:
    return x, weights / np.float32(x.shape[1] ** 0.5), bias


@dataclass(frozen=True)
class Workload:
    """`operands` gives each its extents, which are names in `sizes`. `small` shrinks some.

    `instructions` counts the multiply-adds that no schedule can skip, from the sizes. `shape` makes the inputs from
    normal numbers.
    """

    function: Callable[..., Any]
    operands: str
    sizes: Mapping[str, int]
    small: Mapping[str, int]
    instructions: Callable[..., float]
    dtype: Any = np.float32
    reference: Reference = _some_rows
    shape: Callable[..., Inputs] = _normal
    suffix: str = ""

    @property
    def name(self) -> str:
        return self.function.__name__ + self.suffix

    def _sizes(self, small: bool) -> dict[str, int]:
        return {**self.sizes, **(self.small if small else {})}

    def blanks(self, small: bool) -> list[np.ndarray]:
        """Zeros, which take no memory until they are touched."""
        sizes = self._sizes(small)
        return [np.zeros([sizes[name] for name in names.split()], self.dtype) for names in self.operands.split(",")]

    def inputs(self, small: bool) -> Inputs:
        random = np.random.default_rng(0)
        return self.shape(*(random.standard_normal(x.shape, np.float32).astype(x.dtype) for x in self.blanks(small)))

    def floor(self, small: bool) -> Floor:
        """Only attention's result is large, and it has the shape of the queries."""
        operands = self.blanks(small)
        moved = sum(x.nbytes for x in operands) + operands[0].nbytes * (operands[0].ndim == 4)
        rate = OPERATIONS_PER_SECOND if self.dtype == np.float32 else HALF_PRODUCTS_PER_SECOND
        return Floor(moved, round(self.instructions(**self._sizes(small))), rate)

    def checker(self, inputs: Inputs) -> Check:
        """A part of the result is compared with NumPy's in double precision. Indices must be the same."""
        part, expected = self.reference(self.function, inputs)
        tolerance = TOLERANCES[np.dtype(self.dtype)] * np.abs(expected).max() if expected.dtype.kind == "f" else 0

        def check(who: str, found: np.ndarray) -> None:
            alike = found[part].shape == expected.shape and np.allclose(found[part], expected, 0, tolerance)
            if not alike or not np.isfinite(found).all():
                raise WrongResult(who, self.name)

        return check


def _attention(function: Callable[..., Any], keys: Callable[[int], float] = float, more: str = "") -> Workload:
    """`keys` says how many of a sequence a query sees, as a mean."""
    sizes, small = {"B": 4, "H": 16, "N": 4096, "D": 128}, {"B": 1, "H": 2, "N": 72, "D": 32}
    operands = ", ".join(["B H N D"] * 3) + more
    return Workload(
        function, operands, sizes, small, lambda B, H, N, D: 2 * B * H * N * keys(N) * D, np.float16, _last_head
    )


def _in_window(length: int) -> float:
    return np.minimum(np.arange(1, length + 1), programs.WINDOW).mean()


WORKLOADS = {
    workload.name: workload
    for workload in (
        _attention(programs.attention),
        _attention(programs.attention_causal, keys=lambda length: (length + 1) / 2),
        _attention(programs.attention_window, keys=_in_window),
        _attention(programs.attention_bias, more=", N N"),
        _attention(programs.attention_soft_cap),
        _attention(programs.attention_sigmoid),
        replace(_attention(programs.attention), dtype=np.float32, suffix="_float32"),
        Workload(
            programs.gqa_decode,
            "B H G D, B H N D, B H N D",
            {"B": 16, "H": 8, "G": 4, "N": 8192, "D": 128},
            {"B": 1, "H": 2, "N": 200, "D": 32},
            lambda B, H, G, N, D: 2 * B * H * G * N * D,
            np.float16,
            _last_head,
        ),
        Workload(
            programs.nearest,
            "M D, N D",
            {"M": 16384, "N": 65536, "D": 128},
            {"M": 70, "N": 150, "D": 16},
            lambda M, N, D: M * N * D,
            shape=_near,
        ),
        Workload(
            programs.kmeans_step,
            "M D, N D",
            {"M": 1_000_000, "N": 256, "D": 64},
            {"M": 200, "N": 20, "D": 16},
            lambda M, N, D: 2 * M * N * D,
            reference=_means_of_clusters,
            shape=_near,
        ),
        Workload(
            programs.kernel_sum,
            "M D, N D, N",
            {"M": 32768, "N": 32768, "D": 64},
            {"M": 70, "N": 150, "D": 16},
            lambda M, N, D: M * N * D,
        ),
        Workload(
            programs.log_partition,
            "M D, N D, N",
            {"M": 8192, "N": 50257, "D": 768},
            {"M": 70, "N": 150, "D": 16},
            lambda M, N, D: M * N * D,
            shape=_small_weights,
        ),
    )
}


def run(workloads: Sequence[Workload], small: bool) -> None:
    rows = (counted(workload, small) for workload in workloads)
    print_table("Chains for an H100, counted on the simulator", rows, first_width=18)


def counted(workload: Workload, small: bool) -> Row:
    """The bytes are those that blocks ask for, before any cache. The instructions are one trip of the inner loop."""
    inputs = workload.inputs(small=True)
    workload.checker(inputs)("the simulator", ps.jit(workload.function, target="sim", device=H100)(*inputs))

    operands, floor = workload.blanks(small), workload.floor(small)
    seconds, module = timed(ps.jit(workload.function, target="cuda", device=H100).module, *operands)
    traffic = module.traffic(*operands, edge_blocks=EDGE_BLOCKS)
    mix = inner_loop(disassembled(compile_source(module.source, H100.architecture).cubin), KINDS)
    return {
        "Workload": workload.name,
        "H100 floor, µs": floor.microseconds,
        "Launches": traffic.launches,
        "Bytes over floor": traffic.global_bytes / floor.bytes,
        **registers(module),
        "Bank conflicts": traffic.bank_conflicts,
        "Extra memory, MB": traffic.temporary_bytes / 1e6,
        "To source, s": seconds,
        **{kind.capitalize(): mix[kind] for kind in (*KINDS, "other")},
    }


def contest(workload: Workload, gpu: Gpu, small: bool) -> Contest:
    inputs, jitted = workload.inputs(small), ps.jit(workload.function, target="cuda")
    peers = chain_peers.entrants(workload.function.__name__, inputs)
    entrants = {OURS: lambda: returning(gpu, jitted, inputs), **peers}
    return Contest(workload.floor(small), workload.checker(inputs), entrants)
