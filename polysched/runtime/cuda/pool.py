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

# The streams, besides the default one, that may still read a block after its array is dropped. None if not known.
Readers = frozenset[int] | None

_SMALLEST = 512
_NO_READERS: Readers = frozenset()
# So many sets of streams may each keep spare blocks of one size.
_MOST_READERS = 4

_T = TypeVar("_T")


class Lease(int):
    """The address of a block, which goes back to its pool when this is dropped."""

    free_list: list[int]

    def __del__(self) -> None:
        self.free_list.append(int(self))


class Pool:
    """It serves work on the default stream, so a block is free as soon as its last use is queued.

    The context must be current in each method.
    """

    def __init__(self) -> None:
        # The spare blocks, by their size and by their last readers.
        self._spare: defaultdict[int, dict[Readers, list[int]]] = defaultdict(dict)

    def lease(self, nbytes: int, subject: str, readers: Readers = _NO_READERS) -> Lease:
        """At least `nbytes`, aligned to 256. Before a use, the default stream has to wait for the `readers`."""
        # Sizes go up in steps of at most a sixteenth, so that similar requests share blocks.
        step = max(1 << nbytes.bit_length() >> 5, _SMALLEST)
        size = -(-nbytes // step) * step or step
        spare = self._spare[size]
        free_list = spare.setdefault(readers, [])
        block = _take(free_list) if readers is not None else 0
        lease = Lease(block or self._any_spare(spare) or self.with_room(lambda: _allocate(size), size, subject))
        lease.free_list = free_list
        return lease

    def _any_spare(self, spare: dict[Readers, list[int]]) -> int:
        """A block that no stream may still read, or 0. It waits for the GPU only to keep the pool from growing."""
        free = spare.setdefault(_NO_READERS, [])
        being_read = [blocks for readers, blocks in list(spare.items()) if blocks and readers != _NO_READERS]
        if not free and (spare.get(None) or len(being_read) > _MOST_READERS):
            returned = [block for blocks in being_read for block in _taken(blocks)]  # Only those from before the wait.
            call("cuCtxSynchronize")
            free.extend(returned)
        return _take(free)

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
        lists = [blocks for by_readers in list(self._spare.values()) for blocks in list(by_readers.values())]
        spare = [block for blocks in lists for block in _taken(blocks)]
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


def _take(blocks: list[int]) -> int:
    """The last one, or 0. Other threads may add or take some meanwhile."""
    try:
        return blocks.pop()
    except IndexError:
        return 0


def _taken(blocks: list[int]) -> Iterator[int]:
    return iter(lambda: _take(blocks), 0)
