"""Where a module runs, and what GPU the machine has. The driver is asked directly, so neither needs PyCUDA."""

import ctypes
import logging
import sys
from functools import cache

from polysched.errors import ArgumentError, ToolError
from polysched.model.device import Device

TARGETS = ("auto", "cuda", "sim", "cpu")

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


def check_target(name: str) -> str:
    if not isinstance(name, str) or name not in TARGETS:
        raise ArgumentError(f"there is no target {name!r}; the targets are {', '.join(TARGETS)}", argument="target")
    return name


def resolve_target(name: str) -> str:
    """One of "cuda", "sim" and "cpu". "auto" is "cuda" where there is a GPU, else "cpu", which is logged once."""
    return _choose() if check_target(name) == "auto" else name


def default_device(target: str) -> Device:
    """The GPU present, else sm_80. For "sim" and "cpu" it is always sm_80, so they run the same code everywhere."""
    found = probe() if check_target(target) in ("auto", "cuda") else None
    return found if isinstance(found, Device) else Device()


def require_gpu() -> None:
    if isinstance(reason := probe(), str):
        raise ToolError(
            "CUDA driver",
            f'target "cuda" needs a GPU, but {reason}. Install NVIDIA\'s driver, or use target "cpu" or "sim".',
        )


@cache
def _choose() -> str:
    if isinstance(reason := probe(), str):
        logging.getLogger("polysched").warning("polysched: running on the host, because %s", reason)
        return "cpu"
    return "cuda"


def load_driver() -> ctypes.CDLL:
    return ctypes.CDLL(_DRIVER)


def driver_version() -> str:
    """The latest release of CUDA that the driver supports."""
    number = ctypes.c_int()
    try:
        load_driver().cuDriverGetVersion(ctypes.byref(number))
    except OSError as error:
        raise ToolError("CUDA driver", f"{_DRIVER} is missing. For a GPU, install NVIDIA's driver.") from error
    return f"{number.value // 1000}.{number.value % 1000 // 10}"


@cache
def probe() -> Device | str:
    """The first visible GPU, or why there is none."""
    try:
        driver = load_driver()
    except OSError:
        return f"there is no CUDA driver ({_DRIVER})"
    handle = ctypes.c_int()
    if status := driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(handle), 0):
        name = ctypes.c_char_p()
        driver.cuGetErrorName(status, ctypes.byref(name))
        return f"the CUDA driver reports {name.value.decode() if name.value else f'error {status}'}"

    def attribute(number: int) -> int:  # A CUdevice_attribute of cuda.h
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), number, handle)
        return value.value

    return Device(
        architecture=10 * attribute(75) + attribute(76),
        multiprocessors=attribute(16),
        threads_per_block=attribute(1),
        block_limits=(attribute(2), attribute(3), attribute(4)),
        grid_limits=(attribute(5), attribute(6), attribute(7)),
        shared_bytes=attribute(8),
        warp_size=attribute(10),
    )
