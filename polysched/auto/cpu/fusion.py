"""Run neighbouring loops as one, so that the second finds in the cache what the first has used."""

from collections.abc import Iterator

from polysched.analysis.dependences import is_parallel
from polysched.analysis.spans import loop_spans
from polysched.auto.cpu.nesting import is_innermost
from polysched.auto.nests import arrays_under
from polysched.auto.parallelism import fusion_conflicts
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.cost import host
from polysched.model.tree import Loop, Node, parts_of, statement_names

# Each fusion checks all the statements so far again.
MOST_STATEMENTS = 24
# One call of the mathematical library outside vectors takes as long as so many accesses in them.
SLOW_SHARE = 128


def neighbours(plan: Plan, parent: str | None = None) -> Iterator[tuple[Loop, Loop]]:
    """Pairs of loops side by side, from the outermost inwards. A pair that was fused then meets the loop after it."""

    def parts() -> tuple[Node, ...]:
        return parts_of(plan.state.tree if parent is None else plan.state.loop(parent).child)

    position = 0
    while position + 1 < (count := len(parts())):
        first, second = parts()[position : position + 2]
        if isinstance(first, Loop) and isinstance(second, Loop):
            yield first, second
        if len(parts()) == count:
            position += 1
    for name in [part.name for part in parts() if isinstance(part, Loop) and not is_innermost(part)]:
        yield from neighbours(plan, name)


def fuse_neighbours(plan: Plan, pair: tuple[Loop, Loop]) -> Candidates:
    """Loops fuse if they share an array, match, and are still parallel together."""
    state, (first, second) = plan.state, pair
    if len(first.contents.leaves) + len(second.contents.leaves) > MOST_STATEMENTS:
        return
    shares_array = not arrays_under(state, first).isdisjoint(arrays_under(state, second))
    if not shares_array or loop_spans(state, first) != loop_spans(state, second):
        return
    # A vector loop would be lost inside the other nest's rows, unless it is a small part of the work.
    if is_innermost(first) != is_innermost(second):
        vector, rows = (first, second) if is_innermost(first) else (second, first)
        is_slow = any(host.is_slow(state.statements[name]) for name in statement_names(vector))
        if host.work(plan, rows) < (SLOW_SHARE if is_slow else host.SHORT) * host.work(plan, vector):
            return
    if not (is_parallel(state, first) and is_parallel(state, second)):
        return
    if not fusion_conflicts(state, [[first], [second]], state.places_under(first)[0].loops_above(first)):
        otherwise = f"Loops {first.name} and {second.name} are not fused"
        why = "The second loop finds the first one's arrays in the cache."
        yield Candidate(otherwise, Plan.take, "fuse", first.name, second.name, why=why)
