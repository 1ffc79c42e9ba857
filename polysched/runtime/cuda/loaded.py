"""Code that is loaded into one context of the GPU, and unloaded once no program has a use for it."""

import threading
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

from polysched.codegen.executable import Executable

_Code = TypeVar("_Code")


class Loaded(Generic[_Code]):
    """A program may die on any thread, with no context current. So its code waits for the next load, or a `sweep`."""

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
                    self._unload(self._by_source.pop(source))
