"""Compiled code, kept on disk under a digest of everything that went into it. Processes may share the folder."""

import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import diskcache
import platformdirs

from polysched.errors import ToolError


def folder() -> Path:
    return Path(os.environ.get("POLYSCHED_CACHE_DIR") or platformdirs.user_cache_dir("polysched")).absolute()


def cached(inputs: tuple[object, ...], build: Callable[[], bytes]) -> bytes:
    """What `build` returned for these inputs, now or before. An entry that has been damaged is built again."""
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()
    with using_folder() as path:
        entry: bytes = _store(path).get(key, b"", retry=True)
    digest, value = entry[:32], entry[32:]
    if digest != hashlib.sha256(value).digest():
        value = build()
        with using_folder() as path:
            _store(path).set(key, hashlib.sha256(value).digest() + value, retry=True)
    return value


@contextmanager
def using_folder() -> Iterator[Path]:
    """The cache's folder. A failure to use it becomes a `ToolError`."""
    try:
        yield folder()
    except (OSError, sqlite3.Error) as error:
        message = f"the cache in {folder()} cannot be used ({error}). Delete it, or set POLYSCHED_CACHE_DIR."
        raise ToolError("cache", message) from error


@cache
def _store(path: Path) -> diskcache.Cache:
    return diskcache.Cache(path)  # Holds 1 GiB, and drops the oldest entries first.
