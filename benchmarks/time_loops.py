"""Stencils in time and wavefronts, beside their untiled schedules and, on a GPU, their peers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

import polysched as ps
from benchmarks import time_peers
from benchmarks import time_programs as programs
from benchmarks.contest import OURS, Contest, WrongResult, updating
from benchmarks.counts import registers
from benchmarks.gpu import Gpu
from benchmarks.machine_code import disassembled, load_to_use
from benchmarks.reporting import Row, print_table, timed
from benchmarks.turns import turn_on_gpu
from polysched.analysis.spans import loop_spans
from polysched.passes.rewrites.shared.producers import operations
from polysched.runtime.call_plan import CallPlan
from polysched.runtime.cuda.nvrtc import compile_source

# Blocks simulated at each end of a stencil's grid. Those between are counted as the first ones are.
EDGE_BLOCKS = 8


def _by_sweeps(schedule: ps.Schedule) -> ps.Schedule:
    return schedule.map_elementwise(block=[8, 128], thread=[2, 128], step=[1, 1])


def _by_diagonals(schedule: ps.Schedule) -> ps.Schedule:
    return schedule.skew("j", by="i").reorder("j", "i").map_elementwise(block=256, thread=256, step=1)


def _by_pivots(schedule: ps.Schedule) -> ps.Schedule:
    return schedule.snapshot("k").map_elementwise(block=[8, 32], thread=[8, 32], step=[1, 1])


@dataclass(frozen=True)
class Workload:
    """The function takes arrays of the `shapes` for a size, then its `steps`, if it has any.

    A stencil's untiled step moves its grid `words` times, if each sweep reads each of its operands once. Anything else
    is counted in full, at the size `counted`.
    """

    function: Callable[..., None]
    dtype: str
    shapes: Callable[[int], list[tuple[int, ...]]]
    size: int
    small: int
    untiled: Callable[[ps.Schedule], ps.Schedule]
    steps: int = 0
    words: int = 0
    counted: int = 0

    @property
    def name(self) -> str:
        return self.function.__name__

    def extent(self, small: bool) -> int:
        return self.small if small else self.size

    def blanks(self, size: int) -> list[Any]:
        """Zeros, which take no memory until they are touched."""
        return [np.zeros(shape, self.dtype) for shape in self.shapes(size)] + [self.steps] * bool(self.steps)

    def inputs(self, size: int) -> list[Any]:
        """Four letters, or floats that as velocities keep a wave stable."""
        random, arguments = np.random.default_rng(0), self.blanks(size)
        for x in _arrays(arguments):
            x[...] = (
                random.integers(0, 4, x.shape, x.dtype) if x.dtype.kind == "i" else random.random(x.shape, "f4") / 4
            )
        return arguments

    def schedule(self, size: int, *, tiled: bool) -> ps.Schedule:
        program = ps.trace(self.function, *self.blanks(size))
        return program.auto() if tiled else self.untiled(program.schedule())

    def check(self, who: str, found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> None:
        """Errors are measured against the largest element."""
        for ours, theirs in zip(found, expected, strict=True):
            tolerance = 0 if ours.dtype.kind == "i" else 1e-4 * np.abs(theirs).max()
            if ours.shape != theirs.shape or not np.allclose(ours, theirs, 0, tolerance):
                raise WrongResult(who, self.name)

    def check_small(self, target: str) -> None:
        """Compare both schedules with the function as Python runs it."""
        self.function(*(expected := self.inputs(self.small)))
        for tiled, who in (True, "polysched"), (False, "the untiled schedule"):
            self.schedule(self.small, tiled=tiled).compile(target=target)(*(found := self.inputs(self.small)))
            self.check(who, _arrays(found), _arrays(expected))


def _grids(count: int, rank: int = 2) -> Callable[[int], list[tuple[int, ...]]]:
    return lambda size: [(size,) * rank] * count


def _table(size: int) -> list[tuple[int, ...]]:
    return [(size,), (size,), (size + 1, size + 1)]


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(programs.jacobi2d, "f4", _grids(2), 8192, 140, _by_sweeps, steps=64, words=2),
        Workload(programs.heat3d, "f4", _grids(2, 3), 512, 40, _by_sweeps, steps=16, words=2),
        Workload(programs.fdtd2d, "f4", _grids(3), 8192, 140, _by_sweeps, steps=64, words=10),
        Workload(programs.acoustic2d, "f4", _grids(3), 8192, 140, _by_sweeps, steps=64, words=4),
        Workload(programs.edit_distance, "i4", _table, 8192, 140, _by_diagonals, counted=1024),
        Workload(programs.floyd_by_loops, "f4", _grids(1), 2048, 24, _by_pivots, counted=128),
        Workload(programs.floyd_by_slices, "f4", _grids(1), 2048, 24, _by_pivots, counted=128),
    )
}


def run(workloads: Sequence[Workload], small: bool) -> None:
    for steps, title in (True, "Stencils in time"), (False, "Wavefronts and pivots"):
        if chosen := [workload for workload in workloads if bool(workload.steps) == steps]:
            print_table(f"{title}, counted on the simulator", (counted(workload, small) for workload in chosen))


def counted(workload: Workload, small: bool) -> Row:
    workload.check_small("sim")
    size = workload.extent(small)

    def to_source() -> tuple[ps.Schedule, ps.Module]:
        schedule = workload.schedule(size, tiled=True)
        return schedule, schedule.compile(target="cuda")

    seconds, (tiled, module) = timed(to_source)
    untiled, arguments = workload.schedule(size, tiled=False), workload.blanks(size)
    plan = CallPlan(module.executable, arguments)
    if workload.steps:
        moved = module.traffic(*arguments, edge_blocks=EDGE_BLOCKS).global_bytes
        figures = {
            "Moved, GB": moved / 1e9,
            "Bytes over untiled": moved / (workload.steps * workload.words * arguments[0].nbytes),
            "Work over untiled": _work(tiled) / _work(untiled),
            "Load to use": load_to_use(disassembled(compile_source(module.source, tiled.device.architecture).cubin))
            or "",
        }
    else:
        figures = _in_full(workload, workload.small if small else workload.counted)
    return {
        "Workload": workload.name,
        "Launches": len(plan.launches),
        "Untiled launches": len(CallPlan(untiled.compile(target="cuda").executable, arguments).launches),
        **figures,
        **registers(module),
        "Extra memory, MB": sum(allocation.nbytes for allocation in plan.allocations) / 1e6,
        "To source, s": seconds,
    }


def contest(workload: Workload, gpu: Gpu, small: bool) -> Contest:
    """Python would take minutes at full size, so there the untiled schedule is the reference."""
    workload.check_small("cuda")
    size = workload.extent(small)
    inputs = workload.inputs(size)
    untiled = workload.schedule(size, tiled=False).compile(target="cuda")
    reference = updating(gpu, untiled, inputs)
    with turn_on_gpu():
        expected = reference.fetch(reference.call())
    ours = {
        OURS: lambda: updating(gpu, ps.jit(workload.function, target="cuda"), inputs),
        "untiled": lambda: updating(gpu, untiled, inputs),
    }
    others = time_peers.entrants(workload.name, _arrays(inputs), workload.steps) if workload.steps else {}
    return Contest(None, lambda who, found: workload.check(who, found, expected), ours | others)


def _arrays(arguments: Sequence[Any]) -> list[Any]:
    return [x for x in arguments if not isinstance(x, int)]


def _in_full(workload: Workload, size: int) -> Row:
    modules = (workload.schedule(size, tiled=tiled).compile(target="sim") for tiled in (True, False))
    ours, untiled = (module.traffic(*workload.inputs(size)) for module in modules)
    return {
        "Counted at": size,
        "Bytes over untiled": ours.global_bytes / untiled.global_bytes,
        "Sectors over untiled": ours.transactions / untiled.transactions,
        "Bank conflicts": ours.bank_conflicts,
    }


def _work(schedule: ps.Schedule) -> int:
    """The arithmetic operations in every turn of every loop, be it in a halo or past the edge of the grid."""
    state = schedule._state
    return sum(
        operations(state.statements[place.leaf.statement].body)
        * prod(span.extent.evaluate(state.sizes.complete({})) for x in place.loops for span in loop_spans(state, x))
        for place in state.places
    )
