"""`make soak`: many calls and many compilations must not make the memory of the host or of the device grow."""

import argparse
import ctypes
import functools
import gc
import os
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import islpy as isl
import numpy as np

import polysched as ps
from polysched.runtime.caching import cache
from polysched.runtime.cuda.context_state import default_context
from polysched.runtime.cuda.driver import pycuda

# What may be lost to the allocators in all, and for each call or compilation.
SLACK_BYTES, CALL_BYTES, COMPILATION_BYTES = 1 << 19, 16, 256
SLACK_OBJECTS = 500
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

    return compile_and_call


class Heap(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "free", "top")
    )


def memory(target):
    """Allocated and resident bytes, Python's objects, our libraries and the device's bytes, with the caches empty."""
    for found in gc.get_objects():
        if type(found) is functools._lru_cache_wrapper and found.cache_parameters()["maxsize"]:
            found.cache_clear()
    cache.close()  # SQLite keeps pages of the disk cache in memory, up to a limit.
    gc.collect()
    (libc := ctypes.CDLL(None)).malloc_trim(0)
    heap = ctypes.CFUNCTYPE(Heap)(("mallinfo2", libc))()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    libraries = {line.split()[5] for line in Path("/proc/self/maps").read_text().splitlines() if "(deleted)" in line}
    free = total = 0
    if target == "cuda":
        with default_context():
            free, total = pycuda().mem_get_info()
    return np.array([heap.uordblks + heap.hblkhd, resident, len(gc.get_objects()), len(libraries), total - free])


def lost_by_islpy():
    """Bytes for each call of isl, in a loop that has nothing of ours in it."""
    points, count, before = isl.Set("{ [i] }"), 200_000, memory("cpu")[0]
    for _ in range(count):
        points.flatten()
    return max(round((memory("cpu")[0] - before) / count), 0)


def holds(work, target, count, allowance):
    """Some more come first, to fill the pools."""
    step, warm = work(target), max(count // 4, 32)

    def run(numbers):
        for number in numbers:
            step(number)
            if number % max(count // 8, 1) == 0:
                memory(target)  # Caches that fill up leave megabytes of pages half empty, which would look like a loss.

    run(range(warm))
    for number in range(200_000):  # Python's table of names doubles once, after enough have come and gone.
        sys.intern(f"name{number}")
    before = memory(target)
    run(range(warm, warm + count))
    allocated, resident, objects, libraries, device = grown = memory(target) - before
    allowed = SLACK_BYTES + allowance * count
    # A lost block keeps the rest of its page resident.
    fine = all(grown <= [allowed, 2 * allowed, SLACK_OBJECTS, 0, SLACK_BYTES])
    growth = f"allocated {allocated / 1024:+,.0f} KiB, resident {resident / 1024:+,.0f} KiB, {objects:+} objects, "
    growth += f"{libraries:+} libraries, device {device / 1024:+,.0f} KiB"
    print(f"{count:,} {work.__name__} on {target}: {growth}: {'fine' if fine else 'LEAKS'}", flush=True)
    return fine


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--compilations", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(POLYSCHED_CACHE_DIR=folder, POLYSCHED_CACHE_SCHEDULES="0")
        if lost := lost_by_islpy():
            print(
                f"islpy {version('islpy')} alone loses {lost} bytes in a call. `make islpy` builds one that does not."
            )
        works = (calls, options.calls, CALL_BYTES), (compilations, options.compilations, COMPILATION_BYTES)
        results = [holds(work, target, *amounts) for target in ("cpu", "cuda") for work, *amounts in works]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
