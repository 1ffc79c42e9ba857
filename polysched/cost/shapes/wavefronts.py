"""The time of a wavefront of tiles: a launch for each diagonal of tiles, and a barrier for each diagonal of a tile.

Large tiles take fewer launches. Small ones reach more multiprocessors, and leave less of a thin nest empty.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from polysched.cost import gpu_time
from polysched.cost.gpu_time import BARRIER_CYCLES, DEPENDENT_CYCLES, MEMORY_CYCLES, NEAR_CYCLES, Demand
from polysched.cost.integers import ceil_div
from polysched.cost.operations import Operations
from polysched.model.device import Device


@dataclass(frozen=True)
class Wavefront:
    """So many `problems` have axes of these `extents`. Each point does some `work`, with so many `accesses`."""

    problems: int
    extents: Sequence[int]
    work: Operations
    accesses: int

    def seconds(self, shape: Sequence[int], weights: Sequence[int], tile_bytes: int, device: Device) -> float:
        """A step along an axis moves a tile on by so many `weights` of diagonals. A tile copies `tile_bytes`."""
        counts = [ceil_div(extent, size) for extent, size in zip(self.extents, shape, strict=True)]
        launches = 1 + sum((count - 1) * weight for count, weight in zip(counts, weights, strict=True))
        tiles, threads = self.problems * prod(counts), prod(shape[:-1])
        diagonals = sum(map(min, self.extents, shape)) - len(shape) + 1
        tile_cycles = MEMORY_CYCLES + diagonals * (NEAR_CYCLES + self.work.depth * DEPENDENT_CYCLES + BARRIER_CYCLES)

        warps = ceil_div(threads, device.warp_size)
        turns = tiles * warps * diagonals
        demand = Demand(
            instructions=turns * (self.work.instructions + self.accesses),
            doubles=turns * self.work.doubles,
            requests=turns * self.accesses,
            cache_bytes=tiles * tile_bytes,
            warp_cycles=tiles * warps * tile_cycles,
            path_cycles=launches * tile_cycles,
            blocks=tiles,
        )
        resident = gpu_time.resident_blocks(device, threads, 1, tile_bytes) * warps
        at_work = min(tiles / launches, device.multiprocessors)
        running = gpu_time.time_of(demand, device, resident, at_work).seconds
        return launches * gpu_time.launch_seconds(device, launches) + running
