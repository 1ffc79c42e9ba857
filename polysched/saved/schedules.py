"""What `auto` chose and the code that came of it, kept in the cache for later processes.

The key is the traced program itself, so whatever a function reads from outside has already had its effect. With it go
the target, the device, the numerics, the example sizes, and the text of polysched.
"""

import hashlib
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import islpy as isl
import numpy as np

from polysched.codegen.executable import Executable
from polysched.model.expressions import Expression, postorder
from polysched.model.host import Host
from polysched.model.index import Index
from polysched.model.signature import ConstantResult, ScalarParameter, Signature
from polysched.model.state import State
from polysched.runtime.caching.cache import lookup, remember

_PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class Entry:
    """`steps` is JSON. An executable that `is_native` to the host comes back without its `for_gpu`.

    Its kernels come back without their IR, which no call needs.
    """

    steps: str
    notes: tuple[str, ...]
    reasons: tuple[str, ...]
    executable: Executable
    is_native: bool


def key_of(state: State, host: Host | None, examples: Mapping[str, int]) -> tuple[object, ...]:
    program = replace(state, signature=_for_kernels(state.signature), before=None)
    digest = hashlib.sha256(_Spelling().of(program).encode("utf-8", "backslashreplace")).hexdigest()
    return "schedule", _release(), digest, host, sorted(examples.items())


def load(key: tuple[object, ...], signature: Signature) -> Entry | None:
    """The cache gives only what this user has stored, and whole. It is trusted as it is with machine code."""
    if (stored := lookup(key)) is None:
        return None
    entry: Entry = pickle.loads(stored)
    return replace(entry, executable=replace(entry.executable, signature=signature))


def save(key: tuple[object, ...], entry: Entry) -> None:
    kernels = tuple(replace(kernel, code=None) for kernel in entry.executable.kernels)
    bare = replace(entry.executable, kernels=kernels, signature=_for_kernels(entry.executable.signature), for_gpu=None)
    remember(key, pickle.dumps(replace(entry, executable=bare)))


def _for_kernels(signature: Signature) -> Signature:
    """Without the user's objects, which need not pickle, and on which no kernel depends."""
    scalars = tuple(parameter for parameter in signature.parameters if isinstance(parameter, ScalarParameter))
    return Signature(signature.name, scalars, ConstantResult(None))


@cache
def _release() -> tuple[object, ...]:
    """A version number would miss an edit, or an install from a later commit."""
    digest = hashlib.sha256()
    for folder, inner, files in os.walk(_PACKAGE):
        inner[:] = sorted(name for name in inner if name != "__pycache__")
        for name in sorted(files):
            with suppress(OSError):  # An editor's lock is a link to nowhere.
                digest.update(os.fsencode(name) + b"\0" + Path(folder, name).read_bytes())
    return digest.hexdigest(), sys.version, isl.__version__, np.__version__


class _Spelling:
    """Text that is the same in any process, and tells apart any two values that differ in a field."""

    def __init__(self) -> None:
        self._numbers: dict[Expression, int] = {}
        self._spellers: dict[type, Callable[[Any], str]] = {Index: cache(lambda value: repr(str(value)))}

    def of(self, value: object) -> str:
        kind = type(value)
        if kind not in self._spellers:
            self._spellers[kind] = self._speller(kind)
        return self._spellers[kind](value)

    def _speller(self, kind: type) -> Callable[[Any], str]:
        if issubclass(kind, Expression):
            return self._expression
        if issubclass(kind, tuple):
            return self._items
        if issubclass(kind, Mapping):
            return lambda value: self._items(value.items())
        if is_dataclass(kind):
            names = [item.name for item in fields(kind)]
            return lambda value: kind.__name__ + self._items([getattr(value, name) for name in names])
        return cache(repr) if issubclass(kind, np.dtype) else repr

    def _items(self, items: Iterable[object]) -> str:
        return f"({','.join(map(self.of, items))})"

    def _expression(self, root: Expression) -> str:
        """Each node is spelt where it is first met, and goes by its number from then on."""
        new = []
        for node in postorder([root], self._numbers.__contains__) if root not in self._numbers else ():
            new.append(type(node).__name__ + self._items(vars(node).values()))
            self._numbers[node] = len(self._numbers)
        return f"{''.join(new)}#{self._numbers[root]}"
