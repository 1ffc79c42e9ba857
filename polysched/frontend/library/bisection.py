"""Where values fall in a sorted table.

The number of entries before a value is found a bit at a time, from the highest. That takes the same number of steps for
every value, so neighbouring threads stay together:

    table 1 3 5 7 9 11 13, value 6:      4 entries? 7 is not less.      2? 3 is.      3? 5 is, so the count is 3.
"""

from typing import Any

import numpy as np


def count_before(table: Any, value: Any, bits: int, inclusive: bool) -> Any:
    """How many entries are less than `value`, or also equal if `inclusive`. NaN sorts last. The length has `bits`."""
    count: Any = np.int64(0)
    if len(table) > 0:
        for bit in range(bits - 1, -1, -1):
            tried = np.minimum(count + (np.int64(1) << bit), len(table))
            entry = table[tried - 1]
            is_before = (entry <= value) | np.isnan(value) if inclusive else ~(entry >= value) & ~np.isnan(entry)
            count = np.where(is_before, tried, count)[()]
    return count


def search(table: Any, values: Any, bits: int, inclusive: bool) -> Any:
    positions = np.empty(values.shape, np.int64)
    for item in np.ndindex(values.shape):
        positions[item] = count_before(table, values[item], bits, inclusive)
    return positions
