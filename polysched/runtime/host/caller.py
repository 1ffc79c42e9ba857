"""What native code is told of the thread that calls it, so that it can let go of the GIL and still heed Ctrl-C.

Python's handlers of signals run only on the main thread, and only when it asks for them. So a long call on that thread
takes the GIL back now and then and asks. If a handler raises, the call returns early, and ctypes passes the exception
on. No handler is installed or replaced, and any signal counts, as it would in a loop of Python's.
"""

import ctypes
import multiprocessing
import os
import struct
import threading
from functools import lru_cache
from pathlib import Path

from polysched.process.forks import IMPORTED_IN

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags that Linux keeps for a task.


def caller() -> bytes:
    """A `ps::Caller` of codegen/cpu/caller.h, for a function of a `ctypes.PyDLL`."""
    return _caller(os.getpid(), threading.get_ident())


@lru_cache(maxsize=256)
def _caller(process: int, thread: int) -> bytes:
    is_first = threading.get_native_id() == process
    handles_signals = is_first or thread == threading.main_thread().ident
    check = _address("PyErr_CheckSignals") if handles_signals else 0
    # The thread that forked is its child's first.
    has_forked = is_first and _is_forked()
    return struct.pack("PPP?0P", _address("PyEval_SaveThread"), _address("PyEval_RestoreThread"), check, has_forked)


def _is_forked() -> bool:
    """Whether this process is a copy of another, even one that had not imported polysched."""
    if os.getpid() != IMPORTED_IN:
        return True
    after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2]
    if flags := int(after_name.split()[6]):
        return bool(flags & _FORKED_WITHOUT_EXEC)
    return multiprocessing.parent_process() is not None  # Some sandboxes report no flags.


def _address(function: str) -> int | None:
    return ctypes.cast(ctypes.pythonapi[function], ctypes.c_void_p).value
