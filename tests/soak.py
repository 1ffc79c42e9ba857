"""`make soak`: many calls and many compilations must not make the memory of the host or of the device grow."""

import argparse
import contextlib
import ctypes
import gc
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import polysched as ps
from polysched.runtime import gpu, targets
from tests.support.stand_in import driver as stand_in_driver
from tests.support.stand_in.machine import stand_in

# What may be lost to the allocators in all, and for each call or compilation. One loaded library takes more than that.
SLACK_BYTES, CALL_BYTES, COMPILATION_BYTES = 1 << 20, 16, 8192
X = np.linspace(0, 1, 8 * 300, dtype=np.float32).reshape(8, 300)


def normalised(x, shift):
    return x / x.sum(axis=1, keepdims=True) + shift


def calls(target):
    jitted = ps.jit(normalised, target=target)

    def call(number):
        x = X[: 2 + number % 7].copy()
        np.testing.assert_allclose(jitted(x, number / 7), normalised(x, number / 7), rtol=1e-5)

    return call


def compilations(target):
    def compile_and_call(number):
        def scaled(x):
            return x * number + 1

        np.testing.assert_allclose(ps.jit(scaled, target=target)(X), scaled(X), rtol=1e-5)
        stand_in_driver.state.sources.clear()

    return compile_and_call


def memory(target):
    """Resident bytes on the host, and the bytes that are in use on the device."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    host = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    if target != "cuda":
        return np.array([host, 0])
    with gpu.driver() as driver:
        free, total = driver.mem_get_info()
    return np.array([host, total - free])


def holds(work, target, count, allowance):
    """The first quarter fills the pools and the bounded caches."""
    step, warm = work(target), max(count // 4, 32)
    for number in range(warm):
        step(number)
    before = memory(target)
    for number in range(warm, warm + count):
        step(number)
    host, device = memory(target) - before
    fine = host <= SLACK_BYTES + allowance * count and device <= SLACK_BYTES
    growth = f"host {host / 1024:+,.0f} KiB, device {device / 1024:+,.0f} KiB"
    print(f"{count:,} {work.__name__} on {target}: {growth}: {'fine' if fine else 'LEAKS'}", flush=True)
    return fine


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--compilations", type=int, default=1000)
    options = parser.parse_args()
    works = (calls, options.calls, CALL_BYTES), (compilations, options.compilations, COMPILATION_BYTES)
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        os.environ["POLYSCHED_CACHE_DIR"] = cache
        if isinstance(targets.probe(), str):
            print("There is no GPU, so target cuda runs on the stand-in driver.")
            stack.enter_context(stand_in())
        results = [holds(work, target, *amounts) for target in ("cpu", "cuda") for work, *amounts in works]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
