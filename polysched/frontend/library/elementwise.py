"""A function of numbers, applied to each element of arrays of one shape."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def apply_to_elements(function: Callable[..., Any], arrays: Sequence[Any], result_type: Any) -> Any:
    out = np.empty(arrays[0].shape, result_type)
    for item in np.ndindex(out.shape):
        out[item] = result_type(function(*[array[item] for array in arrays]))
    return out


def on_items(function: Any, *numbers: Any) -> Any:
    """`np.vectorize` gives its function Python's numbers."""
    return function(*[number.item() for number in numbers])
