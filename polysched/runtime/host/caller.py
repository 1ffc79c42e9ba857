"""What native code is told of the thread that calls it, so that it can let go of the GIL and still heed Ctrl-C.

Python's handlers of signals run only on the main thread, and only when it asks for them. So a long call on that thread
takes the GIL back now and then and asks. If a handler raises, the call returns early, and ctypes passes the exception
on. No handler is installed or replaced, and any signal counts, as it would in a loop of Python's.
"""

import ctypes
import os
import struct
import threading
from functools import lru_cache


@lru_cache(maxsize=256)
def caller(thread: int) -> bytes:
    """The `ps::Caller` of codegen/cpu/caller.h for this thread, which is `threading.get_ident()`."""
    handles_signals = threading.get_native_id() == os.getpid() or thread == threading.main_thread().ident
    check = _address("PyErr_CheckSignals") if handles_signals else 0
    return struct.pack("PPP", _address("PyEval_SaveThread"), _address("PyEval_RestoreThread"), check)


def _address(function: str) -> int | None:
    return ctypes.cast(ctypes.pythonapi[function], ctypes.c_void_p).value


os.register_at_fork(after_in_child=caller.cache_clear)  # The thread that forked is its child's main one.
