"""The time of a kernel that has not been generated yet, from the extents of its grid.

It fills in the same `Demand` as the estimate of lowered code does, for threads that all do this:

    for trip in range(trips):
        load, wait for all of those loads, compute
    exchange results with other threads
"""

from dataclasses import dataclass

from polysched.cost import gpu_time
from polysched.cost.gpu_time import Demand
from polysched.cost.integers import ceil_div
from polysched.model.device import Device


@dataclass(frozen=True)
class ThreadGrid:
    """So many `blocks` of `threads` move `nbytes` in all, and ask the second cache for `reread_bytes` beyond those.

    A thread does so many `instructions` in each of its `trips`, and waits for so many `exchanges` in all, which are
    shuffles and barriers. Its data takes so many `words` of registers.
    """

    blocks: int
    threads: int
    nbytes: float
    instructions: float
    trips: float = 1
    exchanges: float = 0
    words: int = 0
    reread_bytes: float = 0

    def seconds(self, device: Device) -> float:
        is_cached = self.nbytes <= gpu_time.cached_bytes(device)
        wait = gpu_time.NEAR_CYCLES + (gpu_time.CACHE_CYCLES if is_cached else gpu_time.MEMORY_CYCLES)
        each_trip = self.instructions + gpu_time.LOOP_INSTRUCTIONS * (self.trips > 1)
        instructions = gpu_time.OPENING_INSTRUCTIONS + self.trips * each_trip + 2 * self.exchanges
        cycles = self.trips * wait + instructions * gpu_time.ISSUE_CYCLES + self.exchanges * gpu_time.NEAR_CYCLES

        blocks, warps_a_block = max(self.blocks, 1), ceil_div(self.threads, device.warp_size)
        demand = Demand(
            instructions=blocks * warps_a_block * instructions,
            cache_bytes=self.nbytes + self.reread_bytes,
            memory_bytes=0 if is_cached else self.nbytes,
            warp_cycles=blocks * warps_a_block * cycles,
            path_cycles=cycles,
            blocks=blocks,
        )
        resident = gpu_time.resident_blocks(device, self.threads, gpu_time.PLAIN_REGISTERS + self.words)
        at_work = gpu_time.multiprocessors_at_work(device, blocks)
        time = gpu_time.time_of(demand, device, resident * warps_a_block, at_work)
        return gpu_time.launch_seconds(device, 1) + time.seconds
