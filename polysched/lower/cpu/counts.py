"""Give an innermost loop that leaves at a count from data that count as its bound, so that it may run in vectors.

for j in range(N)                   count = n[i]
  leave unless j < n[i]     ->      for j in range(min(N, count))
  y[j] = 2 * x[j]                     y[j] = 2 * x[j]

Threads cannot leave their loop, so it gets such a bound too. They share out only the rows or strips that have work.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from polysched.lower.addresses import Memory
from polysched.lower.cpu.loop_nest import LoopNest
from polysched.lower.cpu.nodes import Threads, bodies_in, descendants, loops_in, map_innermost, map_loops
from polysched.lower.ir import For, LetValue, Node, Run
from polysched.lower.walk import branch
from polysched.model.dtypes import INT64
from polysched.model.expressions import (
    Apply,
    Expression,
    IndexValue,
    conjuncts,
    constant,
    loads_of,
    variables_of,
    where,
)
from polysched.model.index import FALSE, ONE, Index, index, minimum
from polysched.model.ranges import Ranges
from polysched.model.statements import Leave, accesses_of


def bound_by_counts(nodes: Iterable[Node], memory: Memory, ranges: Ranges) -> tuple[Node, ...]:
    def visit(loop: For, _: Ranges) -> Sequence[Node]:
        match loop.body[:1]:
            case (Run((Leave(test, exact=True) as leave,)),) if leave.polled == FALSE and not _changes(loop, test):
                if (count := _count(test, loop)) is not None:
                    return _bounded(replace(loop, body=loop.body[1:]), memory.variable("count"), count)
        return [loop]

    return map_innermost(nodes, ranges, visit)


def bound_threads(nodes: Iterable[Node], nest: LoopNest, memory: Memory) -> tuple[Node, ...]:
    """The statements keep their own tests. It comes after `bound_by_counts`."""
    sizes = nest.state.sizes

    def visit(loop: For, known: set[str]) -> Sequence[Node]:
        known = known | {loop.variable}
        if not isinstance(loop, Threads):
            return [replace(loop, body=map_loops(loop.body, lambda inner: visit(inner, known)))]
        if loop.step != 1 or (work := nest.exits.get(nest.loops[loop.variable])) is None:
            return [loop]
        (leave,) = memory.addressed(work.bodies, {}, sizes.ranges)
        assert isinstance(leave, Leave)
        # Only a scalar is sure to exist ahead of a loop that may turn out to have no work.
        are_scalars = all(memory.arrays[x.array].size == ONE and not variables_of(x) for x in loads_of(leave.test))
        if not are_scalars or not variables_of(leave.test) <= known or _changes(loop, leave.test):
            return [loop]
        if (count := _count(leave.test, loop)) is None:
            return [loop]
        name = memory.variable("count")
        return _bounded(_in_equal_runs(loop, index(name)), name, count)

    return map_loops(nodes, lambda loop: visit(loop, set(sizes.names)))


def _in_equal_runs(loop: Threads, iterations: Index) -> Threads:
    """Strips that are all full but the last need not be asked for one by one, and a few need no threads."""
    inner = loops_in(loop.body)
    counts = [node.value for node in descendants(loop.body) if isinstance(node, LetValue)]
    if len(inner) != 1 or inner[0].may_leave or any(variables_of(x) for count in counts for x in loads_of(count)):
        return loop
    if not (lengths := [span + 1 for span in inner[0].spans if span.is_constant]):
        return loop
    each = minimum(*lengths) * sum(len(accesses_of(body)) for body in bodies_in(loop.body))
    return replace(loop, uneven=False, runs=None, accesses=iterations * each)


def _bounded(loop: For, name: str, count: Expression) -> Sequence[Node]:
    bounded = replace(loop, last=minimum(loop.last, loop.first + index(name) - 1))
    return branch(loop.has_iterations, [LetValue(name, count), bounded])


def _changes(loop: For, test: Expression) -> bool:
    """Whether the loop writes what `test` reads, which then cannot be read once ahead of it."""
    written = {access.array for body in bodies_in(loop.body) for access in accesses_of(body) if access.writes}
    return any(load.array in written for load in loads_of(test))


def _count(test: Expression, loop: For) -> Expression | None:
    """How many values from the loop's first on pass `test`, if that compares a counter which rises steadily."""
    moving = [part for part in conjuncts(test) if loop.variable in variables_of(part)]
    match moving:
        case [Apply(_, "less", (IndexValue(_, counter), limit))] if loop.variable not in variables_of(limit):
            slope = counter.slope(loop.variable)
            if slope is None or not slope.is_constant or slope.constant < 1:
                return None
            first = IndexValue(INT64, counter.substitute({loop.variable: loop.first}))
            # Neither the subtraction nor the loop's bound may overflow.
            last = IndexValue(INT64, counter.substitute({loop.variable: loop.last + 1}))
            clamped = Apply(INT64, "minimum", (Apply(INT64, "maximum", (limit, first)), last))
            count: Expression = Apply(INT64, "subtract", (clamped, first))
            if slope != ONE:
                rounded = Apply(INT64, "add", (count, IndexValue(INT64, slope - 1)))
                count = Apply(INT64, "floor_divide", (rounded, IndexValue(INT64, slope)))
            for other in (part for part in conjuncts(test) if part not in moving):
                count = where(other, count, constant(0, INT64))
            return count
    return None
