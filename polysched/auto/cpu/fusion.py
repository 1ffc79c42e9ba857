"""Run neighbouring loops as one, so that the second finds in the cache what the first has used."""

from polysched.analysis.dependences import is_parallel
from polysched.analysis.spans import loop_spans
from polysched.auto.cpu import costs
from polysched.auto.cpu.nesting import is_flat
from polysched.auto.plan import REFUSALS, Plan
from polysched.model.state import State
from polysched.model.tree import Loop, Node, parts_of, statement_names
from polysched.passes.apply import apply
from polysched.passes.step import Step

# Each fusion checks all the statements so far again.
MOST_STATEMENTS = 24
# One call of the mathematical library outside vectors takes as long as so many accesses in them.
SLOW_SHARE = 128


def fuse_rows_and_elements(plan: Plan, home: str | None = None) -> None:
    """From the outermost loops inwards. Loops fuse if they share an array, match, and are still parallel together."""

    def parts() -> tuple[Node, ...]:
        return parts_of(plan.state.tree if home is None else plan.state.loop(home).child)

    position = 0
    while position + 1 < len(parts()):
        first, second = parts()[position : position + 2]
        if isinstance(first, Loop) and isinstance(second, Loop) and _gains(plan, first, second):
            plan.take("fuse", first.name, second.name, why="The second loop finds the first one's arrays in the cache.")
        else:
            position += 1
    for name in [part.name for part in parts() if isinstance(part, Loop) and not is_flat(part)]:
        fuse_rows_and_elements(plan, name)


def _gains(plan: Plan, first: Loop, second: Loop) -> bool:
    state = plan.state
    if len(first.contents.leaves) + len(second.contents.leaves) > MOST_STATEMENTS:
        return False
    if loop_spans(state, first) != loop_spans(state, second) or _arrays(state, first).isdisjoint(
        _arrays(state, second)
    ):
        return False
    # A vector loop would be lost inside the other nest's rows, unless it is a small part of the work.
    if is_flat(first) != is_flat(second):
        flat, rows = (first, second) if is_flat(first) else (second, first)
        is_slow = any(costs.is_slow(state.statements[name]) for name in statement_names(flat))
        if costs.work(plan, rows) < (SLOW_SHARE if is_slow else costs.SHORT) * costs.work(plan, flat):
            return False
    if not (is_parallel(state, first) and is_parallel(state, second)):
        return False
    try:
        fused = apply(state, Step("fuse", first.name, second.name)).state
    except REFUSALS:
        return False
    return is_parallel(fused, fused.loop(first.name))


def _arrays(state: State, loop: Loop) -> set[str]:
    return {access.array for name in statement_names(loop) for access in state.statements[name].accesses}
