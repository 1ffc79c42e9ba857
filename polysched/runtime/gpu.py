"""Carrying out a plan with PyCUDA.

A call runs in the context that PyCUDA has current on this thread. If there is none, it pushes the primary context of
the first GPU, which PyTorch and CuPy use too, and pops it again: PyCUDA aborts a thread that ends with one pushed.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from polysched.codegen.executable import Executable
from polysched.errors import ArgumentError, DataError, ToolError
from polysched.runtime.graphs import Graphs
from polysched.runtime.kinds import gpu_number, host_bytes, like, uses_side_stream
from polysched.runtime.nvrtc import compile_source
from polysched.runtime.plan import Allocation, Plan, parameter_format
from polysched.runtime.pool import Lease, Pool
from polysched.runtime.staging import Staging
from polysched.runtime.targets import require_gpu
from polysched.runtime.tensor_maps import MapLauncher

_LOCK = threading.RLock()
_gpu: _Gpu | None = None


def run(plan: Plan, values: Sequence[object], slots: list[Any]) -> Any:
    """Returns once the launches are queued, unless a NumPy array has to come back."""
    return _in_context(lambda session: session.run(plan, values, slots))


def synchronize() -> None:
    """Wait for every call on the GPU. Raises `DataError` if a kernel has met a bad value since the last wait."""
    if _gpu:
        _in_context(_Session.synchronize)


def release_memory() -> None:
    """Give the driver the device memory and the graphs that are kept for later calls, for other libraries to use."""
    if _gpu:
        _in_context(_Session.release)


@contextmanager
def driver() -> Iterator[Any]:
    """`pycuda.driver`, with the context of a call current."""
    gpu, pushed = _gpu or _start(), False
    try:
        pushed = gpu.enter()[1]
        yield gpu.driver
    except gpu.driver.Error as error:
        raise ToolError("CUDA driver", f"the CUDA driver failed: {error}") from error
    finally:
        if pushed:
            gpu.driver.Context.pop()


def _in_context(action: Callable[[_Session], Any]) -> Any:
    gpu, pushed = _gpu or _start(), False
    try:
        session, pushed = gpu.enter()
        return action(session)
    except gpu.driver.Error as error:
        raise ToolError("CUDA driver", f"the CUDA driver failed: {error}") from error
    finally:
        if pushed:
            gpu.driver.Context.pop()


def _start() -> _Gpu:
    global _gpu
    with _LOCK:
        _gpu = _gpu or _Gpu()
        return _gpu


class _Gpu:
    def __init__(self) -> None:
        require_gpu()
        try:
            from pycuda import driver, gpuarray
        except ImportError as error:
            message = f"there is a GPU, but PyCUDA is missing ({error}). Run: pip install 'polysched[cuda]'"
            raise ToolError("PyCUDA", message) from error
        driver.init()
        self.driver, self.array_type = driver, gpuarray.GPUArray
        self._primary: Any = None
        self._sessions: dict[int, _Session] = {}
        # Never destroyed: at exit PyCUDA warns of each object whose context another thread made, and the driver
        # takes everything back anyway.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def enter(self) -> tuple[_Session, bool]:
        """The session of the current context, and whether that was pushed just now, and so has to be popped."""
        context = self.driver.Context.get_current()
        if pushed := context is None:
            with _LOCK:
                context = self._primary = self._primary or self.driver.Device(0).retain_primary_context()
        # The hash tells two objects for one context apart, as PyCUDA's own objects do; equality does not.
        session = self._sessions.get(key := hash(context))
        if session is None:
            session = self._sessions.setdefault(key, _Session(self.driver, self.array_type, context))
        if pushed:
            context.push()
        return session, pushed


class _Session:
    """What lives in one context. Its methods run with that context current."""

    def __init__(self, driver: Any, array_type: Any, context: Any) -> None:
        self._driver, self._array_type, self._context = driver, array_type, context
        self.pool, self._graphs = Pool(driver), Graphs(self._cubin)
        self._maps = MapLauncher(self._cubin)
        self._fields = lru_cache(1024)(
            lambda shape, dtype, strides: vars(array_type(shape, dtype, gpudata=0, strides=strides))
        )
        self._programs: dict[str, dict[str, Any]] = {}
        self._passed: set[Callable[[], None]] = set()
        self._fault_words: dict[tuple[str, ...], Lease] = {}
        self._unread: set[tuple[str, ...]] = set()

    def run(self, plan: Plan, values: Sequence[object], slots: list[Any]) -> Any:
        executable = plan.executable
        functions = (self._programs.get(executable.source) or self._load(executable)) if plan.steps else {}
        for allocation in plan.allocations:
            slots.append(self.pool.lease(allocation.nbytes, allocation.name))
        staging = Staging(self._driver, self.pool, plan.on_host, slots) if plan.on_host else None
        slots.append(self._fault_word(executable.faults) if executable.faults else 0)
        plan.finish(slots)

        waits = plan.returns_to_host
        for operand in plan.on_device:
            if type(array := values[operand.position]) is not self._array_type:
                waits |= self._admit(operand.name, array)
        if plan.geometries:
            self._maps.launch(plan, slots)
        elif not self._graphs.launch(plan, slots):
            for step in plan.steps:
                functions[step.kernel.name].prepared_call(step.grid, step.block, *[slots[n] for n in step.slots])
        if executable.faults:
            self._unread.add(executable.faults)
        if waits:
            self.synchronize()
        if staging:
            staging.copy_back()

        example = values[plan.on_device[0].position] if plan.on_device else None
        objects = list(values)
        for allocation in plan.allocations:
            lease = slots[allocation.position]
            objects.append(self._array(allocation, lease, example) if allocation.is_result else None)
        return plan.result(objects)

    def synchronize(self) -> None:
        self._driver.Context.synchronize()
        number = np.zeros(1, np.int32)
        with _LOCK:
            while self._unread:
                faults = self._unread.pop()
                word = self._fault_words[faults]
                self._driver.memcpy_dtoh(number, word)
                if number[0]:
                    self._driver.memset_d32(word, 0, 1)
                    raise DataError(faults[number[0] - 1])

    def release(self) -> None:
        self._graphs.release()
        self.pool.release()

    def _admit(self, name: str, array: Any) -> bool:
        """Check another library's array. If it has a stream of its own, wait for that, and say so."""
        number = gpu_number(array)
        if number is not None and self._driver.Device(number) != self._driver.Context.get_device():
            raise ArgumentError(f"argument {name} is on GPU {number}, which is not the current one", argument=name)
        if waits := uses_side_stream(array):
            self._driver.Context.synchronize()
        return waits

    def _array(self, allocation: Allocation, lease: Lease, example: Any) -> Any:
        buffer = allocation.buffer
        if example is not None:
            # GPUArray's constructor would take a quarter of a call's time, so one with this layout is copied.
            array = object.__new__(self._array_type)
            array.__dict__ = {**self._fields(buffer.shape, buffer.dtype, buffer.strides), "gpudata": lease}
            return like(example, array)
        array = allocation.on_host()
        if buffer.size:
            self._driver.memcpy_dtoh(host_bytes(array.ctypes.data, allocation.nbytes), lease)
        return array

    def _cubin(self, executable: Executable) -> bytes:
        major, minor = self._driver.Context.get_device().compute_capability()
        return compile_source(executable.source, 10 * major + minor).cubin

    def _load(self, executable: Executable) -> dict[str, Any]:
        for trial in executable.trials:
            if trial not in self._passed:
                trial()
                self._passed.add(trial)
        cubin = self._cubin(executable)
        with _LOCK:
            if executable.source not in self._programs:
                module = self._driver.module_from_buffer(cubin)
                self._programs[executable.source] = {
                    kernel.name: module.get_function(kernel.name).prepare(parameter_format(kernel))
                    for kernel in executable.kernels
                }
            return self._programs[executable.source]

    def _fault_word(self, faults: tuple[str, ...]) -> Lease:
        if faults not in self._fault_words:
            word = self.pool.lease(4, "the fault word")
            self._driver.memset_d32(word, 0, 1)
            self._fault_words.setdefault(faults, word)
        return self._fault_words[faults]
