"""How large a Python int can get, and so how many bits it is computed in.

The *reach* of an int bounds its absolute value. It is an `Index` with no negative coefficient, in which a size stands
for its own absolute value. If the reach is within a limit for the example's sizes, or for typical ones, staying so
becomes a requirement, and the narrow form costs nothing.

An int that a loop carries has a symbol for its reach, a *growth*, while the body is traced. What it reaches at the end
of the body then shows what the symbol is worth:

    count += 1                          g -> g + 1            first + iterations
    best = max(best, int(x[i]))         g -> max(g, 128)      max(first, 128)
    h = (h * 31 + 7) % 1000             g -> 1000             max(first, 1000)
    f *= i                              g -> g * N            only what its bits allow

Until then every reach with a growth in it is presumed to be within its limit. If one is not, the body is traced again.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from polysched.errors import Unsupported
from polysched.frontend.tracing.facts import LARGE, Facts
from polysched.model.arithmetic.wide import INT64_MAX, WIDE_MAX
from polysched.model.index import (
    CONDITIONS,
    ONE,
    ZERO,
    Atom,
    Call,
    Index,
    at_least,
    index,
    maximum,
    product,
    total,
)
from polysched.model.ranges import ANY
from polysched.model.sizes import Headroom

# Integers up to this are exact in float64.
EXACT_IN_FLOAT = 2**53
# No array is longer: memory has no more addresses.
_LONGEST = 2**48
# A size with no example is expected to get this large, though not while the others are large too.
_HUGE = 2**30
_MODEST = 2**12
_MOST_TERMS = 12
_MOST_CHARACTERS = 960
_MOST_STEPS = 256


def reach_of(facts: Facts, value: Index) -> Index:
    parts = (_atom_reach(facts, atom) * abs(factor) for atom, factor in value.terms)
    return total(parts) + abs(value.constant)


def _atom_reach(facts: Facts, atom: Atom) -> Index:
    if isinstance(atom, str):
        if atom in facts.sizes.names:
            return index(atom) if atom in facts.sizes.symbols else reach_of(facts, facts.sizes.expand(index(atom)))
        span = next((loop.span for loop in facts.scope.loops if loop.iterator == atom), None)
        return index(_LONGEST) if span is None else wider(facts, *(reach_of(facts, end) for end in span))
    if atom.operator in CONDITIONS:
        return ONE
    parts = [reach_of(facts, operand) for operand in atom.operands]
    match atom.operator:
        case "mul":
            return product(parts)
        case "mod":
            return parts[1]
        case "div":
            return divided(parts[0], atom.operands[1].constant if atom.operands[1].is_constant else 1)
        case "min" if all(map(facts.scope.is_plainly_natural, atom.operands)) and any(x.is_constant for x in parts):
            return index(min(part.constant for part in parts if part.is_constant))
        case "min" | "max":  # A constant on the far side of zero only brings the value nearer to it.
            sign = 1 if atom.operator == "min" else -1
            pairs = zip(atom.operands, parts, strict=True)
            parts = [part for operand, part in pairs if operand.terms or operand.constant * sign < 0]
    return wider(facts, *parts)


def peak_of(facts: Facts, value: Index) -> Index:
    """The reach of the largest number that comes up while `value` is computed."""
    inner = (operand for call in value.calls() if call.operator != "mul" for operand in call.operands)
    return wider(facts, *(reach_of(facts, part) for part in (value, *inner)))


def divided(reach: Index, divisor: int) -> Index:
    """The reach of a quotient. Each coefficient is rounded up, and so is the result."""
    divisor = max(abs(divisor), 1)
    return Index(tuple((atom, -(-factor // divisor)) for atom, factor in reach.terms), -(-reach.constant // divisor))


def wider(facts: Facts, *reaches: Index) -> Index:
    """A reach that covers each of these. Growths stay apart under a `max`, which shows that they do not add up."""
    options = [option for reach in reaches for option in _options(reach)]
    growing = [option for option in options if not option.variables.isdisjoint(facts.growths)]
    settled = [option for option in options if option not in growing]
    factors: dict[Atom, int] = {}
    for option in settled:
        for atom, factor in option.terms:
            factors[atom] = max(factors.get(atom, 0), factor)
    rest = total(index(atom) * factor for atom, factor in factors.items())
    constant = max((option.constant for option in settled), default=0)
    if rest != ZERO and constant > _LONGEST:  # `min(n, sys.maxsize)` fits, and the sum of the two would not.
        beside = max(option.constant for option in settled if option.terms)
        return maximum(*growing, rest + beside, constant)
    return maximum(*growing, *([rest + constant] if rest + constant != ZERO or not growing else []))


def _options(reach: Index) -> tuple[Index, ...]:
    return reach.atom.operands if isinstance(reach.atom, Call) and reach.atom.operator == "max" else (reach,)


def resolved_reach(facts: Facts, reach: Index) -> Index:
    """`reach` without the growths of loops that are finished."""
    while known := {name: found for name in reach.variables if (found := facts.growths.get(name)) is not None}:
        reach = reach.substitute(known)
    return reach


def is_long(value: Index) -> bool:
    """Whether to build no further on an index. Products of quotients double in length with each step."""
    return len(str(value)) > _MOST_CHARACTERS


def is_unwieldy(reach: Index) -> bool:
    return len(reach.terms) > _MOST_TERMS or is_long(reach)


def is_proved(facts: Facts, reach: Index, limit: int) -> bool:
    """Whether `reach` is within `limit` for all the sizes that the program accepts."""
    if reach.is_constant:
        return reach.constant <= limit
    largest = {}
    for name in reach.variables:
        low, high = facts.sizes.ranges.bounds.get(name, ANY)
        bound = min(max(-low, high), _LONGEST if name in facts.extents else math.inf)
        if bound == math.inf:
            return False
        largest[name] = int(bound)
    return reach.evaluate(largest) <= limit


def is_within(facts: Facts, reach: Index, limit: int) -> bool:
    """Whether `reach` is within `limit`, or can be required or presumed to be, which it then is."""
    reach = resolved_reach(facts, reach)
    if is_proved(facts, reach, limit):
        return True
    if is_unwieldy(reach) or _expected(facts, reach, small=True) > limit:
        return False
    if not facts.insists and _expected(facts, reach, small=False) > limit:
        facts.could_insist = True
        return False
    if not reach.variables.isdisjoint(facts.growths):
        facts.presumed.append((reach, limit))
        return True
    _require(facts, reach, limit)
    return True


def _absolute(facts: Facts, reach: Index) -> Index:
    signed = [name for name in reach.variables if facts.sizes.ranges.bounds.get(name, ANY)[0] < 0]
    return reach.substitute({name: maximum(index(name), -index(name)) for name in signed})


def _require(facts: Facts, reach: Index, limit: int) -> None:
    magnitude = _absolute(facts, reach)
    facts.demand(Headroom(at_least(limit, magnitude), f"a Python int at {facts.place}", magnitude, limit))


def require_wide(facts: Facts, value: Index) -> None:
    """That a number which the host computes from the sizes has at most 128 bits."""
    if abs(facts.example(value) or 0) > WIDE_MAX:
        facts.specialise(value, "an integer of more than 128 bits")
    fits, peak = at_least(WIDE_MAX, maximum(value, -value)), _absolute(facts, peak_of(facts, value))
    facts.demand(Headroom(fits, f"a Python int at {facts.place}", peak, INT64_MAX))


def is_safe(facts: Facts, value: Index) -> bool:
    """Whether a subscript or a condition cannot overflow. `k * 31 % 7` is small, but `k * 31` need not be."""
    return not any(value.calls()) or is_modest(value, 1) or is_within(facts, peak_of(facts, value), INT64_MAX)


def require_safe(facts: Facts, value: Index) -> None:
    if not is_safe(facts, value):
        facts.specialise(peak := peak_of(facts, value), "an index of more than 64 bits")
        if peak.is_constant:
            raise Unsupported(f"an index that may need more than 64 bits ({value})")
        _require(facts, peak, INT64_MAX)


def is_modest(value: Index, factor: int = _MODEST) -> bool:
    """Whether an index is affine, with small constants and no coefficient past `factor`."""
    parts = [value, *(operand for call in value.calls() for operand in call.operands)]
    are_small = (abs(part.constant) <= _MODEST and all(abs(n) <= factor for _, n in part.terms) for part in parts)
    return value.is_affine and all(are_small)


def _expected(facts: Facts, reach: Index, small: bool) -> int:
    known = {name: abs(facts.examples.get(name, 1)) for name in reach.variables}
    free = [name for name in known if name not in facts.examples and name not in facts.growths]
    if small:
        return reach.evaluate(known | dict.fromkeys(free, 2))
    guesses = [dict.fromkeys(free, LARGE), *(dict.fromkeys(free, 2) | {name: _HUGE} for name in free)]
    return max(reach.evaluate(known | guess) for guess in guesses)


def new_growth(facts: Facts) -> str:
    facts.growths[name := f"$growth{len(facts.growths)}"] = None
    return name


def solved(
    facts: Facts, firsts: Mapping[str, Index], ends: Mapping[str, Index], iterations: Index
) -> dict[str, Index | None]:
    """What each growth is worth, from its reach before the loop and at the end of the body. None if it may explode."""
    found: dict[str, Index | None] = {}
    left = {name: resolved_reach(facts, end) for name, end in ends.items()}
    while left:
        # Those that feed each other are solved as one.
        group = min((_feeding(name, left) for name in left), key=len)
        one = index(group[0])
        end = wider(facts, *(left.pop(name).substitute(dict.fromkeys(group, one)) for name in group))
        known = {name: reach for name, reach in found.items() if reach is not None}
        first = wider(facts, *(resolved_reach(facts, firsts[name]) for name in group))
        explodes = not end.variables.isdisjoint(found.keys() - known.keys())
        reach = None if explodes else _after(facts, group[0], first, end.substitute(known), iterations)
        found |= dict.fromkeys(group, reach)
    return found


def _feeding(name: str, ends: Mapping[str, Index]) -> list[str]:
    group = [name]
    for member in group:
        group += sorted(ends[member].variables.intersection(ends).difference(group))
    return group


def _after(facts: Facts, growth: str, first: Index, end: Index, iterations: Index) -> Index | None:
    if is_unwieldy(end):
        return None
    rising = [option for option in _options(end) if growth in option.variables]
    start = wider(facts, first, *(option for option in _options(end) if option not in rising))
    if all(_slope(option, growth) <= 1 for option in rising):
        steps = [option.substitute({growth: 0}) for option in rising]
        return start + iterations * wider(facts, *steps)
    if not (start.is_constant and iterations.is_constant and end.variables == {growth}):
        return None
    reach = start.constant
    for _ in range(min(iterations.constant, _MOST_STEPS)):
        if (following := max(reach, end.evaluate({growth: reach}))) > WIDE_MAX:
            return None
        reach = following
    return index(reach) if iterations.constant <= _MOST_STEPS else None


def _slope(reach: Index, growth: str) -> float:
    """The most that `reach` rises by when the growth rises by one."""
    slope = 0.0
    for atom, factor in reach.terms:
        if atom == growth:
            slope += factor
        elif isinstance(atom, Call) and growth in index(atom).variables:
            inner = max(_slope(operand, growth) for operand in atom.operands)
            slope += factor * inner if atom.operator == "max" else math.inf
    return slope


def settle(facts: Facts, reaches: Mapping[str, Index]) -> bool:
    """Give growths their values. Returns whether all that was presumed of them holds."""
    facts.growths |= reaches
    due = [claim for claim in facts.presumed if not claim[0].variables.isdisjoint(reaches)]
    facts.presumed = [claim for claim in facts.presumed if claim[0].variables.isdisjoint(reaches)]
    return all(is_within(facts, reach, limit) for reach, limit in dict.fromkeys(due))
