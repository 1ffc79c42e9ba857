"""The one way in which a schedule changes: a step is carried out, and then verified."""

from collections.abc import Iterator
from dataclasses import replace

from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.marks import Atomic, Bins, Reduce, Stage
from polysched.model.state import State
from polysched.model.tree import Band, Loop, Mark, Node, children, transform
from polysched.passes.declaration import Outcome, declaration
from polysched.passes.step import Step
from polysched.passes.verify import verify
from polysched.polyhedra.context import budget


def apply(state: State, step: Step) -> Outcome:
    """The state after `step`. Raises `IllegalSchedule`, `DeviceLimit`, `ArgumentError` or `BudgetExceeded`."""
    declared = declaration(step.name)
    if state.calls and step.name != "within":
        return apply_in_routine(state, _routine_named(state, step), step)
    try:
        call = declared.signature.bind(*step.args, **step.options)
    except TypeError as error:
        raise ArgumentError(f"{step}: {error}") from None
    try:
        with budget(str(step)):
            result = declared.run(state, *call.args, **call.kwargs)
            after, made = result if isinstance(result, Outcome) else (result, {})
            after = verify(state, _without_idle_marks(after))
    except IllegalSchedule as error:
        error.step = step
        raise
    if after is not state and step.name != "adopt" and not after.calls:
        after = _without_stated_flags(after)
    # A loop that would have had no iteration is not in the tree.
    present = {role: tuple(name for name in made.get(role, ()) if name in after.loops) for role in declared.makes}
    return Outcome(after, present)


def apply_in_routine(state: State, number: int, step: Step) -> Outcome:
    if step.name == "extract":
        raise ArgumentError("a routine cannot be cut into routines")
    routines = list(state.routines)
    routines[number], made = apply(routines[number], step)
    return Outcome(replace(state, routines=tuple(routines)), made)


def _routine_named(state: State, step: Step) -> int:
    """The one routine with a loop or a statement that the step names, or failing that, with such an array."""
    names = set(_texts([step.args, step.options]))
    with_code = [n for n, one in enumerate(state.routines) if names & {*one.loops, *one.statements}]
    found = with_code or [n for n, one in enumerate(state.routines) if names & one.arrays.keys()]
    if len(found) != 1:
        raise ArgumentError(f"{step} names parts of {len(found)} routines; give it to one of them with `within`")
    return found[0]


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _texts(item)


def _without_idle_marks(state: State) -> State:
    """A mark goes once no statement under it uses its array, which a step may have removed or taken elsewhere."""

    def is_idle(node: Node) -> bool:
        if not isinstance(node, Mark) or not isinstance(node.label, Stage | Reduce | Atomic | Bins):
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
