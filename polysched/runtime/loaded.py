"""Code that is loaded into one context of the GPU, and unloaded once no program has a use for it."""

import threading
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

from polysched.codegen.executable import Executable

_Code = TypeVar("_Code")


class Loaded(Generic[_Code]):
    """A program may die on any thread, with no context current. So its code waits for the next `add` or `sweep`."""

    def __init__(self, unload: Callable[[_Code], object]) -> None:
        self._unload, self._lock = unload, threading.RLock()
        self._by_source: dict[str, _Code] = {}
        self._users: dict[int, tuple[weakref.ref[Executable], _Code]] = {}

    def get(self, executable: Executable) -> _Code | None:
        user = self._users.get(id(executable))
        return user[1] if user and user[0]() is executable else None

    def add(self, executable: Executable, load: Callable[[], _Code]) -> _Code:
        """Programs with one source share its code."""
        with self._lock:
            if executable.source not in self._by_source:
                self.sweep()
                self._by_source[executable.source] = load()
            code = self._by_source[executable.source]
            self._users[id(executable)] = weakref.ref(executable), code
            return code

    def sweep(self) -> None:
        with self._lock:
            self._users = {key: user for key, user in self._users.items() if user[0]() is not None}
            used = {id(code) for _, code in self._users.values()}
            for source in [source for source, code in self._by_source.items() if id(code) not in used]:
                self._unload(self._by_source.pop(source))
