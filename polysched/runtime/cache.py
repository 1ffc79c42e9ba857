"""Compiled code, kept on disk under a digest of everything that went into it. Processes may share the folder.

The cache only saves time. Where it cannot be read or written, the logger says so once, and code is compiled again.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import diskcache
import platformdirs

from polysched.errors import ToolError

_USUAL_MEGABYTES = 1024
_warned: set[Path] = set()


def folder() -> Path:
    return Path(os.environ.get("POLYSCHED_CACHE_DIR") or platformdirs.user_cache_dir("polysched")).absolute()


def limit() -> int:
    """In bytes."""
    text = os.environ.get("POLYSCHED_CACHE_MB") or str(_USUAL_MEGABYTES)
    if not text.isdecimal():
        raise ToolError("cache", f"POLYSCHED_CACHE_MB must be a whole number of megabytes, not {text!r}")
    return int(text) << 20


def cached(inputs: tuple[object, ...], build: Callable[[], bytes]) -> bytes:
    """What `build` returned for these inputs, now or before. An entry that has been damaged is built again."""
    key, entry = hashlib.sha256(repr(inputs).encode()).hexdigest(), None
    with tolerating_failure():
        entry = store().get(key, retry=True)
    if isinstance(entry, bytes) and entry[:32] == _seal(key, entry[32:]):
        return entry[32:]
    value = build()
    with tolerating_failure():
        store().set(key, _seal(key, value) + value, retry=True)
        store().cull(retry=True)
    return value


def store() -> diskcache.Cache:
    """It drops the oldest entries first."""
    return _opened(folder(), limit())


@contextmanager
def tolerating_failure() -> Iterator[None]:
    """Leaves the block if the folder is full, read-only or damaged."""
    try:
        yield
    except ToolError:
        raise
    except Exception as error:  # diskcache keeps its settings in the index, so damage there can raise anything.
        if folder() not in _warned:
            _warned.add(folder())
            message = "polysched: the cache in %s cannot be used (%s). Delete it, or set POLYSCHED_CACHE_DIR."
            logging.getLogger("polysched").warning(message, folder(), error)


def _seal(key: str, value: bytes) -> bytes:
    """It covers the key, so that a damaged index cannot lead to another whole entry."""
    return hashlib.sha256(key.encode() + value).digest()


@cache
def _opened(path: Path, most_bytes: int) -> diskcache.Cache:
    return diskcache.Cache(path, size_limit=most_bytes)
