"""How long a call takes: between CUDA events on a GPU, and by the clock on the host."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from polysched.model.arrays import VECTOR_BYTES
from polysched.model.buffers import Buffer, describe, spans
from polysched.runtime import gpu
from polysched.runtime.kinds import host_bytes
from polysched.runtime.module import Module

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
        with gpu.driver() as driver:
            driver.Context.synchronize()  # Its owner may be writing it on another stream.
            low, high = copy.bounds
            driver.memcpy_dtoh(host_bytes(low, high - low), source.bounds[0])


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
    with gpu.driver() as driver:
        originals = fresh()
        values, upload = _mirrored(driver, originals)

        def batch(calls: int) -> float:
            if _writes_arguments(module):
                upload()
            start, end = driver.Event(), driver.Event()
            start.record()
            for _ in range(calls):
                module(*values)
            end.record()
            end.synchronize()
            return float(end.time_since(start)) / 1e3

        try:
            upload()
            batch(1)  # Works out the launches.
            batch(1)  # Builds their graph, if they get one.
            yield batch
            gpu.synchronize()
        finally:
            values.clear()  # Device memory goes while its context is current.


def _mirrored(driver: Any, originals: Sequence[Any]) -> tuple[list[Any], Callable[[], None]]:
    """`GPUArray`s that lie as the NumPy arrays among `originals` do, and what fills them."""
    from pycuda.gpuarray import GPUArray

    buffers = {n: buffer for n, value in enumerate(originals) if (buffer := describe(value))}
    values, copies = list(originals), []
    for low, high in spans([buffer for buffer in buffers.values() if buffer.size]):
        memory = driver.mem_alloc(low % VECTOR_BYTES + high - low)
        shift = int(memory) + low % VECTOR_BYTES - low
        copies.append((low + shift, host_bytes(low, high - low)))
        for n, found in buffers.items():
            if found.size and low <= found.address < high:
                address = found.address + shift
                values[n] = GPUArray(found.shape, found.dtype, base=memory, gpudata=address, strides=found.strides)

    def upload() -> None:
        for address, data in copies:
            driver.memcpy_htod(address, data)

    return values, upload
