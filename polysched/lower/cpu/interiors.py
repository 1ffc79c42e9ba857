"""Take the ends off a loop, so that the iterations between them test nothing and wrap nowhere."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from polysched.lower.cpu.nodes import with_indices
from polysched.lower.ir import For
from polysched.lower.walk import operands_of
from polysched.model.index import FALSE, TRUE, Atom, Call, Index, index, maximum, minimum
from polysched.model.ranges import Ranges

# A case is the usual one if this share of the iterations meets it.
USUAL = 0.4
SHORTEST = 16


def pieces(loop: For, ranges: Ranges, typical: Mapping[str, int], depth: int = 2) -> list[tuple[For, bool]]:
    """Loops that run the iterations of an innermost one in order, each with whether it is likely to be long.

        for j in range(N)                       for j in range(N - 1)
          y[j] = x[(j + 1) % N]         ->        y[j] = x[j + 1]
                                                y[N - 1] = x[N % N]

    The `typical` values of the outer variables decide the usual case of each comparison, extreme and division.
    The bounds are exact for any values.
    """
    first, last = (end.evaluate(typical) for end in (loop.first, loop.last))
    if loop.step != 1 or last - first + 1 < SHORTEST:
        return [(loop, True)]
    middle = {**typical, loop.variable: (first + last) // 2}
    starts, ends = operands_of(loop.first, "max"), operands_of(loop.last, "min")

    def require(*slacks: Index) -> bool:
        """Narrow the interior to where no slack is negative, unless little would be left."""
        if (found := where_none_is_negative(loop, slacks)) is None:
            return False
        if (found[1] - found[0]).evaluate(typical) < USUAL * (last - first):
            return False
        starts.extend(operands_of(found[0], "max"))
        ends.extend(operands_of(found[1], "min"))
        return True

    def usual(atom: Atom) -> Index | None:
        if not isinstance(atom, Call) or loop.variable not in index(atom).variables:
            return None
        value = atom.operands[0]
        match atom.operator:
            case "min" | "max":
                sign = 1 if atom.operator == "min" else -1
                chosen = min(atom.operands, key=lambda x: sign * x.evaluate(middle))
                slacks = [(x - chosen) * sign for x in atom.operands if x != chosen]
                return chosen if require(*slacks) else None
            case "ge" if value.evaluate(middle) >= 0:
                return TRUE if require(value) else None
            case "ge":
                return FALSE if require(-value - 1) else None
            case "eq":
                return FALSE if require((value if value.evaluate(middle) > 0 else -value) - 1) else None
            case "div" | "mod" if loop.variable not in atom.operands[1].variables:
                quotient = (value // atom.operands[1]).evaluate(middle)
                rest = value - atom.operands[1] * quotient
                if require(rest, atom.operands[1] - 1 - rest):
                    return rest if atom.operator == "mod" else index(quotient)
        return None

    body = with_indices(loop.body, lambda value: value.rewrite(usual))
    if body == loop.body:
        return [(loop, True)]
    start, end = ranges.simplify(maximum(*starts)), ranges.simplify(minimum(*ends))
    before = replace(loop, last=ranges.simplify(minimum(start - 1, loop.last)))
    after = replace(loop, first=ranges.simplify(maximum(end + 1, start)))

    def cut(part: For, is_empty: bool) -> list[tuple[For, bool]]:
        """An end that is long, as on either side of `i == j`, has an interior of its own."""
        if is_empty or ranges.interval(part.last - part.first)[1] < 0:
            return []
        is_long = (part.last - part.first).evaluate(typical) >= SHORTEST
        return pieces(part, ranges, typical, depth - 1) if is_long and depth > 1 else [(part, is_long)]

    interior = replace(loop, first=start, last=end, body=body)
    found = [*cut(before, start == loop.first), (interior, True), *cut(after, end == loop.last)]
    return [(part, is_long) for part, is_long in found if part.body]


def where_none_is_negative(loop: For, slacks: Iterable[Index]) -> tuple[Index, Index] | None:
    """The first and the last such iteration, if each slack rises or falls steadily along the loop."""
    starts, ends = operands_of(loop.first, "max"), operands_of(loop.last, "min")
    for slack in slacks:
        slope, rest = slack.slope(loop.variable), slack.substitute({loop.variable: 0})
        if slope is None or not slope.is_constant or not slope.constant:
            return None
        if slope.constant > 0:
            starts.append(-(rest // slope))
        else:
            ends.append(rest // -slope)
    return maximum(*starts), minimum(*ends)
