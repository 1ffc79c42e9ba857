"""Whether a substitution with a single right side gains from tiles of pivots, though it has no contraction.

In one block, all of the matrix passes through one multiprocessor. Tiles share it out over the device, at the price of
two launches each. The pivots wait for one another either way, so that time is left out.
"""

from polysched.cost import gpu_time
from polysched.cost.integers import ceil_div
from polysched.model.device import Device


def tiles_repay_launches(problems: int, row_bytes: float, size: int, device: Device) -> bool:
    """For tiles of `size` pivots, each of which has terms of `row_bytes` in each of so many `problems`."""
    by_all = size * row_bytes / gpu_time.cache_rate(device)
    in_blocks = by_all * device.multiprocessors * ceil_div(problems, device.multiprocessors)
    return 2 * gpu_time.launch_seconds(device, gpu_time.GRAPH_LAUNCHES) + by_all * problems < in_blocks
