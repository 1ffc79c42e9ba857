"""The time of a substitution with a single right side, for each size of its tiles of pivots.

It has no contraction. One block takes the diagonal block of a tile, with a thread for each row, and then the device
takes the rows beyond it. Both load the matrix a slice of pivots at a time. Larger tiles take fewer launches, and send
more of the matrix through one multiprocessor.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from polysched.cost import gpu_time
from polysched.cost.gpu_time import BARRIER_CYCLES, DEPENDENT_CYCLES, MEMORY_CYCLES, NEAR_CYCLES, Demand
from polysched.cost.integers import ceil_div, floor_power
from polysched.cost.operations import Operations
from polysched.lower.gpu.memory.copies import UNROLLED_ROUNDS
from polysched.model.device import Device


@dataclass(frozen=True)
class Substitution:
    """So many `problems` have so many `pivots` each. A pivot updates up to `reach` rows, with terms of `term_bytes`.

    `statements` are what runs at one pivot, one after another.
    """

    problems: int
    pivots: int
    reach: int
    term_bytes: int
    statements: Sequence[Operations]

    def slice_length(self, rows: int, device: Device) -> int:
        """The pivots whose terms a thread has in flight at once, if shared memory holds those of so many `rows`."""
        fitting = device.shared_bytes // (rows * self.term_bytes)
        # The vectors take about the room of one pivot's terms for each statement.
        return min(floor_power(max(fitting - len(self.statements), 1)), UNROLLED_ROUNDS)

    def seconds(self, size: int, device: Device) -> float:
        """In tiles of `size` pivots."""
        launches = 2 * ceil_div(self.pivots, size) - 1
        launching = launches * gpu_time.launch_seconds(device, launches)
        return launching + self._diagonals(size, device) + self._panels(size, device)

    def _diagonals(self, size: int, device: Device) -> float:
        rows = min(size, self.reach)
        chain = sum(NEAR_CYCLES + one.depth * DEPENDENT_CYCLES + BARRIER_CYCLES for one in self.statements)
        cycles = self.pivots * (chain + MEMORY_CYCLES / self.slice_length(size, device))
        return self._time(self.problems, rows, rows, cycles, device)

    def _panels(self, size: int, device: Device) -> float:
        """As a mean, half of the rows that a pivot can reach are left."""
        rows = min(self.reach, max(self.pivots - size, 0) // 2)
        if not rows:
            return 0
        cycles = self.pivots * (DEPENDENT_CYCLES + MEMORY_CYCLES / self.slice_length(device.warp_size, device))
        return self._time(self.problems * ceil_div(rows, device.warp_size), device.warp_size, rows, cycles, device)

    def _time(self, blocks: int, threads: int, rows: int, cycles: float, device: Device) -> float:
        """Each pivot updates so many `rows` of each problem, and one block takes `cycles` for all pivots."""
        warps, terms = ceil_div(threads, device.warp_size), self.problems * self.pivots * rows
        # A term is stored to shared memory, and loaded with its pivot and its sum, which is stored again.
        requests = 5 * terms / device.warp_size
        demand = Demand(
            instructions=2 * requests,
            requests=requests,
            cache_bytes=terms * self.term_bytes,
            memory_bytes=terms * self.term_bytes,
            warp_cycles=blocks * warps * cycles,
            path_cycles=cycles,
        )
        resident = device.resident_threads // device.warp_size
        return gpu_time.time_of(demand, device, resident, gpu_time.multiprocessors_at_work(device, blocks)).seconds
