"""The library functions that call one of the user's on each item: `np.vectorize`, and `min` and `max` by a key."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from polysched.errors import Unsupported
from polysched.frontend.library.elementwise import apply_to_elements, on_items
from polysched.frontend.python.control import lookups
from polysched.frontend.python.numbers.scalar_functions import number, vectorized_erf
from polysched.frontend.python.outside.guards import MISSING, Guards
from polysched.frontend.tracing.conversions import tensor
from polysched.frontend.tracing.dtype_rules import dtype_of
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.unions import cases_of

# The interpreter's way to call a function on positional and keyword arguments.
_Call = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def vectorized(recorder: Recorder, guards: Guards, call: _Call, function: np.vectorize, args: tuple[Any, ...]) -> Any:
    names = "pyfunc", "otypes", "excluded", "signature"
    inner, otypes, excluded, signature = (guards.attribute(function, name) for name in names)
    if excluded or signature:
        raise Unsupported("np.vectorize with excluded= or signature=", hint="Use a loop.")
    if inner is math.erf or inner is math.erfc:
        return vectorized_erf(recorder, function, *args)
    arrays = np.broadcast_arrays(*(tensor(recorder, each) for each in args))
    if not otypes:  # A call on the first elements gives the dtype.
        first = call(inner, tuple(array.flat[0] for array in arrays), {})
        otypes = list({dtype_of(case.value) for case in cases_of(recorder, number(recorder, first))})
    if len(otypes) > 1:
        raise Unsupported("np.vectorize of a function whose type depends on data", hint="Give one type in otypes=.")
    return call(apply_to_elements, (functools.partial(on_items, inner), arrays, np.dtype(otypes[0]).type), {})


def extreme(
    recorder: Recorder, call: _Call, greatest: bool, items: list[Any], key: Any = None, default: Any = MISSING
) -> Any:
    if not items and default is MISSING:
        raise ValueError("There is no extreme of no items.")
    keys = items if key is None else [call(key, (item,), {}) for item in items]
    return lookups.extreme(recorder, items, keys, greatest) if items else default
