"""Which helper in `helpers/atomics.cuh` makes an atomic update."""

import numpy as np

from polysched.codegen.c.constants import memory_type
from polysched.model.arrays import Array
from polysched.model.dtypes import is_float

# For floats: whether the larger wins, a NaN in the element stays, and a NaN among the terms enters.
_EXTREMES = {
    "maximum": "true, true, true",
    "minimum": "false, true, true",
    "fmax": "true, false, false",
    "fmin": "false, false, false",
    "greater": "true, true, false",
    "less": "false, true, false",
}
_ON_INTEGERS = {"fmax": "maximum", "fmin": "minimum"}


def atomic_helper(operator: str, array: Array) -> str:
    dtype = array.dtype
    if is_float(dtype) and operator in _EXTREMES:
        bits = np.dtype(f"u{dtype.itemsize}")
        infinity = int(np.array(np.inf, dtype).view(bits))
        return f"ps::atomic_extreme<{memory_type(bits)}, {infinity:#x}, {_EXTREMES[operator]}>"
    if operator == "add" and array.scope == "shared" and dtype.kind in "iu" and dtype.itemsize == 8:
        return "ps::atomic_add_by_words"
    return f"ps::atomic_{_ON_INTEGERS.get(operator, operator)}"
