"""The driver through `cuda.bindings`, for what PyCUDA lacks. It acts on the context that PyCUDA has made current."""

from collections.abc import Callable
from typing import Any

from polysched.codegen.executable import Executable, Kernel
from polysched.errors import ToolError
from polysched.runtime.loaded import Loaded


def the_driver() -> Any:
    """It comes with NVRTC, which has compiled the kernels by now."""
    from cuda.bindings import driver

    return driver


def call_driver(name: str, *arguments: Any) -> Any:
    """What a function of the driver gives beside its status, if anything."""
    status, *results = getattr(the_driver(), name)(*arguments)
    check_status(name, status)
    return results[0] if results else None


def check_status(name: str, status: Any) -> None:
    if status:
        raise ToolError("CUDA driver", f"the CUDA driver failed: {name} gave {status.name}")


class Functions:
    """The handles of kernels in one context. `cubin` compiles a program for it, and `prepare` sees each new handle."""

    def __init__(
        self, cubin: Callable[[Executable], bytes], prepare: Callable[[Any, Kernel], None] | None = None
    ) -> None:
        self._cubin, self._prepare = cubin, prepare
        self.loaded: Loaded[tuple[Any, dict[str, Any]]] = Loaded(_unload)

    def of(self, executable: Executable) -> dict[str, Any]:
        """By the kernels' names."""
        return (self.loaded.get(executable) or self.loaded.add(executable, lambda: self._load(executable)))[1]

    def _load(self, executable: Executable) -> tuple[Any, dict[str, Any]]:
        module, functions = call_driver("cuModuleLoadData", self._cubin(executable)), {}
        for kernel in executable.kernels:
            functions[kernel.name] = call_driver("cuModuleGetFunction", module, kernel.name.encode())
            if self._prepare:
                self._prepare(functions[kernel.name], kernel)
        return module, functions


def _unload(code: tuple[Any, object]) -> None:
    call_driver("cuCtxSynchronize")  # Its last launches may still be queued.
    call_driver("cuModuleUnload", code[0])
