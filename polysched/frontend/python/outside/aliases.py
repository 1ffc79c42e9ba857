"""Memory that a function reaches in two ways: from outside, and as an argument or a result.

An array from outside is a constant of the program. That is wrong if the program writes to it through an argument, and
a result that Python gives as a view of it must not be a copy.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from polysched.arguments.buffers import Buffer, describe, overlaps
from polysched.arguments.snapshots import BUFFERS
from polysched.errors import ArgumentError


def _memory(value: Any) -> Buffer | None:
    if isinstance(value, BUFFERS):
        array = np.asarray(value)
        return None if array.dtype.hasobject else describe(array)
    with suppress(ArgumentError):
        return describe(value)
    return None


def has_memory(value: object) -> bool:
    return isinstance(value, BUFFERS) or hasattr(type(value), "__dlpack__")


def share_memory(a: object, b: object) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and not np.may_share_memory(a, b):
        return False
    first, second = _memory(a), _memory(b)
    return first is not None and second is not None and overlaps(first, second)


def views_in(result: Any, outside: Iterable[object]) -> Any:
    """The containers of `result`, with the arrays that are views of `outside`, and None for all else."""
    if isinstance(result, np.ndarray):
        sources = [each for each in outside if each is result or share_memory(result, each)]
        if not sources:
            return None
        if any(each is result for each in sources):
            return result
        # While tracing, NumPy's functions see read-only views, and so give them.
        view = result.view()
        if 0 not in view.strides and all(np.asarray(each).flags.writeable for each in sources):
            with suppress(ValueError):
                view.flags.writeable = True
        return view
    if not isinstance(result, tuple | list | dict):
        return None
    found = {key: view for key, item in _entries(result) if (view := views_in(item, outside)) is not None}
    return found or None


def with_views(result: Any, views: Any) -> Any:
    """What a program has returned, with what `views_in` found in the places of its copies."""
    if not isinstance(views, dict):
        return result if views is None else views
    items = {key: with_views(item, views.get(key)) for key, item in _entries(result)}
    return items if isinstance(result, dict) else type(result)(items.values())


def _entries(container: Any) -> Iterator[tuple[Any, Any]]:
    return iter(container.items()) if isinstance(container, dict) else enumerate(container)
