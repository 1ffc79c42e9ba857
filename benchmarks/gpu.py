"""Device arrays and a clock on the GPU, through PyCUDA."""

import os
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

import polysched as ps
from polysched.runtime.cuda.devices import expect_call, probe
from polysched.runtime.cuda.driver import pycuda
from polysched.tuning.timing import seconds_on_gpu

BATCHES = 5
BATCH_SECONDS = 0.02
MOST_CALLS = 200


class Gpu:
    def __init__(self, driver: Any, gpuarray: Any) -> None:
        self._driver, self._gpuarray = driver, gpuarray
        self.name: str = driver.Context.get_device().name()
        self.is_mock = self.name == "Mock GPU"  # That of tests/driver, which is slow and has no real clock.

    def upload(self, arguments: Sequence[Any]) -> list[Any]:
        return [self._gpuarray.to_gpu(x) if isinstance(x, np.ndarray) else x for x in arguments]

    def synchronize(self) -> None:
        ps.synchronize()  # It names the cause of a fault.
        self._driver.Context.synchronize()

    def microseconds(self, call: Callable[[], Any], wait: Callable[[Any], object] = lambda _: None) -> float:
        """The time of one call, in the best of some batches of calls back to back, between two events.

        A library with a stream of its own must `wait` for its last result, since events do not see that stream.
        """

        def repeat(calls: int) -> None:
            for _ in range(calls):
                result = call()
            wait(result)

        def batch(calls: int) -> float:
            self._driver.Context.synchronize()
            return 1e6 * seconds_on_gpu(lambda: repeat(calls)) / calls

        batch(2)  # Compiles, and fills the memory pools: two results are alive at a time.
        if self.is_mock:
            return batch(1)
        batch(2)  # A long call becomes a graph once its addresses repeat.
        calls = max(1, min(MOST_CALLS, round(1e6 * BATCH_SECONDS / batch(1))))
        return min(batch(calls) for _ in range(BATCHES))


@contextmanager
def find_gpu() -> Iterator[Gpu | None]:
    """The first GPU, if there is one, in the primary context that PyTorch and JAX use too."""
    expect_call("cuda")
    if isinstance(probe(), str):  # The reason that there is none.
        yield None
        return
    driver = pycuda()
    from pycuda import gpuarray

    context = driver.Device(0).retain_primary_context()
    context.push()
    try:
        yield Gpu(driver, gpuarray)
    finally:
        context.pop()


def machine() -> str:
    cores = f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"
    return f"Python {platform.python_version()}, NumPy {np.__version__}, {cores}"
