"""What a loop of writes through an index comes to at the sizes of the example, for `cost/shapes/scatters.py`."""

from dataclasses import replace
from math import inf, prod

from polysched.analysis.exits import is_endless
from polysched.analysis.scatters.expansion import ScatterPasses, Written
from polysched.analysis.scatters.fixed_point import MOST_UNCOUNTED, is_float_sum, layout_of
from polysched.analysis.scatters.sieves import sieved_axis
from polysched.auto.accumulations import MOST_STATEMENTS
from polysched.auto.nests import accesses_under
from polysched.auto.plan import Plan
from polysched.cost.shapes.scatters import ScatterSize
from polysched.model.tree import loops
from polysched.passes.loops.assume import extent_in_sizes

# Up to so many iterations, their numbers fit an int32, and no element has to count its terms.
_MOST_ITERATIONS = min(MOST_UNCOUNTED, 2**31) // MOST_STATEMENTS


def measured(plan: Plan, name: str) -> list[Written]:
    """What the loop writes. A symbolic length is first bounded, if its example allows it."""
    top = plan.state.loop(name)
    if len(loops(top)) == 1 or not any(is_endless(plan.state, loop) for loop in loops(top)):
        rows = {
            loop for one in ScatterPasses(plan.state, top).written for at in one.places for loop in one.row_loops(at)
        }
        extent = extent_in_sizes(plan.state, name)
        is_alone = [loop for loop in loops(top) if loop in rows] == [top]
        if is_alone and not extent.is_constant and plan.knows(extent) and plan.estimate(extent) <= _MOST_ITERATIONS:
            plan.take("assume", name, most=_MOST_ITERATIONS, why="The numbers of the iterations then fit 32 bits.")
    return ScatterPasses(plan.state, plan.state.loop(name)).written


def size_of(plan: Plan, written: Written) -> ScatterSize:
    inner = (written.row_loops(place)[len(written.outer) :] for place in written.places)
    terms = sum(
        plan.iterations([x.name for x in some]) if len(some) == 1 else prod(map(plan.length, some)) for some in inner
    )
    rows = prod(plan.estimate(extent, max(terms, 1)) for extent in written.shape(written.chosen))
    columns = prod(map(plan.length, written.columns.values()))
    length = plan.estimate(written.array.shape[sieved_axis(written)], 1) if written.chosen else 1
    has_few = plan.state.sizes.ranges.interval(written.terms)[1] < 2**31 - 1
    size = ScatterSize(terms, rows, columns, written.array.dtype.itemsize, length, 4 if has_few else 8)
    if not is_float_sum(written):
        return size
    layout = layout_of(written)
    return replace(
        size,
        peaks=(4,) * len(layout.parts) + (8,) * layout.counts,
        digits=(8,) * len(layout.parts) * len(layout.digits),
        spare_bits=layout.spare_bits(terms) if layout.may_have_common_scale else 0,
        looked_up=max((update.term.dtype.itemsize for update in layout.looked_up.values()), default=0),
    )


def operand_bytes(plan: Plan, loop: str) -> float:
    """Those of the arrays that the loop uses, which its temporaries are not to exceed. No limit, with no example."""
    names = {access.array for access in accesses_under(plan.state, plan.state.loop(loop))}
    arrays = [plan.state.arrays[name] for name in names]
    if not all(plan.knows(extent) for array in arrays for extent in array.shape):
        return inf
    return sum(prod(map(plan.estimate, array.shape)) * array.dtype.itemsize for array in arrays)
