"""Schedules and compiled code, kept on disk under a digest of all that went into them. Processes may share the folder.

The cache only saves time. Where it cannot be read or written, is locked, or could have been written by another user,
the logger says so once, and code is compiled again.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from polysched.errors import ToolError
from polysched.process.forks import BEFORE_FORK, POSTPONED
from polysched.process.progress import doing
from polysched.runtime.caching.privacy import NotPrivate, make_folder, require_private_folder
from polysched.runtime.caching.store import Locked, Store, require_private_index

_USUAL_MEGABYTES = 1024
_warned: set[tuple[Path, str]] = set()
_open: Store | None = None


def folder() -> Path:
    return Path(os.environ.get("POLYSCHED_CACHE_DIR") or platformdirs.user_cache_dir("polysched")).absolute()


def private_folder() -> Path:
    """The folder, made if need be, by a path that no other user can lead elsewhere. Raises `NotPrivate` otherwise."""
    path = Path(os.path.expandvars(folder())).resolve()  # diskcache expands variables.
    make_folder(path)
    require_private_folder(path)
    return path


def limit() -> int:
    """In bytes."""
    text = os.environ.get("POLYSCHED_CACHE_MB") or str(_USUAL_MEGABYTES)
    if not text.isdecimal():
        raise ToolError("cache", f"POLYSCHED_CACHE_MB must be a whole number of megabytes, not {text!r}")
    return int(text) << 20


def cached(inputs: tuple[object, ...], build: Callable[[], bytes]) -> bytes:
    """What `build`, which runs a compiler, returned for these inputs, now or before."""
    if (value := lookup(inputs)) is None:
        with doing("running the compiler"):
            value = build()
        remember(inputs, value)
    return value


def lookup(inputs: tuple[object, ...]) -> bytes | None:
    """None too if the entry has been damaged."""
    key, entry = _key(inputs), None
    with tolerating_failure():
        entry = store().get(key)
    return entry[32:] if isinstance(entry, bytes) and entry[:32] == _seal(key, entry[32:]) else None


def remember(inputs: tuple[object, ...], value: bytes) -> None:
    key = _key(inputs)
    with tolerating_failure():
        store().set(key, _seal(key, value) + value)
        store().cull()


def store() -> Store:
    """For use under `tolerating_failure`."""
    global _open
    path, most_bytes = private_folder(), limit()
    require_private_index(path)
    if _open is None or (_open.folder, _open.most_bytes) != (path, most_bytes) or _open.is_deleted():
        close()
        _open = Store(path, most_bytes)
    return _open


def close() -> None:
    """The next use opens the index again."""
    global _open
    with POSTPONED:
        closing, _open = _open, None
        if closing is not None:
            closing.disconnect()


@contextmanager
def tolerating_failure() -> Iterator[None]:
    """Gives the block the cache to itself, and leaves it if the cache cannot be used."""
    try:
        with POSTPONED:
            try:
                yield
            except BaseException:
                close()  # Ends any transaction that was cut short.
                raise
    except ToolError:
        raise
    except Locked:
        _warn("another process has locked it", "Code is compiled again until that one lets go.")
    except NotPrivate as error:
        _warn(error, "Take that access away if you trust what it holds, or set POLYSCHED_CACHE_DIR.")
    except Exception as error:  # diskcache keeps its settings in the index, so damage there can raise anything.
        _warn(error, "Delete it, or set POLYSCHED_CACHE_DIR.")


def _warn(cause: object, cure: str) -> None:
    if (folder(), cure) not in _warned:
        _warned.add((folder(), cure))
        message = "polysched: the cache in %s cannot be used (%s). %s"
        logging.getLogger("polysched").warning(message, folder(), cause, cure)


def _key(inputs: tuple[object, ...]) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def _seal(key: str, value: bytes) -> bytes:
    """It covers the key, so that a damaged index cannot lead to another whole entry."""
    return hashlib.sha256(key.encode() + value).digest()


# SQLite's locks stay with the parent, while a child that had the connection would believe that it held them.
BEFORE_FORK.append(close)
