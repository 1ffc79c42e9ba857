"""How long a call takes: between CUDA events on a GPU, and by the clock on the host."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from polysched.arguments.buffers import Buffer, describe
from polysched.module import Module
from polysched.process.imports import lazy_imports
from polysched.runtime.call_plan import ArraySlot
from polysched.runtime.cuda import staging
from polysched.runtime.cuda.allocators import PoolMemory
from polysched.runtime.cuda.context_state import default_context, synchronize
from polysched.runtime.cuda.contexts import made_current, pointer_attribute
from polysched.runtime.cuda.driver import DEFAULT_STREAM, bindings, call
from polysched.runtime.cuda.streams import Streams

with lazy_imports():
    from polysched.runtime.cuda.gpuarrays import gpuarray_at

BATCHES = 5
BATCH_SECONDS = 0.005
MOST_CALLS = 100


def seconds(module: Module, fresh: Callable[[], Sequence[Any]], patience: float) -> float:
    """The time of one call, in the best of some batches. One that takes more than `patience` is not repeated.

    `fresh` makes NumPy arguments that may be overwritten. On a GPU, copying them there is not timed.
    """
    measure = _on_gpu if module.target == "cuda" else _on_host
    # A call may leave subscripts in an argument that the next one would refuse.
    most = 1 if module.executable.faults and _writes_arguments(module) else MOST_CALLS
    with measure(module, fresh) as batch:
        if (first := batch(1)) > patience:
            return first
        calls = max(min(round(BATCH_SECONDS / max(first, 1e-9)), most), 1)
        return min(batch(calls) / calls for _ in range(BATCHES))


def download(source: Buffer, copy: Buffer) -> None:
    """Fill an array on the host from one on the GPU that is laid out like it."""
    if source.size:
        with default_context() as state, made_current(pointer_attribute("CONTEXT", source.address) or state.context):
            call("cuCtxSynchronize")  # Its owner may be writing it on another stream.
            low, high = copy.bounds
            staging.download(low, source.bounds[0], high - low, DEFAULT_STREAM)


def seconds_on_gpu(queue: Callable[[], object]) -> float:
    """Between two events around what `queue` puts on the current context's default stream."""
    events = []
    try:
        for _ in range(2):
            events.append(call("cuEventCreate", 0))
        call("cuEventRecord", events[0], DEFAULT_STREAM)
        queue()
        call("cuEventRecord", events[1], DEFAULT_STREAM)
        call("cuEventSynchronize", events[1])
        return float(call("cuEventElapsedTime", *events)) / 1e3
    finally:
        for event in events:
            bindings().cuEventDestroy(event)


def _writes_arguments(module: Module) -> bool:
    return any(module.executable.arrays[name].role == "argument" for name in module.executable.written)


@contextmanager
def _on_host(module: Module, fresh: Callable[[], Sequence[Any]]) -> Iterator[Callable[[int], float]]:
    kept = None if _writes_arguments(module) else fresh()

    def batch(calls: int) -> float:
        values = kept or fresh()
        start = time.perf_counter()
        for _ in range(calls):
            module(*values)
        return time.perf_counter() - start

    yield batch


@contextmanager
def _on_gpu(module: Module, fresh: Callable[[], Sequence[Any]]) -> Iterator[Callable[[int], float]]:
    with default_context() as state:
        originals = fresh()
        values = list(originals)
        arrays = []
        for position, value in enumerate(originals):
            if (buffer := describe(value)) and buffer.size:
                name = module.executable.signature.parameters[position].name
                arrays.append(ArraySlot(name, position, buffer if buffer.is_packed else buffer.realigned, False))
                values[position] = buffer.address
        copies = staging.Staging(PoolMemory(state.pool, Streams()), DEFAULT_STREAM, arrays, values)
        for array in arrays:
            values[array.position] = gpuarray_at(values[array.position], array.buffer, copies)

        def repeat(calls: int) -> None:
            for _ in range(calls):
                module(*values)

        def batch(calls: int) -> float:
            if _writes_arguments(module):
                copies.upload()
            return seconds_on_gpu(lambda: repeat(calls))

        batch(1)  # Works out the launches.
        batch(1)  # Builds their graph, if they get one.
        yield batch
        synchronize()
