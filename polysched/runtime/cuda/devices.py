"""What GPU the machine has. The driver is asked directly, so this needs no PyCUDA.

Once a process has started the driver, no process that it forks can use a GPU. So only a call starts it, and until then
a short-lived process does the asking.
"""

import ctypes
import json
import subprocess
import sys
from contextlib import suppress
from functools import cache
from typing import Any

from polysched.errors import ToolError
from polysched.model.device import Device
from polysched.runtime.cuda import first_gpu
from polysched.runtime.cuda.first_gpu import DRIVER_LIBRARY
from polysched.runtime.subprocesses import run_program


def expect_call(target: str) -> None:
    """A call that goes to a GPU starts the driver anyway. Doing so first spares `probe` its process."""
    if target in ("auto", "cuda"):
        with suppress(OSError):
            load_driver().cuInit(0)


def require_gpu() -> None:
    if isinstance(reason := probe(), str):
        raise ToolError(
            "CUDA driver",
            f'target "cuda" needs a GPU, but {reason}. Install NVIDIA\'s driver, or use target "cpu" or "sim".',
        )


def load_driver() -> ctypes.CDLL:
    return ctypes.CDLL(DRIVER_LIBRARY)


def driver_version() -> str:
    """The latest release of CUDA that the driver supports."""
    number = ctypes.c_int()
    try:
        load_driver().cuDriverGetVersion(ctypes.byref(number))
    except OSError as error:
        raise ToolError("CUDA driver", f"{DRIVER_LIBRARY} is missing. For a GPU, install NVIDIA's driver.") from error
    return f"{number.value // 1000}.{number.value % 1000 // 10}"


@cache
def probe() -> Device | str:
    """The first visible GPU, or why there is none."""
    try:
        driver = load_driver()
    except OSError:
        return f"there is no CUDA driver ({DRIVER_LIBRARY})"
    is_started = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0
    found = first_gpu.describe(driver) if is_started else _described_by_another_process()
    if isinstance(found, str):
        return found
    fields: dict[str, Any] = {name: tuple(value) if isinstance(value, list) else value for name, value in found.items()}
    return Device(**fields)


def _described_by_another_process() -> Any:
    command = [sys.executable, "-I", "-S", first_gpu.__file__]
    try:
        (done := run_program(command)).check_returncode()
        return json.loads(done.stdout)
    except (OSError, subprocess.CalledProcessError, ValueError) as error:
        raise ToolError("CUDA driver", f"the process that asks the driver for the GPU failed: {error}") from error
