"""The CUDA driver: starting it, calling it through `cuda.bindings`, and saying why a call of it failed."""

import os
from functools import cache
from typing import Any

from polysched.errors import ToolError
from polysched.runtime.cuda import devices, nvrtc

# The default stream: CU_STREAM_LEGACY.
DEFAULT_STREAM = 1

# Values of CUresult.
INVALID_VALUE, OUT_OF_MEMORY, _NOT_INITIALIZED = 1, 2, 3
# After one of these, cuda.h says, "the process must be terminated and relaunched".
_KERNEL_FAULTS = 700, 702, 710, 714, 715, 716, 717, 718, 719

_CURES = {
    OUT_OF_MEMORY: "The GPU is out of memory. Drop some arrays, or call polysched.release_memory(), and try again.",
    _NOT_INITIALIZED: (
        "This process was forked from one that had used the GPU, and CUDA does not work after that. Start workers "
        'with multiprocessing.get_context("spawn") or "forkserver", or fork before the first call on the GPU.'
    ),
    **dict.fromkeys(
        _KERNEL_FAULTS,
        "A kernel has faulted, in this call or before it, and CUDA refuses all further work: restart the process. "
        'Target "sim" or compute-sanitizer shows where.',
    ),
}


class DriverError(ToolError):
    """`status` is the CUresult that `function` gave."""

    def __init__(self, function: str, status: int) -> None:
        named = bindings().CUresult(status).name
        message = f"the CUDA driver failed: {function} gave {named} ({_meaning(status)})."
        super().__init__("CUDA driver", f"{message} {_CURES.get(status, '')}".rstrip())
        self.status = status


@cache
def start() -> None:
    """Raises `ToolError`, which names the piece that is missing, unless this process can launch kernels."""
    devices.expect_call("cuda")
    devices.require_gpu()
    nvrtc.check_driver(devices.driver_version())
    pycuda()
    call("cuInit", 0)
    os.register_at_fork(after_in_child=start.cache_clear)


@cache
def bindings() -> Any:
    from cuda.bindings import driver

    return driver


@cache
def pycuda() -> Any:
    """`pycuda.driver`."""
    try:
        from pycuda import driver
    except ModuleNotFoundError as error:
        raise ToolError("PyCUDA", f"PyCUDA is missing ({error}). Run: polysched install-pycuda") from error
    except ImportError as error:
        message = f"PyCUDA was built for other libraries than this machine's ({error})."
        raise ToolError("PyCUDA", f"{message} Run: pip uninstall pycuda && polysched install-pycuda") from error
    return driver


def call(function: str, *arguments: Any) -> Any:
    """What a function of the driver gives beside its status, if anything. Of several values, the last."""
    returned = getattr(bindings(), function)(*arguments)
    if returned[0]:
        raise DriverError(function, int(returned[0]))
    return returned[-1]


def translated(message: str) -> ToolError:
    """For an error of PyCUDA's, which holds only the text "<function> failed: <meaning>"."""
    function, _, meaning = message.partition(" failed: ")
    for status in _CURES:
        if meaning.startswith(_meaning(status)):
            return DriverError(function, status)
    return ToolError("CUDA driver", f"the CUDA driver failed: {message}")


def _meaning(status: int) -> str:
    _, text = bindings().cuGetErrorString(bindings().CUresult(status))
    return text.decode() if text else f"error {status}"
