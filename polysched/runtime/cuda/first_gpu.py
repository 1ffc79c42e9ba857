"""Asks the driver about the first GPU. It also runs as a script, so it imports only the standard library."""

import ctypes
import json
import sys
from typing import Any

DRIVER_LIBRARY = "libcuda.so.1"


def describe(driver: ctypes.CDLL) -> dict[str, Any] | str:
    """The fields of its `Device`, or why there is no GPU. This starts the driver."""
    handle = ctypes.c_int()
    if status := driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(handle), 0):
        name = ctypes.c_char_p()
        driver.cuGetErrorName(status, ctypes.byref(name))
        return f"the CUDA driver reports {name.value.decode() if name.value else f'error {status}'}"

    def attribute(number: int) -> int:  # A CUdevice_attribute of cuda.h
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), number, handle)
        return value.value

    return {
        "architecture": 10 * attribute(75) + attribute(76),
        "multiprocessors": attribute(16),
        "threads_per_block": attribute(1),
        "block_limits": [attribute(2), attribute(3), attribute(4)],
        "grid_limits": [attribute(5), attribute(6), attribute(7)],
        "shared_bytes": attribute(8),
        "warp_size": attribute(10),
        # Memory moves two bits on each wire in a cycle. A figure that the driver lacks stays 0, which is the usual one.
        "bytes_per_second": round(1000 * attribute(36) * 2 * attribute(37) // 8, -9),
        "cache_bytes": attribute(38),
        "hertz": 1000 * attribute(13),
        "resident_threads": attribute(39),
        "resident_registers": attribute(82),
        "resident_shared_bytes": attribute(81),
    }


if __name__ == "__main__":
    json.dump(describe(ctypes.CDLL(DRIVER_LIBRARY)), sys.stdout)
