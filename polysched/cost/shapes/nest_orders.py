"""What the order of a nest's loops costs on a GPU, before any loop has threads.

An order decides which iterations wait for one another, and which elements the lanes of a warp touch together.
"""

from collections.abc import Mapping
from math import prod

from polysched.analysis.access_patterns import AccessPattern, access_patterns
from polysched.analysis.accumulation import accumulators
from polysched.analysis.regrouping import is_serial
from polysched.cost import gpu_time
from polysched.cost.gpu_time import SECTOR_BYTES
from polysched.cost.workload import UNKNOWN_EXTENT, Workload
from polysched.model.index import ZERO
from polysched.model.state import State
from polysched.model.tree import Loop


def waiting_seconds(state: State, examples: Mapping[str, int]) -> float:
    """The longest that a statement waits for its own earlier iterations, with threads for all the others.

    The terms of a sum need not wait.
    """
    workload = Workload(state, {**dict.fromkeys(state.sizes.symbols, UNKNOWN_EXTENT), **examples})
    serial = {loop for loop in state.loops.values() if is_serial(state, [loop], accumulators(state, loop))}
    steps = max(prod(workload.length(loop) for loop in place.loops if loop in serial) for place in state.places)
    return steps * gpu_time.CACHE_CYCLES / state.device.hertz


def traffic_seconds(workload: Workload, loop: Loop) -> float:
    """The time to serve the accesses under `loop`, if neighbouring threads take its iterations."""
    state, nbytes = workload.state, 0.0
    for pattern in access_patterns(state, loop):
        nbytes += _bytes_of_a_lane(pattern, state.device.warp_size) * prod(map(workload.length, pattern.place.loops))
    return nbytes / gpu_time.cache_rate(state.device)


def _bytes_of_a_lane(pattern: AccessPattern, lanes: int) -> float:
    """Memory moves in sectors. A store to a part of one fetches the rest first."""
    if pattern.slope == ZERO:
        return SECTOR_BYTES / lanes
    return pattern.array.dtype.itemsize if pattern.is_contiguous else SECTOR_BYTES * (1 + pattern.access.writes)
