"""What the order of a nest's loops costs: in iterations that wait for one another, and in a warp's memory traffic.

The terms of a sum need not wait, if they may be regrouped.
"""

from collections.abc import Mapping
from math import prod

from polysched.analysis.access_patterns import access_patterns
from polysched.analysis.accumulation import accumulators
from polysched.analysis.regrouping import is_serial
from polysched.cost.gpu_time import SECTOR_BYTES
from polysched.cost.workload import UNKNOWN_EXTENT, Workload
from polysched.model.index import ZERO
from polysched.model.state import State
from polysched.model.tree import Loop

# A warp that reads a word from each of 32 sectors moves this many times the bytes that it uses.
SCATTERED = SECTOR_BYTES // 4
# How much more an access counts for each serial loop around it.
DEEPER = 16


def critical_path(state: State, examples: Mapping[str, int]) -> int:
    """The most iterations of a statement that must follow one another."""
    workload = Workload(state, {**dict.fromkeys(state.sizes.symbols, UNKNOWN_EXTENT), **examples})
    serial = {loop for loop in state.loops.values() if is_serial(state, [loop], accumulators(state, loop))}
    return max(prod(workload.length(loop) for loop in place.loops if loop in serial) for place in state.places)


def warp_traffic(state: State, loop: Loop) -> int:
    """What the accesses under `loop` cost if neighbouring threads take its iterations. A store counts twice."""
    total = 0
    for pattern in access_patterns(state, loop):
        each = 0 if pattern.slope == ZERO else 1 if pattern.is_contiguous else SCATTERED
        total += each * (1 + pattern.access.writes) * DEEPER ** len(state.places_of(pattern.statement)[0].loops)
    return total
