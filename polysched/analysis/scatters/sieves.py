"""Make the writes through an index one part of the array at a time, so that a table needs room for one part only.

    for k: y[i[k]] += x[k]    ->      for part in range(3)
                                        for k: y[i[k]] += x[k], if 100*part <= i[k] < 100*part + 100

All writes to an element are in one part, in their old order, so they give the old bits.
"""

from dataclasses import replace

from polysched.analysis.expansions import Line
from polysched.analysis.scatters.expansion import ScatterPasses, Written
from polysched.errors import IllegalSchedule
from polysched.model.arrays import magnitude
from polysched.model.atomics import in_part
from polysched.model.index import index, maximum
from polysched.model.state import State
from polysched.model.tree import Loop


def sieved(state: State, top: Loop, length: int) -> ScatterPasses:
    """The one nest of the step `sieve`."""
    expansion = ScatterPasses(state, top)
    axes = {written: sieved_axis(written) for written in expansion.written}
    extent = maximum(1, *(written.array.shape[axis] for written, axis in axes.items()))
    part = f"@{expansion.written[0].array.name}.part"
    parts = state.sizes.ranges.simplify((extent + length - 1) // length)
    lines = []
    for written, axis in axes.items():
        for place, scatter in written.scatters.items():
            is_inside = in_part(scatter.target.subscripts[axis], index(part) * length, length, extent)
            body = replace(scatter, conditions=(*scatter.conditions, is_inside)).body
            lines.append(Line("part", body, (place,), place.loops, ((part, parts),), depth=len(expansion.outer)))
    expansion.add("parts", lines)
    return expansion


def sieved_axis(written: Written) -> int:
    """The longest of the axes that name a row."""
    if not written.chosen:
        raise IllegalSchedule(f"needs an axis of {written.array.name} along which data chooses")
    return max(written.chosen, key=lambda axis: magnitude(written.array.shape[axis]))
