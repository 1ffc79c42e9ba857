"""Give an innermost loop that leaves at a count from data that count as its bound, so that it may run in vectors.

for j in range(N)                   count = n[i]
  leave unless j < n[i]     ->      for j in range(min(N, count))
  y[j] = 2 * x[j]                     y[j] = 2 * x[j]
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from polysched.lower.addresses import Memory
from polysched.lower.cpu.nodes import bodies_in, map_innermost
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
from polysched.model.index import FALSE, ONE, index, minimum
from polysched.model.ranges import Ranges
from polysched.model.statements import Leave, accesses_of


def bound_by_counts(nodes: Iterable[Node], memory: Memory, ranges: Ranges) -> tuple[Node, ...]:
    def visit(loop: For, _: Ranges) -> Sequence[Node]:
        match loop.body[:1]:
            case (Run((Leave(test, exact=True) as leave,)),) if leave.polled == FALSE and not _changes(loop, test):
                if (count := _count(test, loop)) is not None:
                    name = memory.variable("count")
                    bounded = replace(loop, last=minimum(loop.last, loop.first + index(name) - 1), body=loop.body[1:])
                    return branch(loop.has_iterations, [LetValue(name, count), bounded])
        return [loop]

    return map_innermost(nodes, ranges, visit)


def _changes(loop: For, test: Expression) -> bool:
    """Whether the loop writes what `test` reads, which then cannot be read once ahead of it."""
    written = {access.array for body in bodies_in(loop.body) for access in accesses_of(body) if access.writes}
    return any(load.array in written for load in loads_of(test))


def _count(test: Expression, loop: For) -> Expression | None:
    """How many values from the loop's first on pass `test`, if that compares the variable, or it plus an offset."""
    moving = [part for part in conjuncts(test) if loop.variable in variables_of(part)]
    match moving:
        case [Apply(_, "less", (IndexValue(_, counter), limit))] if counter.slope(loop.variable) == ONE:
            first = IndexValue(INT64, counter.substitute({loop.variable: loop.first}))
            # Neither the subtraction nor the loop's bound may overflow.
            last = IndexValue(INT64, counter.substitute({loop.variable: loop.last + 1}))
            clamped = Apply(INT64, "minimum", (Apply(INT64, "maximum", (limit, first)), last))
            count: Expression = Apply(INT64, "subtract", (clamped, first))
            for other in (part for part in conjuncts(test) if part not in moving):
                count = where(other, count, constant(0, INT64))
            return count
    return None
