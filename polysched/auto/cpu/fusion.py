"""Run neighbouring loops as one, so that the second finds in the cache what the first has used."""

from collections.abc import Iterator

from polysched.analysis.dependences import is_parallel
from polysched.analysis.spans import loop_spans
from polysched.auto.cpu.nesting import is_innermost, is_settled
from polysched.auto.nests import arrays_under
from polysched.auto.parallelism import fusion_conflicts
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.cost.choice import is_clearly_faster
from polysched.cost.shapes.host_loops import plain_seconds
from polysched.model.tree import Loop, Node, parts_of

# Each fusion checks all the statements so far again.
MOST_STATEMENTS = 24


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
    if is_settled(plan, first) or is_settled(plan, second):
        return
    shares_array = not arrays_under(state, first).isdisjoint(arrays_under(state, second))
    if not shares_array or loop_spans(state, first) != loop_spans(state, second):
        return
    # Beside the other nest's rows, an innermost loop would no longer run in vectors.
    if is_innermost(first) != is_innermost(second):
        vector, rows = (first, second) if is_innermost(first) else (second, first)
        others = plain_seconds(plan, rows)
        apart, together = plain_seconds(plan, vector), plain_seconds(plan, vector, in_vectors=False)
        if is_clearly_faster(others + apart, others + together):
            return
    if not (is_parallel(state, first) and is_parallel(state, second)):
        return
    if not fusion_conflicts(state, [[first], [second]], state.places_under(first)[0].loops_above(first)):
        otherwise = f"Loops {first.name} and {second.name} are not fused"
        why = "The second loop finds the first one's arrays in the cache."
        yield Candidate(otherwise, Plan.take, "fuse", first.name, second.name, why=why)
