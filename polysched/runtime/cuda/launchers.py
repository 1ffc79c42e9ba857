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
from functools import lru_cache
from typing import Any

from polysched.codegen.executable import Executable, KernelFunction
from polysched.model.dtypes import BFLOAT16
from polysched.runtime.call_plan import CallPlan, PlannedLaunch, parameter_codes, parameter_format
from polysched.runtime.cuda import devices
from polysched.runtime.cuda.contexts import made_current
from polysched.runtime.cuda.driver import DriverError, bindings, call, pycuda, translated
from polysched.runtime.cuda.loaded import Loaded
from polysched.runtime.tensor_maps import MAP_BYTES, TensorMapLayout

# Compiles a program for the context's GPU.
Compiler = Callable[[Executable], bytes]


class PyCudaLauncher:
    """For the default stream of a GPU's primary context."""

    def __init__(self, gpu: int, cubin: Compiler) -> None:
        self._context, self._cubin = pycuda().Device(gpu).retain_primary_context(), cubin
        self.loaded: Loaded[dict[str, Any]] = Loaded(self._load, self._unload)

    def launch(self, plan: CallPlan, slots: Sequence[Any]) -> None:
        try:
            functions = self.loaded.of(plan.executable)
            for launch in plan.launches:
                arguments = [slots[n] for n in launch.slots]
                functions[launch.kernel.name].prepared_call(launch.grid, launch.block, *arguments)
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
        self.loaded: Loaded[_LoadedModule] = Loaded(self._load, self._unload)

    def launch(self, plan: CallPlan, slots: Sequence[Any], stream: int) -> None:
        code = self.loaded.of(plan.executable)
        with code.lock:
            for launch in plan.launches:
                function = code.functions[launch.kernel.name]
                shape = *launch.grid, *launch.block, launch.kernel.dynamic_bytes
                arguments = function.packed_arguments(plan, launch, slots)
                call("cuLaunchKernel", function.handle, *shape, stream, arguments, 0)

    def add_nodes(self, graph: Any, plan: CallPlan, slots: Sequence[Any]) -> None:
        """A chain of nodes, each of which waits for the one before."""
        code, node, last = self.loaded.of(plan.executable), bindings().CUDA_KERNEL_NODE_PARAMS(), list[Any]()
        with code.lock:
            for launch in plan.launches:
                function = code.functions[launch.kernel.name]
                node.func, node.kernelParams = function.handle, function.packed_arguments(plan, launch, slots)
                node.gridDimX, node.gridDimY, node.gridDimZ = launch.grid
                node.blockDimX, node.blockDimY, node.blockDimZ = launch.block
                node.sharedMemBytes = launch.kernel.dynamic_bytes
                last = [call("cuGraphAddKernelNode", graph, last, len(last), node)]

    def _load(self, executable: Executable) -> _LoadedModule:
        module = call("cuModuleLoadData", self._cubin(executable))
        try:
            functions = {kernel.name: _LoadedKernel(module, kernel) for kernel in executable.kernels}
        except BaseException:
            bindings().cuModuleUnload(module)
            raise
        return _LoadedModule(module, functions, threading.Lock())

    def _unload(self, code: _LoadedModule) -> None:
        call("cuCtxSynchronize")  # Its last launches may still be queued.
        call("cuModuleUnload", code.module)


@dataclass(frozen=True)
class _LoadedModule:
    """The `lock` guards the functions' arguments."""

    module: Any
    functions: dict[str, _LoadedKernel]
    lock: threading.Lock


class _LoadedKernel:
    """A kernel's handle, and room for its arguments. The driver copies those at each launch, so the room is reused."""

    def __init__(self, module: Any, kernel: KernelFunction) -> None:
        self.handle = call("cuModuleGetFunction", module, kernel.name.encode())
        if kernel.dynamic_bytes:
            attribute = bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", self.handle, attribute, kernel.dynamic_bytes)
        codes = parameter_codes(kernel)
        self._layout = struct.Struct("".join(codes))
        self._arguments = ctypes.create_string_buffer(self._layout.size)
        self._pointers = (ctypes.c_void_p * len(codes))()
        for n, code in enumerate(codes):
            offset = struct.calcsize("".join(codes[: n + 1])) - struct.calcsize(code)
            self._pointers[n] = ctypes.addressof(self._arguments) + offset

    def packed_arguments(self, plan: CallPlan, launch: PlannedLaunch, slots: Sequence[Any]) -> int:
        """The address of the pointers to the launch's arguments."""
        values = [slots[n] for n in launch.slots]
        for n, tensor_map in enumerate(launch.kernel.maps):
            values[n] = _encoded(plan.tensor_maps[tensor_map], int(values[n]))
        self._layout.pack_into(self._arguments, 0, *values)
        return ctypes.addressof(self._pointers)


@lru_cache(1024)
def _encoded(layout: TensorMapLayout, address: int) -> bytes:
    """The bytes of a tensor map, which only the driver can make. No kernel copies from an empty array.

    The driver is called directly: it asks for an aligned map, and `cuda.bindings` gives it one that lies anywhere.
    """
    if not all(layout.extents):
        return bytes(MAP_BYTES)
    cuda, kind = bindings(), "BFLOAT16" if layout.dtype == BFLOAT16 else "FLOAT16"
    room, rank = ctypes.create_string_buffer(2 * MAP_BYTES), len(layout.extents)
    made = ctypes.addressof(room) + -ctypes.addressof(room) % MAP_BYTES
    status = devices.load_driver().cuTensorMapEncodeTiled(
        ctypes.c_void_p(made),
        getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
        rank,
        ctypes.c_void_p(address),
        (ctypes.c_uint64 * rank)(*layout.extents),
        (ctypes.c_uint64 * (rank - 1))(*layout.strides),
        (ctypes.c_uint32 * rank)(*layout.box),
        (ctypes.c_uint32 * rank)(*[1] * rank),
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status:
        raise DriverError("cuTensorMapEncodeTiled", status)
    return ctypes.string_at(made, MAP_BYTES)
