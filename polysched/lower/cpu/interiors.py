"""Peel the ends off an innermost loop, so that the iterations between them test nothing and wrap nowhere.

    for j in range(N)                       for j in range(N - 1)
      y[j] = x[(j + 1) % N]         ->        y[j] = x[j + 1]
                                            y[N - 1] = x[N % N]

Typical values of the outer variables decide the usual case of each comparison, extreme and division. isl then proves,
for any values, that the pieces partition the loop and that those cases hold throughout the interior.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from polysched.lower.cpu.nodes import Peeled, loops_in, map_indices, map_loops, recast
from polysched.lower.cpu.proofs import prove, prove_same_iterations, within
from polysched.lower.ir import Comment, For, Node
from polysched.model.index import FALSE, TRUE, Atom, Call, Index, all_of, at_least, equal, index, maximum, minimum
from polysched.model.ranges import ANY, Ranges
from polysched.model.sizes import Sizes

# The typical value of a size.
LARGE = 1 << 16
# A case is the usual one if this share of the iterations meets it.
USUAL = 0.4
SHORTEST = 16


def split_interiors(nodes: Iterable[Node], sizes: Sizes) -> tuple[Node, ...]:
    def visit(loop: For, ranges: Ranges, typical: Mapping[str, int]) -> Sequence[Node]:
        if not loops_in(loop.body):
            return _pieces(loop, ranges, typical) if type(loop) is For and not loop.may_leave else [loop]
        inside, middle = ranges.between(loop.variable, loop.first, loop.last), _halfway(loop, typical)
        return [replace(loop, body=map_loops(loop.body, lambda inner: visit(inner, inside, middle)))]

    bounds = {name: sizes.ranges.bounds.get(name, ANY) for name in sizes.names}
    large = {name: int(max(low, min(LARGE, high))) for name, (low, high) in bounds.items()}
    return map_loops(nodes, lambda loop: visit(loop, sizes.ranges, large))


def _halfway(loop: For, typical: Mapping[str, int]) -> Mapping[str, int]:
    return {**typical, loop.variable: (loop.first + loop.last).evaluate(typical) // 2}


def _pieces(loop: For, ranges: Ranges, typical: Mapping[str, int], depth: int = 2) -> list[Node]:
    if loop.step != 1 or (loop.last - loop.first + 1).evaluate(typical) < SHORTEST:
        return [loop]
    interior, assumed = _interior(loop, typical)
    if interior.body == loop.body:
        return [loop]
    parts = _around(loop, interior)
    prove_same_iterations([loop], parts)
    for case in assumed:
        prove(within(interior), case, f"the interior of loop {loop.variable} assumes {case}")
    head, interior, tail = (replace(x, first=ranges.simplify(x.first), last=ranges.simplify(x.last)) for x in parts)

    def peeled(end: For, is_empty: bool) -> list[Node]:
        """An end that is long, as on either side of `i == j`, has an interior of its own."""
        if is_empty or ranges.interval(end.last - end.first)[1] < 0:
            return []
        if (end.last - end.first).evaluate(typical) < SHORTEST:
            return [recast(end, Peeled)]
        return _pieces(end, ranges, typical, depth - 1) if depth > 1 else [end]

    comment = Comment(f"The interior of {loop.variable} runs apart from its ends.")
    middle: list[Node] = [comment, interior] if interior.body else []
    return [*peeled(head, interior.first == loop.first), *middle, *peeled(tail, interior.last == loop.last)]


def _around(loop: For, interior: For) -> list[For]:
    head = replace(loop, last=minimum(interior.first - 1, loop.last))
    tail = replace(loop, first=maximum(interior.last + 1, interior.first))
    return [head, interior, tail]


def _interior(loop: For, typical: Mapping[str, int]) -> tuple[For, list[Index]]:
    """The iterations in which the usual cases hold, with a body that assumes so, and what it assumes."""
    middle, length = _halfway(loop, typical), (loop.last - loop.first).evaluate(typical)
    margins, assumed = list[Index](), list[Index]()

    def usual(atom: Atom) -> Index | None:
        if not isinstance(atom, Call) or loop.variable not in index(atom).variables:
            return None
        value, slacks = _case_at(atom, loop.variable, middle)
        part = narrowed(loop, slacks)
        if value is None or part is None or (part.last - part.first).evaluate(typical) < USUAL * length:
            return None
        margins.extend(slacks)
        # isl cannot divide by a size. The slacks of a division are its definition: 0 <= remainder < divisor.
        is_division = atom.operator in ("div", "mod")
        assumed.append(all_of(*(at_least(x, 0) for x in slacks)) if is_division else equal(index(atom), value))
        return value

    body = map_indices(loop.body, lambda value: value.rewrite(usual))
    return replace(narrowed(loop, margins) or loop, body=body), list(dict.fromkeys(assumed))


def _case_at(call: Call, variable: str, point: Mapping[str, int]) -> tuple[Index | None, list[Index]]:
    """A simpler form of `call` near `point`, if it has one, and slacks: it is right where none of them is negative."""
    value = call.operands[0]
    match call.operator:
        case "min" | "max":
            sign = 1 if call.operator == "min" else -1
            chosen = min(call.operands, key=lambda x: sign * x.evaluate(point))
            return chosen, [(x - chosen) * sign for x in call.operands if x != chosen]
        case "ge":
            return (TRUE, [value]) if value.evaluate(point) >= 0 else (FALSE, [-value - 1])
        case "eq":
            return FALSE, [(value if value.evaluate(point) > 0 else -value) - 1]
        case "div" | "mod" if variable not in (divisor := call.operands[1]).variables:
            quotient = (value // divisor).evaluate(point)
            remainder = value - divisor * quotient
            return remainder if call.operator == "mod" else index(quotient), [remainder, divisor - 1 - remainder]
    return None, []


def narrowed(loop: For, slacks: Iterable[Index]) -> For | None:
    """The part of `loop` in which no slack is negative, if each of them rises or falls steadily along it."""
    starts, ends = loop.starts, loop.ends
    for slack in slacks:
        slope, rest = slack.slope(loop.variable), slack.substitute({loop.variable: 0})
        if slope is None or not slope.is_constant or not slope.constant:
            return None
        if slope.constant > 0:
            starts.append(-(rest // slope))
        else:
            ends.append(rest // -slope)
    return replace(loop, first=maximum(*starts), last=minimum(*ends))
