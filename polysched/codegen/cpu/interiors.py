"""Take the ends off a loop, so that the iterations between them test nothing and wrap nowhere."""

from collections.abc import Mapping
from dataclasses import replace

from polysched.codegen.cpu.nodes import with_indices
from polysched.codegen.ir import For
from polysched.model.index import FALSE, TRUE, Atom, Call, Index, index, maximum, minimum
from polysched.model.ranges import Ranges

# A case is the usual one if this share of the iterations meets it.
USUAL = 2 / 3
SHORTEST = 16


def pieces(loop: For, ranges: Ranges, typical: Mapping[str, int]) -> tuple[list[For], For, list[For]]:
    """Any iterations before the interior of an innermost loop, the interior, and any after it.

        for j in range(N)                       for j in range(N - 1)
          y[j] = x[(j + 1) % N]         ->        y[j] = x[j + 1]
                                                y[N - 1] = x[N % N]

    The `typical` values of the outer variables decide which case of a comparison or a division is the usual one.
    The bounds are exact for any values.
    """
    first, last = (end.evaluate(typical) for end in (loop.first, loop.last))
    if loop.step != 1 or last - first + 1 < SHORTEST:
        return [], loop, []
    middle, starts, ends = {**typical, loop.variable: (first + last) // 2}, [loop.first], [loop.last]

    def require(*slacks: Index) -> bool:
        """Narrow the interior to where no slack is negative, unless little would be left."""
        lows, highs = [loop.first], [loop.last]
        for slack in slacks:
            slope, rest = slack.slope(loop.variable), slack.substitute({loop.variable: 0})
            if slope is None or not slope.is_constant or not slope.constant:
                return False
            if slope.constant > 0:
                lows.append(-(rest // slope))
            else:
                highs.append(rest // -slope)
        if (minimum(*highs) - maximum(*lows)).evaluate(typical) < USUAL * (last - first):
            return False
        starts.extend(lows)
        ends.extend(highs)
        return True

    def usual(atom: Atom) -> Index | None:
        if not isinstance(atom, Call) or loop.variable not in atom.operands[0].variables:
            return None
        value = atom.operands[0]
        # `slope` sees through a division, but the bounds above do not.
        if any(loop.variable in index(call).variables for call in value.calls()):
            return None
        match atom.operator:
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
    start, end = ranges.simplify(maximum(*starts)), ranges.simplify(minimum(*ends))
    before = replace(loop, last=ranges.simplify(minimum(start - 1, loop.last)))
    after = replace(loop, first=ranges.simplify(maximum(end + 1, start)))
    head, tail = ([x] if ranges.interval(x.last - x.first)[1] >= 0 else [] for x in (before, after))
    interior = replace(loop, first=start, last=end, body=body)
    return head * (start != loop.first), interior, tail * (end != loop.last)
