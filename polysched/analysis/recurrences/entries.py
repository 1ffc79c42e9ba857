"""One expression for a list of them, in terms of the position in the list.

    [a[0]*h[0], a[1]*h[1], a[2]*h[2], x]        ->      where(ENTRY < 3, a[ENTRY]*h[ENTRY], x)

isl's time goes with the number of different accesses, so a long list then costs little more than a short one.
"""

from collections.abc import Sequence
from dataclasses import replace

from polysched.model.expressions import Apply, Element, Expression, rewrite, substitute, variables_of, where
from polysched.model.index import all_of, at_least, equal, index, less

ENTRY = index("@entry")
# Fewer expressions than this are not worth a formula.
SHORTEST_RUN = 3


def at_entry(value: Expression, entry: int) -> Expression:
    return substitute(value, {str(ENTRY): index(entry)})


def by_entry(values: Sequence[Expression]) -> Expression:
    """The one of `values` at `ENTRY`. A single one serves for all."""
    runs, start = [], 0
    while start < len(values):
        formula, end = _run_from(values, start)
        runs.append((formula if end - start == len(values) else _guarded(formula, start, end), start, end))
        start = end
    value = runs[-1][0]
    for formula, start, end in reversed(runs[:-1]):
        value = where(equal(ENTRY, start) if end == start + 1 else less(ENTRY, end), formula, value)
    return value


def formula_for(values: Sequence[Expression]) -> Expression | None:
    """The same, if it takes no cases."""
    formula, end = _run_from(values, 0)
    return formula if end == len(values) else None


def _run_from(values: Sequence[Expression], start: int) -> tuple[Expression, int]:
    """A formula for as many of `values` as it serves, and where those end."""
    end = start
    if len(values) - start >= SHORTEST_RUN and (formula := _line(values[start], values[start + 1], start)):
        while end < len(values) and at_entry(formula, end) is values[end]:
            end += 1
        if end - start >= SHORTEST_RUN:
            return formula, end
    return values[start], start + 1


def _line(first: Expression, second: Expression, start: int) -> Expression | None:
    """`first`, with each subscript rising from entry to entry as it does to `second`. None if their shapes differ."""
    found: dict[tuple[Expression, Expression], Expression] = {}
    stack = [(first, second)]
    while stack:
        one, other = stack[-1]
        pairs = list(zip(one.children, other.children, strict=False))
        if one is other:
            found[stack.pop()] = one
        elif isinstance(one, Apply) and isinstance(other, Apply) and len(one.operands) == len(other.operands):
            if missing := [pair for pair in pairs if pair not in found]:
                stack += missing
            else:
                found[stack.pop()] = replace(one, operands=tuple(found[pair] for pair in pairs))
        elif isinstance(one, Element) and isinstance(other, Element) and one.array == other.array and not one.children:
            rises = [b - a for a, b in zip(one.indices, other.static_subscripts, strict=True)]
            if not all(rise.is_constant for rise in rises):
                return None
            subscripts = (at + rise * (ENTRY - start) for at, rise in zip(one.indices, rises, strict=True))
            found[stack.pop()] = replace(one, subscripts=tuple(subscripts))
        else:
            return None
    return found[first, second]


def _guarded(formula: Expression, start: int, end: int) -> Expression:
    """`formula`, which reads nothing that moves with the entry outside its own entries."""
    is_own = all_of(at_least(ENTRY, start), less(ENTRY, end))

    def guarded(node: Expression) -> Expression:
        if isinstance(node, Element) and str(ENTRY) in variables_of(node):
            return replace(node, guard=all_of(node.guard, is_own))
        return node

    return rewrite(formula, guarded)
