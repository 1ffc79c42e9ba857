"""diskcache, made fit to hold code: it reads only private files, unpickles nothing, and soon gives up on a lock."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import diskcache
from diskcache.core import DBNAME, MODE_BINARY, MODE_RAW

from polysched.runtime.caching.privacy import require_private

_PATIENCE_SECONDS = 0.7
_PAUSE_SECONDS = 0.002
# For so long after a wait in vain, each use of that index tries only once.
_IMPATIENT_SECONDS = 60
_impatient_until: dict[Path, float] = {}


class Locked(Exception):
    """Another process has held the index for longer than any write takes. It may have been stopped."""


def attempts() -> Iterator[None]:
    """Yields at once, and then again and again for as long as another process's lock is worth waiting for."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    yield
    while time.monotonic() < deadline:
        time.sleep(_PAUSE_SECONDS)
        yield


def require_private_index(folder: Path) -> None:
    """SQLite also believes the journals that it finds beside the index."""
    for suffix in "", "-wal", "-shm", "-journal":
        with suppress(FileNotFoundError):
            require_private(folder / (DBNAME + suffix))


class Store(diskcache.Cache):  # type: ignore[misc]
    """Bytes by key, of which the oldest go first. Threads need a lock: they share one connection to the index."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self.folder, self.most_bytes, self._index = folder, most_bytes, folder / DBNAME
        with suppress(FileExistsError):  # SQLite gives its journals the same mode.
            os.close(os.open(self._index, os.O_CREAT | os.O_EXCL, 0o600))
        self._connection = sqlite3.connect(self._index, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            super().__init__(folder, disk=_Files, size_limit=most_bytes)
        except BaseException:
            self.disconnect()
            raise

    def is_deleted(self) -> bool:
        return not self._index.exists()

    def disconnect(self) -> None:
        self._connection.close()

    def _sql(self, *statement: Any) -> sqlite3.Cursor:
        """diskcache runs each statement through this. Left alone it retries for a minute, whatever its `timeout`."""
        for _ in attempts():
            try:
                return self._connection.execute(*statement)
            except sqlite3.OperationalError as error:
                if not error.sqlite_errorname.startswith("SQLITE_BUSY"):
                    raise
            if time.monotonic() < _impatient_until.get(self.folder, 0):
                raise Locked
        _impatient_until[self.folder] = time.monotonic() + _IMPATIENT_SECONDS
        raise Locked


class _Files(diskcache.Disk):  # type: ignore[misc]
    """An entry is in the index if it is small, and otherwise in a file two folders down."""

    def store(self, value: bytes, read: bool, key: object = None) -> tuple[int, int, str | None, object]:
        size, mode, filename, inline = super().store(value, read, key)
        for path in self._way_to(filename):
            path.chmod(0o700 if path.is_dir() else 0o600)
        return size, mode, filename, inline

    def fetch(self, mode: int, filename: str | None, value: object, read: bool) -> object:
        if mode not in (MODE_RAW, MODE_BINARY):
            return None
        for path in self._way_to(filename):
            require_private(path)
        return super().fetch(mode, filename, value, read)

    def _way_to(self, filename: str | None) -> list[Path]:
        """The folders below the cache's, and then the file."""
        parts = Path(filename or "").parts
        return [Path(self._directory, *parts[: n + 1]) for n in range(len(parts))]
