"""Updates through an index that may be regrouped, but that no atomic instruction makes, such as products of floats.

Each chunk of the loop gets a copy of the array and one thread, and another kernel folds the copies.
"""

from itertools import takewhile
from math import prod

from polysched.analysis.accumulation import scatters
from polysched.analysis.dependences import is_parallel
from polysched.auto.accumulations import limit_bins, only_accumulates
from polysched.auto.plan import Declined, Plan
from polysched.cost.workload import UNKNOWN_EXTENT
from polysched.model.index import Index
from polysched.model.state import State
from polysched.model.tree import Loop, chain, statement_names


def may_have_copies(state: State, top: Loop) -> bool:
    updates = scatters(state, top)
    return bool(updates) and only_accumulates(state, top, updates.values())


def copy_bytes(plan: Plan, top: str) -> int:
    """Those of one chunk's copies, whose elements may be wider than the array's."""
    found = {}
    for update in scatters(plan.state, plan.state.loop(top)).values():
        array = plan.state.arrays[update.target.array]
        elements = prod(plan.estimate(extent, UNKNOWN_EXTENT) for extent in array.shape)
        found[array.name] = elements * update.widened().operator.dtype.itemsize
    return sum(found.values())


def split_into_copies(plan: Plan, top: str, size: int) -> None:
    """Into chunks of `size` iterations of the serial loops."""
    state, nest = plan.state, chain(plan.state.loop(top))
    start = next(loop for loop in nest if not is_parallel(state, loop))
    serial = [*takewhile(lambda loop: not is_parallel(state, loop), chain(start))]
    # For each update, the extents of the axes along which data chooses.
    shapes = []
    for update in scatters(state, start).values():
        axes = zip(state.arrays[update.target.array].shape, update.target.subscripts, strict=True)
        shapes.append([extent for extent, subscript in axes if not isinstance(subscript, Index)])
    if not all(plan.knows(extent) for shape in shapes for extent in shape):
        raise Declined("with no example of its extents, copies of it could take any amount of memory")

    name, first = start.name, statement_names(start)[0]
    if len(serial) > 1:
        otherwise, why = f"The chunks of loop {name} are whole rows", "A chunk may then end anywhere in a row."
        if made := plan.attempt(otherwise, "flatten", *(loop.name for loop in serial), why=why):
            (name,) = made["merged"]
        else:
            size = max(size // prod(map(plan.length, serial[1:])), 1)
    made = plan.take(
        "split_reduction", name, size, why="Each chunk updates a copy of its own, and the copies are then folded."
    )
    (chunk,) = made["chunk"]
    limit_bins(plan, made, [extent for shape in shapes for extent in shape])
    plan.take("distribute", chunk, before=[first], why="All threads clear the copies, in a kernel of its own.")
