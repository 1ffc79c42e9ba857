"""Device memory that is used again, since the driver's own allocation and release both wait for the GPU.

PyCUDA's `DeviceMemoryPool` holds its context alive, and aborts the process if a block comes back while no context is
current, which is the usual state between two of our calls. Here a block comes back without the driver.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TypeVar

from polysched.errors import DeviceLimit
from polysched.runtime.cuda.driver import OUT_OF_MEMORY, DriverError, bindings, call

_SMALLEST = 512

_T = TypeVar("_T")


class Lease(int):
    """The address of a block, which goes back to its pool when this is dropped."""

    home: list[int]

    def __del__(self) -> None:
        self.home.append(int(self))


class Pool:
    """It serves work on the default stream, so a block is free as soon as its last use is queued.

    The context must be current in each method.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[int]] = defaultdict(list)
        self._returned: defaultdict[int, list[int]] = defaultdict(list)

    def lease(self, nbytes: int, subject: str, lent: bool = False) -> Lease:
        """At least `nbytes`, aligned to 256.

        A block that is `lent` may be used on other streams, so it is used again only after a wait for them all.
        """
        # Sizes go up in steps of at most a sixteenth, so that similar requests share blocks.
        step = max(1 << nbytes.bit_length() >> 5, _SMALLEST)
        size = -(-nbytes // step) * step or step
        home = self._free[size]
        if not home and self._returned[size]:
            returned = list(_taken(self._returned[size]))  # Only those that came back before the wait.
            call("cuCtxSynchronize")
            home.extend(returned)
        lease = Lease(next(_taken(home), 0) or self.with_room(lambda: _allocate(size), size, subject))
        lease.home = self._returned[size] if lent else home
        return lease

    def with_room(self, allocate: Callable[[], _T], nbytes: int, subject: str) -> _T:
        """What `allocate` gives. If it raises `MemoryError`, the spare blocks make way and it is tried again."""
        try:
            return allocate()
        except MemoryError:
            gc.collect()
            self.release()
        try:
            return allocate()
        except MemoryError:
            _, free, _ = bindings().cuMemGetInfo()
            raise DeviceLimit(subject, "bytes of free memory", nbytes, free) from None

    def release(self) -> None:
        """Give the driver every block that is not in use."""
        spare = [block for blocks in [*self._free.values(), *self._returned.values()] for block in _taken(blocks)]
        if spare:
            call("cuCtxSynchronize")  # Their last uses may still be queued.
        for block in spare:
            call("cuMemFree", block)


def _allocate(nbytes: int) -> int:
    try:
        return int(call("cuMemAlloc", nbytes))
    except DriverError as error:
        if error.status == OUT_OF_MEMORY:
            raise MemoryError from error
        raise


def _taken(blocks: list[int]) -> Iterator[int]:
    """Empties a list that other threads may add to or take from meanwhile."""
    while True:
        try:
            yield blocks.pop()
        except IndexError:
            return
