"""Device memory that is used again, since the driver's own allocation and release both wait for the GPU.

PyCUDA's `DeviceMemoryPool` aborts the process if a block comes back while no context is current, which is the usual
state between two of our calls. Here a block comes back without the driver.
"""

import gc
from collections import defaultdict
from contextlib import suppress
from typing import Any

from polysched.errors import DeviceLimit

_SMALLEST = 512


class Lease(int):
    """The address of a block, which goes back to its pool when this is dropped. A GPUArray holds it as `gpudata`."""

    block: tuple[object, int]
    home: list[tuple[object, int]]

    def __del__(self) -> None:
        self.home.append(self.block)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)  # A copy must not give the block back a second time.


class Pool:
    """Every launch and copy goes to the default stream, so a block is free as soon as its last use is queued."""

    def __init__(self, driver: Any) -> None:
        self._driver = driver
        self._free: defaultdict[int, list[tuple[object, int]]] = defaultdict(list)
        self._returned: defaultdict[int, list[tuple[object, int]]] = defaultdict(list)

    def lease(self, nbytes: int, subject: str, lent: bool = False) -> Lease:
        """At least `nbytes`, aligned to 256. The context must be current.

        A block that is `lent` may be used on other streams, so it is used again only after a wait for them all.
        """
        # Sizes go up in steps of at most a sixteenth, so that similar requests share blocks.
        step = max(1 << nbytes.bit_length() >> 5, _SMALLEST)
        size = -(-nbytes // step) * step or step
        home = self._free[size]
        if not home and self._returned[size]:
            self._reclaim(size)
        try:
            block = home.pop()
        except IndexError:
            allocation = self._allocate(size, subject)
            block = allocation, int(allocation)
        lease = Lease(block[1])
        lease.block, lease.home = block, self._returned[size] if lent else home
        return lease

    def release(self) -> None:
        """Give the driver every block that is not in use. The context must be current."""
        for blocks in [*self._free.values(), *self._returned.values()]:
            blocks.clear()

    def _reclaim(self, size: int) -> None:
        """Only the blocks that came back before the wait. Other threads may add or take some meanwhile."""
        blocks = []
        with suppress(IndexError):
            while True:
                blocks.append(self._returned[size].pop())
        self._driver.Context.synchronize()
        self._free[size].extend(blocks)

    def _allocate(self, size: int, subject: str) -> Any:
        try:
            return self._driver.mem_alloc(size)
        except self._driver.MemoryError:
            gc.collect()
            self.release()
        try:
            return self._driver.mem_alloc(size)
        except self._driver.MemoryError:
            raise DeviceLimit(subject, "bytes of free memory", size, self._driver.mem_get_info()[0]) from None
