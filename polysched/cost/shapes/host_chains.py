"""On the host: a product that feeds folds, with its whole table in memory or a tile at a time."""

from dataclasses import dataclass

from polysched.cost.host_time import instruction_rate, memory_rate
from polysched.cost.integers import ceil_div
from polysched.model.host import Host

# A stored table is cleared, summed into, and read for an extreme and for the weights, which are stored and read too.
_PASSES = 6


@dataclass(frozen=True)
class HostChain:
    """For each of a `batch`, a table of `rows` by `columns` with `depth` terms each, and `width` results in a row."""

    batch: int
    rows: int
    columns: int
    depth: int
    width: int
    itemsize: int


def is_faster_in_one_pass(host: Host, shape: HostChain, lanes: int) -> bool:
    """Each block of so many rows reads the columns' operands again, and the last computes its padding too.

    A table that dwarfs both the cache and its operands is never stored, whatever the time: it may not fit in memory.
    """
    line = shape.batch * shape.columns * shape.itemsize
    table, operands = line * shape.rows, line * (shape.depth + shape.width)
    if table > max(host.last_cache_bytes, 4 * operands):
        return True
    row_seconds = operands / shape.itemsize / instruction_rate(host, 1, shape.itemsize)
    blocks = ceil_div(shape.rows, lanes)
    stored = shape.rows * row_seconds + _PASSES * table / memory_rate(host, 1, 2 * table)
    return blocks * (lanes * row_seconds + operands / memory_rate(host, 1, operands / shape.batch)) < stored
