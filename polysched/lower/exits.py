"""What both targets do with a loop's exit: make the `Leave` that ends it, and spare later statements its test.

for t                                           for t
  x = where(going, x / 2, x)                      leave unless going
  going = where(going, x > 1, going)    ->        x = x / 2
                                                  going = x > 1
"""

from collections.abc import Iterable
from dataclasses import replace

from polysched.analysis.exits import Exit, assuming, exit_of, is_endless
from polysched.errors import IllegalSchedule
from polysched.lower.lowered import Item, Items, LoweredKernel, SerialLoop, Work, works
from polysched.model.expressions import Checked, Expression, loads_of, postorder
from polysched.model.index import FALSE, at_least, index
from polysched.model.sizes import Assumption
from polysched.model.state import State, memoized
from polysched.model.statements import Assign, Body, Leave, accesses_of
from polysched.model.tree import Loop, Place

# After a fault the data may be such that a loop never ends. So one with no bound looks for a fault this often.
_POLL_PERIOD = 256


def leave(state: State, found: Exit, test: Expression, variable: str) -> Leave:
    """The exit of the loop with this `variable`, given its `test` in the lowered loops' variables."""
    is_polled = is_endless(state, found.loops[-1]) and _may_fault(state)
    return Leave(test, found.exact, at_least(index(variable) % _POLL_PERIOD, _POLL_PERIOD - 1) if is_polled else FALSE)


def check_ends(state: State, places: Iterable[Place]) -> None:
    """Raise if a loop around `places` has neither a bound nor an exit, or if its length has gone into anything else."""
    if not (unbounded := state.sizes.unbounded):
        return
    for loop in dict.fromkeys(loop for place in places for loop in place.loops):
        if is_endless(state, loop) and exit_of(state, loop) is None:
            refuse_if_endless(state, loop, "one test would no longer tell when all that is in it has ended")
    for array in state.arrays.values():
        if any(not unbounded.isdisjoint(extent.variables) for extent in array.shape):
            raise IllegalSchedule(f"needs room in {array.name} for each iteration of a loop that only data ends")
    for need in state.sizes.requirements:
        if isinstance(need, Assumption) and not unbounded.isdisjoint(need.condition.variables):
            raise IllegalSchedule("assumes a length for a loop that only data ends")


def refuse_if_endless(state: State, loop: Loop, reason: str) -> None:
    """For a loop that gets no exit."""
    if is_endless(state, loop):
        raise IllegalSchedule(f"leaves loop {loop.name} with no end: only data ends it, and {reason}")


@memoized
def _may_fault(state: State) -> bool:
    bodies = [statement.body for statement in state.statements.values() if isinstance(statement.body, Assign)]
    return any(isinstance(node, Checked) for node in postorder(x for body in bodies for x in (body.target, body.value)))


def without_repeated_tests(items: Iterable[Item]) -> Items:
    """`items` in which no statement makes a test that has passed. It comes last, since it hides a may-write."""
    found: list[Item] = []
    for item in items:
        if not isinstance(item, Work):
            body = without_repeated_tests(item.body)
            if isinstance(item, SerialLoop) and (work := item.exit) and isinstance(made := work.bodies[0], Leave):
                after = body.index(work) + 1
                body = (*body[:after], *_assuming(body[after:], made.test)) if made.exact else body
            item = replace(item, body=body)
        found.append(item)
    return tuple(found)


def _assuming(items: Items, test: Expression) -> Items:
    """`items`, simplified for where `test` holds, up to the first statement that changes what it reads."""
    read = {load.array for load in loads_of(test)}

    def changes(bodies: Iterable[Body]) -> bool:
        return any(access.writes and access.array in read for body in bodies for access in accesses_of(body))

    def simpler(body: Body) -> Body:
        if not isinstance(body, Assign):
            return body
        return Assign(body.target.rebuilt(lambda child: assuming(child, test)), assuming(body.value, test))

    found: list[Item] = []
    for position, item in enumerate(items):
        is_last = changes(body for work, _ in works([item]) for body in work.bodies)
        if isinstance(item, Work):
            bodies = [x if changes(item.bodies[:n]) else simpler(x) for n, x in enumerate(item.bodies)]
            has_lanes = any(lane.extent > 1 for lane in item.lanes)
            found.append(item if is_last and has_lanes else replace(item, bodies=tuple(bodies)))
        elif isinstance(item, LoweredKernel) or not is_last:
            found.append(replace(item, body=_assuming(item.body, test)))
        else:
            found.append(item)
        if is_last:
            return (*found, *items[position + 1 :])
    return tuple(found)
