"""Loading a program's kernels into a context, and queueing a plan's launches.

PyCUDA launches wherever it can. It has no tensor maps and no graphs, takes no stream but its own, and hides the handles
of its functions. For all that, `cuda.bindings` loads the cubin. In each method the context must be current.
"""

import ctypes
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Generic, TypeVar

from polysched.codegen.executable import Executable, KernelFunction
from polysched.model.dtypes import BFLOAT16
from polysched.runtime.call_plan import CallPlan, PlannedLaunch, parameter_codes, parameter_format
from polysched.runtime.cuda import devices
from polysched.runtime.cuda.contexts import made_current
from polysched.runtime.cuda.driver import DriverError, bindings, call, pycuda, translated
from polysched.runtime.tensor_maps import MAP_BYTES, TensorMapLayout

# Compiles a program for the context's GPU.
Compiler = Callable[[Executable], bytes]

_Code = TypeVar("_Code")


class Loaded(Generic[_Code]):
    """Code that is loaded into one context, and unloaded once no program has a use for it.

    A program may die on any thread, with no context current. So its code waits for the next load, or a `sweep`.
    """

    def __init__(self, load: Callable[[Executable], _Code], unload: Callable[[_Code], None]) -> None:
        self._load, self._unload, self._lock = load, unload, threading.RLock()
        self._by_source: dict[str, _Code] = {}
        self._users: dict[int, tuple[weakref.ref[Executable], _Code]] = {}
        self._pinned: set[str] = set()

    def of(self, executable: Executable) -> _Code:
        """Programs with one source share its code."""
        user = self._users.get(id(executable))
        if user and user[0]() is executable:
            return user[1]
        with self._lock:
            if executable.source not in self._by_source:
                self.sweep()
                self._by_source[executable.source] = self._load(executable)
            code = self._by_source[executable.source]
            self._users[id(executable)] = weakref.ref(executable), code
            return code

    def pin(self, executable: Executable) -> bool:
        """Never unload its code, which a graph of the caller's may launch at any time. False if it is not loaded."""
        with self._lock:
            if is_loaded := executable.source in self._by_source:
                self._pinned.add(executable.source)
            return is_loaded

    def sweep(self) -> None:
        with self._lock:
            self._users = {key: user for key, user in self._users.items() if user[0]() is not None}
            used = {id(code) for _, code in self._users.values()}
            for source, code in list(self._by_source.items()):
                if id(code) not in used and source not in self._pinned:
                    call("cuCtxSynchronize")  # Its last launches may still be queued.
                    self._unload(self._by_source.pop(source))


class PyCudaLauncher:
    """For the default stream of a GPU's primary context."""

    def __init__(self, gpu: int, cubin: Compiler) -> None:
        self._context, self._cubin = pycuda().Device(gpu).retain_primary_context(), cubin
        self.loaded: Loaded[dict[str, Any]] = Loaded(self._load, self._unload)

    def launch(self, plan: CallPlan, slots: Sequence[Any]) -> None:
        try:
            functions = self.loaded.of(plan.executable)
            for launch in plan.launches:
                arguments, function = [slots[n] for n in launch.slots], functions[launch.kernel.name]
                if shared := launch.kernel.dynamic_bytes:
                    function.set_attribute(pycuda().function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
                function.prepared_call(launch.grid, launch.block, *arguments, shared_size=shared)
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
        self.loaded = Loaded(lambda program: _LoadedModule(cubin(program), program.kernels), _LoadedModule.unload)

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


class _LoadedModule:
    """The `lock` guards the functions' arguments."""

    def __init__(self, cubin: bytes, kernels: Sequence[KernelFunction]) -> None:
        self._module, self.lock = call("cuModuleLoadData", cubin), threading.Lock()
        try:
            self.functions = {kernel.name: _LoadedKernel(self._module, kernel) for kernel in kernels}
        except BaseException:
            bindings().cuModuleUnload(self._module)
            raise

    def unload(self) -> None:
        call("cuModuleUnload", self._module)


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
