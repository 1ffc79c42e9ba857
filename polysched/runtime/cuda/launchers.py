"""Loading a program's kernels into a context, and queueing a plan's launches.

PyCUDA launches wherever it can. It has no tensor maps and no graphs, takes no stream but its own, and hides the handles
of its functions. For all that, `cuda.bindings` loads the cubin. In each method the context must be current.
"""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from polysched.codegen.executable import Executable, KernelFunction
from polysched.runtime.boxes import MAP_BYTES
from polysched.runtime.cuda.contexts import made_current
from polysched.runtime.cuda.driver import bindings, call, pycuda, translated
from polysched.runtime.cuda.loaded import Loaded
from polysched.runtime.cuda.tensor_maps import encoded
from polysched.runtime.plan import Plan, Step, parameter_format

# Compiles a program for the context's GPU.
Compiler = Callable[[Executable], bytes]


class PyCudaLauncher:
    """For the default stream of a GPU's primary context."""

    def __init__(self, gpu: int, cubin: Compiler) -> None:
        self._context, self._cubin = pycuda().Device(gpu).retain_primary_context(), cubin
        self.loaded: Loaded[dict[str, Any]] = Loaded(self._load, self._unload)

    def launch(self, plan: Plan, slots: Sequence[Any]) -> None:
        try:
            functions = self.loaded.of(plan.executable)
            for step in plan.steps:
                functions[step.kernel.name].prepared_call(step.grid, step.block, *[slots[n] for n in step.slots])
        except pycuda().Error as error:
            raise translated(str(error)) from error

    def _load(self, executable: Executable) -> dict[str, Any]:
        cubin = self._cubin(executable)
        with self._on_pycudas_stack():
            try:
                module = pycuda().module_from_buffer(cubin)
            except UnicodeDecodeError as error:  # PyCUDA's message ends in a log that the driver may not have written.
                raise translated(error.object[: error.start].decode()) from None
            return {
                one.name: module.get_function(one.name).prepare(parameter_format(one)) for one in executable.kernels
            }

    def _unload(self, functions: dict[str, Any]) -> None:
        call("cuCtxSynchronize")  # Its last launches may still be queued.
        with self._on_pycudas_stack():
            functions.clear()  # PyCUDA unloads a module with its last function.

    @contextmanager
    def _on_pycudas_stack(self) -> Iterator[None]:
        """PyCUDA replaces the driver's top context with what it takes to be there, so it gets one to spare."""
        with made_current(self._context.handle):
            self._context.push()
            try:
                yield
            finally:
                self._context.pop()


class DriverLauncher:
    """For any stream of any context, and for the nodes of graphs."""

    def __init__(self, cubin: Compiler) -> None:
        self._cubin = cubin
        self.loaded: Loaded[_Code] = Loaded(self._load, self._unload)

    def launch(self, plan: Plan, slots: Sequence[Any], stream: int) -> None:
        code = self.loaded.of(plan.executable)
        with code.lock:
            for step in plan.steps:
                function = code.functions[step.kernel.name]
                shape = *step.grid, *step.block, step.kernel.dynamic_bytes
                call("cuLaunchKernel", function.handle, *shape, stream, function.holding(plan, step, slots), 0)

    def add_nodes(self, graph: Any, plan: Plan, slots: Sequence[Any]) -> None:
        """A chain of nodes, each of which waits for the one before."""
        code, node, last = self.loaded.of(plan.executable), bindings().CUDA_KERNEL_NODE_PARAMS(), list[Any]()
        with code.lock:
            for step in plan.steps:
                function = code.functions[step.kernel.name]
                node.func, node.kernelParams = function.handle, function.holding(plan, step, slots)
                node.gridDimX, node.gridDimY, node.gridDimZ = step.grid
                node.blockDimX, node.blockDimY, node.blockDimZ = step.block
                node.sharedMemBytes = step.kernel.dynamic_bytes
                last = [call("cuGraphAddKernelNode", graph, last, len(last), node)]

    def _load(self, executable: Executable) -> _Code:
        module = call("cuModuleLoadData", self._cubin(executable))
        try:
            functions = {kernel.name: _Function(module, kernel) for kernel in executable.kernels}
        except BaseException:
            bindings().cuModuleUnload(module)
            raise
        return _Code(module, functions, threading.Lock())

    def _unload(self, code: _Code) -> None:
        call("cuCtxSynchronize")  # Its last launches may still be queued.
        call("cuModuleUnload", code.module)


@dataclass(frozen=True)
class _Code:
    """The `lock` guards the functions' arguments."""

    module: Any
    functions: dict[str, _Function]
    lock: threading.Lock


class _Function:
    """A kernel's handle, and room for its arguments. The driver copies those at each launch, so the room is reused."""

    def __init__(self, module: Any, kernel: KernelFunction) -> None:
        self.handle = call("cuModuleGetFunction", module, kernel.name.encode())
        if kernel.dynamic_bytes:
            attribute = bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", self.handle, attribute, kernel.dynamic_bytes)
        codes = [f"{MAP_BYTES}s"] * len(kernel.maps) + list(parameter_format(kernel)[len(kernel.maps) :])
        self._layout = struct.Struct("".join(codes))
        self._arguments = ctypes.create_string_buffer(self._layout.size)
        self._pointers = (ctypes.c_void_p * len(codes))()
        for n, code in enumerate(codes):
            offset = struct.calcsize("".join(codes[: n + 1])) - struct.calcsize(code)
            self._pointers[n] = ctypes.addressof(self._arguments) + offset

    def holding(self, plan: Plan, step: Step, slots: Sequence[Any]) -> int:
        """The address of the pointers to the step's arguments."""
        values = [slots[n] for n in step.slots]
        for n, tensor_map in enumerate(step.kernel.maps):
            values[n] = encoded(plan.geometries[tensor_map], int(values[n]))
        self._layout.pack_into(self._arguments, 0, *values)
        return ctypes.addressof(self._pointers)
