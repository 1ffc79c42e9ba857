"""Python's containers where data picks the item: `moves[k]`, `weights[key]`, `max(items, key=...)`.

Each is a chain of selections, so the items have to be alike: numbers, arrays of one shape, or tuples of those.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from polysched.errors import Unsupported
from polysched.frontend.limits import MAX_ITERATIONS
from polysched.frontend.python.control.conditions import condition_of, merge
from polysched.frontend.python.numbers.scalar_functions import to_bool
from polysched.frontend.tracing.booleans import any_true
from polysched.frontend.tracing.conversions import read
from polysched.frontend.tracing.dtype_rules import dtype_of
from polysched.frontend.tracing.queries import is_number, is_traced
from polysched.frontend.tracing.recorder import Recorder
from polysched.model.dtypes import BOOL


def looked_up(recorder: Recorder, container: Sequence[Any] | Mapping[Any, Any], key: Any) -> Any:
    """`container[key]`, for a number that depends on data."""
    if not 0 < len(container) <= MAX_ITERATIONS:
        raise Unsupported(f"picking one of {len(container)} items by data", hint="Put them in an array.")
    if isinstance(container, Mapping):
        options = [(to_bool(recorder, key == each), item) for each, item in container.items() if is_number(each)]
        fault = "a key is not in the dict"
    elif dtype_of(key).kind in "iub":
        ends = ((key == n) | (key == n - len(container)) for n in range(len(container)))
        options = [(to_bool(recorder, is_it), item) for is_it, item in zip(ends, container, strict=True)]
        fault = f"an index is out of bounds for a {type(container).__name__}"
    else:
        raise TypeError(f"An index must be an integer, not {dtype_of(key)}.")
    recorder.assertion(read(recorder, any_true(is_it for is_it, _ in options), BOOL), fault)
    found = options[-1][1]
    for is_it, item in reversed(options[:-1]):
        found = _either(recorder, is_it, item, found)
    return found


def _either(recorder: Recorder, test: Any, a: Any, b: Any) -> Any:
    condition = condition_of(recorder, test)
    return merge(recorder, condition, a, b) if condition.decided is None else a if condition.decided else b


def _comes_before(recorder: Recorder, a: Any, b: Any) -> Any:
    """`a < b`, where the first items that differ decide between tuples."""
    if not isinstance(a, tuple) or not isinstance(b, tuple):
        return to_bool(recorder, a < b)
    found: Any = len(a) < len(b)
    for x, y in reversed(list(zip(a, b, strict=False))):
        if is_traced((x, y)) and not (is_number(x) and is_number(y)):
            raise Unsupported("comparing tuples that hold more than numbers", hint="Compare them by a key.")
        found = _either(recorder, x != y, _comes_before(recorder, x, y), found)
    return found


def extreme(recorder: Recorder, items: Sequence[Any], keys: Sequence[Any], greatest: bool) -> Any:
    """The first of the items whose key no other beats."""
    best, its_key = items[0], keys[0]
    for item, other in zip(items[1:], keys[1:], strict=True):
        beats = _comes_before(recorder, *((its_key, other) if greatest else (other, its_key)))
        best, its_key = _either(recorder, beats, (item, other), (best, its_key))
    return best
