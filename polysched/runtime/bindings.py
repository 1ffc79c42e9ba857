"""The driver through `cuda.bindings`, for what PyCUDA lacks. It acts on the context that PyCUDA has made current."""

from typing import Any

from polysched.codegen.executable import Executable
from polysched.errors import ToolError


def the_driver() -> Any:
    """It comes with NVRTC, which has compiled the kernels by now."""
    from cuda.bindings import driver

    return driver


def call_driver(name: str, *arguments: Any) -> Any:
    """What a function of the driver gives beside its status, if anything."""
    status, *results = getattr(the_driver(), name)(*arguments)
    if status:
        raise ToolError("CUDA driver", f"the CUDA driver failed: {name} gave {status.name}")
    return results[0] if results else None


def load_functions(cubin: bytes, executable: Executable) -> dict[str, Any]:
    """The handle of each kernel, by its name."""
    module = call_driver("cuModuleLoadData", cubin)
    return {one.name: call_driver("cuModuleGetFunction", module, one.name.encode()) for one in executable.kernels}
