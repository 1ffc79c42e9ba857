"""Where the results and the temporaries of one call come from.

PyTorch's and CuPy's own allocators serve the calls that run on their streams. They know which stream uses a block,
share their spare memory with the rest of the program, and count it in their statistics. Our pool serves the others.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from polysched.arguments.buffers import Buffer, library_of
from polysched.model.dtypes import NAMES
from polysched.runtime.call_plan import Allocation
from polysched.runtime.cuda.driver import call
from polysched.runtime.cuda.pool import Pool
from polysched.runtime.cuda.streams import Streams

# NumPy works a dtype's name out each time that it is asked.
_NAMES = {dtype: dtype.name for dtype in NAMES}
_BYTE = np.dtype(np.uint8)


class PoolMemory:
    """For a call on the default stream. An address holds its block."""

    def __init__(self, pool: Pool, streams: Streams) -> None:
        self._pool, self._readers = pool, None if streams.hidden else frozenset(streams.others)

    def scratch(self, nbytes: int, subject: str) -> int:
        return self._pool.lease(nbytes, subject)

    def result(self, allocation: Allocation) -> tuple[Any, int]:
        """No array yet: that is made once the launches are queued."""
        return None, self._pool.lease(allocation.nbytes, allocation.name, self._readers)

    def close(self) -> None:
        """Nothing is held here."""


class LibraryMemory:
    """For a call on the stream of the library that `example` belongs to. Temporaries are held until `close`."""

    def __init__(self, pool: Pool, streams: Streams, example: Any) -> None:
        self._pool, self._stream, self._example = pool, streams.own, example
        self._torch = library_of(example, "torch")
        # PyTorch keeps what was allocated in a capture for the graph. CuPy would hand it out again.
        self._graph_owns_scratch = streams.captured and not self._torch
        self._held: list[Any] = []

    def scratch(self, nbytes: int, subject: str) -> int:
        nbytes = max(nbytes, 1)
        if self._graph_owns_scratch:
            owner = address = int(call("cuMemAllocAsync", nbytes, self._stream))
        else:
            owner, address = self._allocate(Buffer(0, _BYTE, (nbytes,), (1,)), nbytes, subject)
        self._held.append(owner)
        return address

    def result(self, allocation: Allocation) -> tuple[Any, int]:
        return self._allocate(allocation.buffer, allocation.nbytes, allocation.name)

    def close(self) -> None:
        while self._held:
            owner = self._held.pop()
            if self._graph_owns_scratch:
                call("cuMemFreeAsync", owner, self._stream)

    def _allocate(self, layout: Buffer, nbytes: int, subject: str) -> tuple[Any, int]:
        make: Callable[[Buffer, int], tuple[Any, int]] = self._tensor if self._torch else self._cupy_array
        return self._pool.with_room(lambda: make(layout, nbytes), nbytes, subject)

    def _tensor(self, layout: Buffer, nbytes: int) -> tuple[Any, int]:
        strides = [stride // layout.dtype.itemsize for stride in layout.strides]
        dtype = getattr(self._torch, _NAMES[layout.dtype])
        try:
            tensor = self._torch.empty_strided(layout.shape, strides, dtype=dtype, device=self._example.device)
        except self._torch.cuda.OutOfMemoryError as error:
            raise MemoryError from error
        return tensor, tensor.data_ptr()

    def _cupy_array(self, layout: Buffer, nbytes: int) -> tuple[Any, int]:
        cupy = library_of(self._example, "cupy")
        # CuPy takes the current context's GPU. Selecting one would put its primary context in that one's place.
        memory = cupy.cuda.alloc(nbytes)
        return cupy.ndarray(layout.shape, layout.dtype, memory, layout.strides), memory.ptr


Memory = PoolMemory | LibraryMemory
