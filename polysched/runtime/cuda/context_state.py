"""What is kept in each context between calls: loaded code, spare memory, graphs and fault words.

The state holds the driver's own handles, which keep no context alive. When a user destroys a context, the driver takes
back all that is in it, and its state is forgotten.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from polysched.codegen.executable import Executable
from polysched.runtime.cuda import contexts
from polysched.runtime.cuda.driver import INVALID_VALUE, DriverError, bindings, call, start
from polysched.runtime.cuda.faults import FaultWords
from polysched.runtime.cuda.graphs import Graphs
from polysched.runtime.cuda.launchers import DriverLauncher, PyCudaLauncher
from polysched.runtime.cuda.nvrtc import compile_source
from polysched.runtime.cuda.pool import Pool
from polysched.runtime.cuda.streams import Fence

_LOCK = threading.RLock()
# By the number of the context. A forked process has none.
_states: dict[int, ContextState] = {}
os.register_at_fork(after_in_child=_states.clear)


class ContextState:
    """It is made, and all of its methods but `is_alive` run, with its context current."""

    def __init__(self, context: int) -> None:
        self.context, self.gpu = context, int(call("cuCtxGetDevice"))
        self.thread = threading.current_thread()
        self.is_primary = contexts.is_primary(context, self.gpu)
        self.pool, self.fence = Pool(), Fence()
        self.faults = FaultWords(self.pool)
        self.by_driver = DriverLauncher(self._cubin)
        self.graphs = Graphs(self.by_driver)
        # A module of PyCUDA's holds its context alive, which does no harm only in a primary one.
        self.by_pycuda = PyCudaLauncher(self.gpu, self._cubin) if self.is_primary else None
        self.passed_checks: set[Callable[[], None]] = set()
        if self.is_primary:
            contexts.primary_context(self.gpu)  # From now on it outlives those who made it.
            # Never destroyed: at exit PyCUDA warns of each module whose context another thread made.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        else:
            # The handle of a dead context is not safe to pass to the driver, but any address is.
            self._sentinel = self.pool.lease(1, "a context's sentinel")
            self._sentinel_id = contexts.pointer_attribute("BUFFER_ID", self._sentinel)

    def is_alive(self) -> bool:
        try:
            return self.is_primary or contexts.pointer_attribute("BUFFER_ID", self._sentinel) == self._sentinel_id
        except DriverError as error:
            if error.status != INVALID_VALUE:
                raise
            return False

    def release(self) -> None:
        self.graphs.release()
        self.by_driver.loaded.sweep()
        if self.by_pycuda:
            self.by_pycuda.loaded.sweep()
        self.pool.release()

    def _cubin(self, executable: Executable) -> bytes:
        attributes = bindings().CUdevice_attribute
        major = call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, self.gpu)
        minor = call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, self.gpu)
        return compile_source(executable.source, 10 * major + minor).cubin


def state_of(context: int) -> ContextState:
    """The context must be current."""
    key = contexts.number_of(context)
    if key not in _states:
        with _LOCK:
            if key not in _states:
                _forget_dead()
                # A primary context that was reset has its old handle, and nothing of what was in it.
                for old in [old for old, state in _states.items() if state.context == context]:
                    del _states[old]
                _states[key] = ContextState(context)
    return _states[key]


@contextmanager
def default_context() -> Iterator[ContextState]:
    """Makes current the context that a call on NumPy arrays would run in."""
    start()
    context = contexts.current_context() or contexts.primary_context(0)
    with contexts.made_current(context):
        yield state_of(context)


def synchronize() -> None:
    """Wait for every call, on every GPU. Raises `DataError` if a kernel has met a bad value since the last wait."""
    _everywhere(lambda state: state.faults.synchronize())


def release_device_memory() -> None:
    """Give the driver the device memory and the graphs that are kept for later calls."""
    _everywhere(ContextState.release)


def _everywhere(action: Callable[[ContextState], None]) -> None:
    """In each context that a call has used, but for another thread's own, which that thread may destroy at any time."""
    if not _states:
        return
    _forget_dead()
    current = contexts.current_context()
    for state in list(_states.values()):
        if state.is_primary or state.context == current or state.thread is threading.current_thread():
            with contexts.made_current(state.context):
                action(state_of(state.context))


def _forget_dead() -> None:
    with _LOCK:
        for key, state in list(_states.items()):
            if not state.is_alive():
                del _states[key]
