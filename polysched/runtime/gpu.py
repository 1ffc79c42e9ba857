"""Carrying out a plan with PyCUDA.

A call runs in the context that PyCUDA has current on this thread. If there is none, or the arrays are elsewhere, it
pushes the primary context of their GPU, which PyTorch and CuPy use too, and pops it again: PyCUDA aborts a thread that
ends with one pushed.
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
from polysched.errors import DataError, ToolError
from polysched.runtime.graphs import Graphs
from polysched.runtime.kinds import allocated_by, host_bytes, like
from polysched.runtime.loaded import Loaded
from polysched.runtime.nvrtc import check_driver, compile_source
from polysched.runtime.plan import Allocation, Plan, parameter_format
from polysched.runtime.pool import Lease, Pool
from polysched.runtime.staging import Staging
from polysched.runtime.streams import Fence, gpu_of, lie_in, needs_primary_context, streams_of
from polysched.runtime.targets import driver_version, require_gpu
from polysched.runtime.tensor_maps import MapLauncher

_LOCK = threading.RLock()
_gpu: _Gpu | None = None


def run(plan: Plan, values: Sequence[object], slots: list[Any]) -> Any:
    """Returns once the launches are queued, unless a NumPy array has to come back."""
    return _in_context(lambda session: session.run(plan, values, slots), lambda gpu: gpu.place(plan, values, slots))


def synchronize() -> None:
    """Wait for every call, on every GPU. Raises `DataError` if a kernel has met a bad value since the last wait."""
    if _gpu:
        _everywhere(_gpu, _Session.synchronize)


def release_memory() -> None:
    """Give the driver the device memory and the graphs that are kept for later calls, for other libraries to use."""
    if _gpu:
        _everywhere(_gpu, _Session.release)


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


def _everywhere(gpu: _Gpu, action: Callable[[_Session], None]) -> None:
    """In the current context, and in each primary one that a call has borrowed."""
    for number in [*gpu.primaries] if gpu.driver.Context.get_current() is None else [None, *gpu.primaries]:
        _in_context(action, lambda _: number)  # noqa: B023


def _in_context(action: Callable[[_Session], Any], place: Callable[[_Gpu], int | None]) -> Any:
    gpu, pushed = _gpu or _start(), False
    try:
        session, pushed = gpu.enter(place(gpu))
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
        self.primaries: dict[int, Any] = {}
        self._sessions: dict[int, _Session] = {}
        # Never destroyed: at exit PyCUDA warns of each object whose context another thread made, and the driver
        # takes everything back anyway.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def place(self, plan: Plan, values: Sequence[object], slots: Sequence[Any]) -> int | None:
        """The GPU in whose primary context a call must run, or None if the current context will do."""
        current = self.driver.Context.get_current()
        if current is not None and (not plan.visitors or lie_in(current.handle, plan, slots)):
            return None  # As with PyCUDA's own operations, a GPUArray is taken to belong to the current context.
        number = gpu_of(plan, values, slots)
        visitors = (values[one.position] for one in plan.visitors)
        if number is None or current is None or any(map(needs_primary_context, visitors)):
            return number
        return None if self.driver.Device(number) == self.driver.Context.get_device() else number

    def enter(self, number: int | None = None) -> tuple[_Session, bool]:
        """The session of that GPU's primary context, or else of the current one, and whether it has to be popped."""
        context = self.driver.Context.get_current() if number is None else None
        if pushed := context is None:
            number = number or 0
            if number not in self.primaries:
                self.primaries.setdefault(number, self.driver.Device(number).retain_primary_context())
            context = self.primaries[number]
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
        self._fence = Fence()
        self._fields = lru_cache(1024)(
            lambda shape, dtype, strides: vars(array_type(shape, dtype, gpudata=0, strides=strides))
        )
        # PyCUDA unloads a module when its last function is dropped. Launches may still be queued then.
        self._programs: Loaded[dict[str, Any]] = Loaded(lambda _: driver.Context.synchronize())
        self._passed: set[Callable[[], None]] = set()
        self._fault_words: dict[tuple[str, ...], Lease] = {}
        self._unread: set[tuple[str, ...]] = set()

    def run(self, plan: Plan, values: Sequence[object], slots: list[Any]) -> Any:
        executable = plan.executable
        functions = (self._programs.get(executable) or self._load(executable)) if plan.steps else {}
        example = values[plan.on_device[0].position] if plan.on_device else None
        streams, hidden = streams_of(values[one.position] for one in plan.visitors) if plan.visitors else ((), False)
        made = {}
        for allocation in plan.allocations:
            if plan.visitors and allocation.is_result and (found := allocated_by(example, allocation.buffer)):
                made[allocation.position], address = found
            else:
                lent = allocation.is_result and (hidden or bool(streams))
                address = self.pool.lease(allocation.nbytes, allocation.name, lent)
            slots.append(address)
        staging = Staging(self._driver, self.pool, plan.on_host, slots) if plan.on_host else None
        slots.append(self._fault_word(executable.faults) if executable.faults else 0)
        plan.finish(slots)

        if streams:
            self._fence.enter(streams)
        if plan.geometries:
            self._maps.launch(plan, slots)
        elif not self._graphs.launch(plan, slots):
            for step in plan.steps:
                functions[step.kernel.name].prepared_call(step.grid, step.block, *[slots[n] for n in step.slots])
        if streams:
            self._fence.leave(streams)
        if executable.faults:
            self._unread.add(executable.faults)
        if plan.returns_to_host or hidden:
            self.synchronize()
        if staging:
            staging.copy_back()

        objects = list(values)
        for allocation in plan.allocations:
            if allocation.is_result and allocation.position not in made:
                made[allocation.position] = self._array(allocation, slots[allocation.position], example, hidden)
            objects.append(made.get(allocation.position))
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
        self._programs.sweep()
        self.pool.release()

    def _array(self, allocation: Allocation, lease: Lease, example: Any, finished: bool) -> Any:
        buffer = allocation.buffer
        if example is not None:
            # GPUArray's constructor would take a quarter of a call's time, so one with this layout is copied.
            array = object.__new__(self._array_type)
            array.__dict__ = {**self._fields(buffer.shape, buffer.dtype, buffer.strides), "gpudata": lease}
            return like(example, array) if finished else array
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

        def functions() -> dict[str, Any]:
            try:
                module = self._driver.module_from_buffer(cubin)
            except self._driver.Error:
                check_driver(driver_version())
                raise
            return {
                one.name: module.get_function(one.name).prepare(parameter_format(one)) for one in executable.kernels
            }

        return self._programs.add(executable, functions)

    def _fault_word(self, faults: tuple[str, ...]) -> Lease:
        if faults not in self._fault_words:
            word = self.pool.lease(4, "the fault word")
            self._driver.memset_d32(word, 0, 1)
            self._fault_words.setdefault(faults, word)
        return self._fault_words[faults]
