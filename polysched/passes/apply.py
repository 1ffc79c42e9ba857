"""The one way in which a schedule changes: a step is carried out, and then verified."""

import inspect
from collections.abc import Callable
from dataclasses import replace

from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.marks import Reduce, Stage
from polysched.model.state import State
from polysched.model.tree import Band, Loop, Mark, Node, children, transform
from polysched.passes.loops.adopt import adopt
from polysched.passes.loops.assume import assume
from polysched.passes.loops.distribute import distribute
from polysched.passes.loops.flatten import flatten
from polysched.passes.loops.fuse import fuse
from polysched.passes.loops.fuse_rows import fuse_rows
from polysched.passes.loops.merge import merge
from polysched.passes.loops.move import move
from polysched.passes.loops.reorder import reorder
from polysched.passes.loops.reverse import reverse
from polysched.passes.loops.shift import shift
from polysched.passes.loops.skew import skew
from polysched.passes.loops.split import split
from polysched.passes.loops.split_tail import split_tail
from polysched.passes.loops.tile import tile
from polysched.passes.loops.unroll import unroll
from polysched.passes.mapping.bind import bind
from polysched.passes.mapping.map_elementwise import map_elementwise
from polysched.passes.mapping.map_rows import map_rows
from polysched.passes.mapping.map_tiles import map_tiles
from polysched.passes.mapping.map_warps import map_warps
from polysched.passes.mapping.mark_scalars import mark_scalars
from polysched.passes.mapping.pack import pack
from polysched.passes.mapping.pipeline import pipeline
from polysched.passes.mapping.reduce import reduce
from polysched.passes.mapping.stage import stage
from polysched.passes.mapping.tensorize import tensorize
from polysched.passes.mapping.vectorize import vectorize
from polysched.passes.rewrites.accumulate import accumulate
from polysched.passes.rewrites.branch import branch
from polysched.passes.rewrites.carry import carry
from polysched.passes.rewrites.compute_at import compute_at
from polysched.passes.rewrites.inline import inline
from polysched.passes.rewrites.locate import locate
from polysched.passes.rewrites.overlap import overlap
from polysched.passes.rewrites.preserve import preserve
from polysched.passes.rewrites.privatize import privatize
from polysched.passes.rewrites.snapshot import snapshot
from polysched.passes.rewrites.split_reduction import split_reduction
from polysched.passes.rewrites.tile_time import tile_time
from polysched.passes.rewrites.widen import widen
from polysched.passes.rewrites.write_out import write_out
from polysched.passes.step import Step
from polysched.passes.verify import verify
from polysched.polyhedra.context import budget

_ALL: tuple[Callable[..., State], ...] = (
    accumulate, adopt, assume, bind, branch, carry, compute_at, distribute, flatten, fuse, fuse_rows, inline, locate,
    map_elementwise, map_rows, map_tiles, map_warps, mark_scalars, merge, move, overlap, pack, pipeline, preserve,
    privatize, reduce, reorder, reverse, shift, skew, snapshot, split, split_reduction, split_tail, stage, tensorize,
    tile, tile_time, unroll, vectorize, widen, write_out,
)  # fmt: skip
PASSES = {function.__name__: function for function in _ALL}


def apply(state: State, step: Step) -> State:
    """The state after `step`. Raises `IllegalSchedule`, `DeviceLimit`, `ArgumentError` or `BudgetExceeded`."""
    if step.name not in PASSES:
        raise ArgumentError(f"there is no step {step.name!r}; the steps are {', '.join(PASSES)}")
    try:
        call = inspect.signature(PASSES[step.name]).bind(state, *step.args, **step.options)
    except TypeError as error:
        raise ArgumentError(f"{step}: {error}") from None
    try:
        with budget(str(step)):
            after = _without_idle_marks(PASSES[step.name](*call.args, **call.kwargs))
            verify(state, after)
    except IllegalSchedule as error:
        error.step = step
        raise
    return after if after is state or step.name == "adopt" else _without_stated_flags(after)


def _without_idle_marks(state: State) -> State:
    """A mark goes once no statement under it uses its array, which a step may have removed or taken elsewhere."""

    def is_idle(node: Node) -> bool:
        if not isinstance(node, Mark) or not isinstance(node.label, Stage | Reduce):
            return False
        statements = (state.statements[leaf.statement] for leaf in node.contents.leaves)
        return all(access.array != node.label.array for statement in statements for access in statement.accesses)

    if not any(map(is_idle, state.tree.contents.nodes)):
        return state
    return replace(state, tree=transform(state.tree, lambda node: children(node)[0] if is_idle(node) else node))


def _without_stated_flags(state: State) -> State:
    """What an adopted tree said of its bands may no longer hold, so the dependences speak for them again."""
    if all(loop.coincident is None and loop.band in (None, Band()) for loop in state.loops.values()):
        return state

    def plain(node: Node) -> Node:
        return replace(node, coincident=None, band=node.band and Band()) if isinstance(node, Loop) else node

    return state.reordered(transform(state.tree, plain))
