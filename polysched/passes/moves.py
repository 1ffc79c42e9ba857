"""The steps that are legal at a loop."""

from collections.abc import Iterator

from polysched.errors import ArgumentError, DeviceLimit, IllegalSchedule
from polysched.model.state import State
from polysched.model.tree import Loop, Sequence, statement_names
from polysched.passes.apply import apply
from polysched.passes.loops.move import parent
from polysched.passes.mapping.bind import AXES
from polysched.passes.step import Step


def moves(state: State, name: str) -> list[Step]:
    """One step of each kind that is accepted at the loop, and changes something. Its factors are examples."""
    legal = []
    for step in _candidates(state, state.loop(name)):
        try:
            if apply(state, step) is not state:
                legal.append(step)
        except (ArgumentError, DeviceLimit, IllegalSchedule):
            continue
    return legal


def _candidates(state: State, loop: Loop) -> Iterator[Step]:
    name, above = loop.name, parent(state, loop)
    yield from (Step("split", name, 4), Step("tile", {name: 16}), Step("shift", name, 1), Step("unroll", name, 4))
    yield from (Step(kind, name) for kind in ("unroll", "reverse", "distribute", "split_tail", "vectorize"))
    yield from (Step("reduce", name), Step("split_reduction", name, 256), Step("carry", name), Step("locate", name))
    yield from (Step(kind, name) for kind in ("accumulate", "widen", "write_out", "snapshot", "pack", "pipeline"))
    yield from (Step("bind", {name: axis}) for axis in AXES if axis != loop.binding)
    for outer in state.places_under(loop)[0].loops_above(loop)[-1:]:
        yield from (Step("reorder", name, outer.name), Step("skew", name, by=outer.name))
    if isinstance(inner := loop.child, Loop):
        yield from (Step("reorder", inner.name, name), Step("tile", {name: 16, inner.name: 16}))
        yield from (Step("merge", name, inner.name), Step("flatten", name, inner.name))
    if isinstance(above, Sequence):
        position = above.children.index(loop)
        for pair in above.children[max(position - 1, 0) : position + 1], above.children[position : position + 2]:
            if len(names := [node.name for node in pair if isinstance(node, Loop)]) == 2:
                yield Step("fuse", *names)
    for array in dict.fromkeys(a.array for used in statement_names(loop) for a in state.statements[used].accesses):
        yield from (Step("stage", array, scope=scope, at=name) for scope in ("shared", "register"))
        yield Step("preserve", array, name)
        if state.arrays[array].role == "temporary":
            yield from (Step("inline", array), Step("compute_at", array, name))
