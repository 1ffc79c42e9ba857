"""Symbolic value ranges of Python ints, which decide how many bits each is computed in.

A *bound* is an upper limit on an int's absolute value: an `Index` with no negative coefficient, in which a size stands
for its own absolute value. (`intervals` has ranges in plain numbers, and supplies the bound where there is no other.)
If a bound is within a limit for the example's sizes, or for typical ones, staying so becomes a requirement.

While a loop's body is traced, the bound of an int that it carries is a symbol `g`. The bound at the end of the body
gives a recurrence, which is solved for `g`:

    count += 1                          g -> g + 1            first + iterations
    best = max(best, int(x[i]))         g -> max(g, 128)      max(first, 128)
    h = (h * 31 + 7) % 1000             g -> 1000             max(first, 1000)
    f *= i                              g -> g * N            only what its bits allow

Until then every bound with such a symbol is assumed to be within its limit. If one is not, the body is traced again.
"""

import math
from collections.abc import Mapping

from polysched.errors import Unsupported
from polysched.frontend.tracing.facts import LARGE, Facts
from polysched.frontend.worklist import reachable
from polysched.model.arithmetic.wide import INT64_MAX, WIDE_MAX
from polysched.model.index import CONDITIONS, ONE, ZERO, Atom, Call, Index, at_least, index, maximum, product, total
from polysched.model.ranges import ANY
from polysched.model.sizes import Headroom

# Integers up to this are exact in float64.
EXACT_IN_FLOAT = 2**53
# No array is longer: memory has no more addresses.
LONGEST = 2**48
# A size with no example is expected to get this large, though not while the others are large too.
_HUGE = 2**30
_MODEST = 2**12
_MOST_TERMS = 12
_MOST_CHARACTERS = 960
_MOST_STEPS = 256
_PHI = "$phi"


def index_bound(facts: Facts, value: Index) -> Index:
    parts = (_atom_bound(facts, atom) * abs(factor) for atom, factor in value.terms)
    return total(parts) + abs(value.constant)


def _atom_bound(facts: Facts, atom: Atom) -> Index:
    if isinstance(atom, str):
        if atom in facts.sizes.names:
            return index(atom) if atom in facts.sizes.symbols else index_bound(facts, facts.sizes.expand(index(atom)))
        if (known := facts.data_sizes.get(atom)) is not None:
            if known.low is None or known.high is None:
                return index(known.magnitude)
            return max_bound(facts, index_bound(facts, known.low), index_bound(facts, known.high))
        span = next((loop.span for loop in facts.scope.loops if loop.iterator == atom), None)
        return index(LONGEST) if span is None else max_bound(facts, *(index_bound(facts, end) for end in span))
    if atom.operator in CONDITIONS:
        return ONE
    parts = [index_bound(facts, operand) for operand in atom.operands]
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
    return max_bound(facts, *parts)


def peak_bound(facts: Facts, value: Index) -> Index:
    """The bound of the largest number that comes up while `value` is computed."""
    inner = (operand for call in value.calls() if call.operator != "mul" for operand in call.operands)
    return max_bound(facts, *(index_bound(facts, part) for part in (value, *inner)))


def divided(bound: Index, divisor: int) -> Index:
    """The bound of a quotient. Each coefficient is rounded up, and so is the result."""
    divisor = max(abs(divisor), 1)
    # The mean of two phis, as in a bisection, is no more than the larger.
    phis = [(index(atom), factor) for atom, factor in bound.terms if isinstance(atom, str) and atom.startswith(_PHI)]
    if len(phis) > 1 and sum(factor for _, factor in phis) <= divisor:
        rest = bound - total(phi * factor for phi, factor in phis)
        return maximum(*(phi for phi, _ in phis)) + divided(rest, divisor)
    return Index(tuple((atom, -(-factor // divisor)) for atom, factor in bound.terms), -(-bound.constant // divisor))


def max_bound(facts: Facts, *bounds: Index) -> Index:
    """A bound that covers each of these. Phi symbols stay under a `max`, which shows that they do not add up."""
    options = [option for bound in bounds for option in _options(bound)]
    growing = [option for option in options if not option.variables.isdisjoint(facts.phi_bounds)]
    settled = [option for option in options if option not in growing]
    factors: dict[Atom, int] = {}
    for option in settled:
        for atom, factor in option.terms:
            factors[atom] = max(factors.get(atom, 0), factor)
    rest = total(index(atom) * factor for atom, factor in factors.items())
    constant = max((option.constant for option in settled), default=0)
    if rest != ZERO and constant > LONGEST:  # `min(n, sys.maxsize)` fits, and the sum of the two would not.
        beside = max(option.constant for option in settled if option.terms)
        return maximum(*growing, rest + beside, constant)
    return maximum(*growing, *([rest + constant] if rest + constant != ZERO or not growing else []))


def _options(bound: Index) -> tuple[Index, ...]:
    return bound.atom.operands if isinstance(bound.atom, Call) and bound.atom.operator == "max" else (bound,)


def resolved_bound(facts: Facts, bound: Index) -> Index:
    """`bound` with the solutions for the phi symbols of finished loops."""
    while known := {name: found for name in bound.variables if (found := facts.phi_bounds.get(name)) is not None}:
        bound = bound.substitute(known)
    return bound


def is_too_long(value: Index) -> bool:
    """Whether to build no further on an index. Products of quotients double in length with each step."""
    return len(str(value)) > _MOST_CHARACTERS


def is_too_complex(bound: Index) -> bool:
    return len(bound.terms) > _MOST_TERMS or is_too_long(bound)


def proved_within(facts: Facts, bound: Index, limit: int) -> bool:
    """Whether `bound` is within `limit` for all the sizes that the program accepts."""
    if bound.is_constant:
        return bound.constant <= limit
    largest = {}
    for name in bound.variables:
        low, high = facts.sizes.ranges.bounds.get(name, ANY)
        most = min(max(-low, high), LONGEST if name in facts.extents else math.inf)
        if most == math.inf:
            return False
        largest[name] = int(most)
    return bound.evaluate(largest) <= limit


def assume_within(facts: Facts, bound: Index, limit: int) -> bool:
    """Whether `bound` is within `limit`, or can be required or assumed to be, which it then is."""
    bound = resolved_bound(facts, bound)
    if proved_within(facts, bound, limit):
        return True
    if is_too_complex(bound) or _expected(facts, bound, small=True) > limit:
        return False
    if not facts.force_int64 and _expected(facts, bound, small=False) > limit:
        facts.could_force_int64 = True
        return False
    if not bound.variables.isdisjoint(facts.phi_bounds):
        facts.assumed_bounds.append((bound, limit))
        return True
    _require(facts, bound, limit)
    return True


def _absolute(facts: Facts, bound: Index) -> Index:
    signed = [name for name in bound.variables if facts.sizes.ranges.bounds.get(name, ANY)[0] < 0]
    return bound.substitute({name: maximum(index(name), -index(name)) for name in signed})


def _require(facts: Facts, bound: Index, limit: int) -> None:
    magnitude = _absolute(facts, bound)
    facts.demand(Headroom(at_least(limit, magnitude), f"a Python int at {facts.place}", magnitude, limit))


def require_wide(facts: Facts, value: Index) -> None:
    """That a number which the host computes from the sizes has at most 128 bits."""
    if abs(facts.example(value) or 0) > WIDE_MAX:
        facts.specialise(value, "an integer of more than 128 bits")
    fits, peak = at_least(WIDE_MAX, maximum(value, -value)), _absolute(facts, peak_bound(facts, value))
    facts.demand(Headroom(fits, f"a Python int at {facts.place}", peak, INT64_MAX))


def index_fits(facts: Facts, value: Index) -> bool:
    """Whether a subscript or a condition cannot overflow. `k * 31 % 7` is small, but `k * 31` need not be."""
    return (
        not any(value.calls()) or is_small_affine(value, 1) or assume_within(facts, peak_bound(facts, value), INT64_MAX)
    )


def require_index_fits(facts: Facts, value: Index) -> None:
    if not index_fits(facts, value):
        facts.specialise(peak := peak_bound(facts, value), "an index of more than 64 bits")
        if peak.is_constant:
            hint = "Bound it, with min or a remainder."
            raise Unsupported(f"an index that may need more than 64 bits ({value})", hint=hint)
        _require(facts, peak, INT64_MAX)


def is_small_affine(value: Index, factor: int = _MODEST) -> bool:
    """Whether an index is affine, with small constants and no coefficient past `factor`."""
    parts = [value, *(operand for call in value.calls() for operand in call.operands)]
    are_small = (abs(part.constant) <= _MODEST and all(abs(n) <= factor for _, n in part.terms) for part in parts)
    return value.is_affine and all(are_small)


def _expected(facts: Facts, bound: Index, small: bool) -> int:
    known = {name: abs(facts.examples.get(name, 1)) for name in bound.variables}
    free = [name for name in known if name not in facts.examples and name not in facts.phi_bounds]
    if small:
        return bound.evaluate(known | dict.fromkeys(free, 2))
    guesses = [dict.fromkeys(free, LARGE), *(dict.fromkeys(free, 2) | {name: _HUGE} for name in free)]
    return max(bound.evaluate(known | guess) for guess in guesses)


def new_phi_symbol(facts: Facts) -> str:
    facts.phi_bounds[name := f"{_PHI}{len(facts.phi_bounds)}"] = None
    return name


def solve_phis(
    facts: Facts, firsts: Mapping[str, Index], ends: Mapping[str, Index], iterations: Index
) -> dict[str, Index | None]:
    """The value of each phi symbol, from its bound before the loop and at the end of the body. None if unbounded."""
    found: dict[str, Index | None] = {}
    left = {name: resolved_bound(facts, end) for name, end in ends.items()}

    def inputs(name: str) -> list[str]:
        return sorted(left[name].variables.intersection(left))

    while left:
        # Those that feed each other are solved as one.
        group = min((reachable([name], inputs, key=str) for name in left), key=len)
        one = index(group[0])
        end = max_bound(facts, *(left.pop(name).substitute(dict.fromkeys(group, one)) for name in group))
        known = {name: bound for name, bound in found.items() if bound is not None}
        first = max_bound(facts, *(resolved_bound(facts, firsts[name]) for name in group))
        is_unbounded = not end.variables.isdisjoint(found.keys() - known.keys())
        bound = None if is_unbounded else _closed_bound(facts, group[0], first, end.substitute(known), iterations)
        found |= dict.fromkeys(group, bound)
    return found


def _closed_bound(facts: Facts, symbol: str, first: Index, end: Index, iterations: Index) -> Index | None:
    if is_too_complex(end):
        return None
    rising = [option for option in _options(end) if symbol in option.variables]
    start = max_bound(facts, first, *(option for option in _options(end) if option not in rising))
    if all(_slope(option, symbol) <= 1 for option in rising):
        steps = [option.substitute({symbol: 0}) for option in rising]
        return start + iterations * max_bound(facts, *steps)
    if not (start.is_constant and iterations.is_constant and end.variables == {symbol}):
        return None
    bound = start.constant
    for _ in range(min(iterations.constant, _MOST_STEPS)):
        if (following := max(bound, end.evaluate({symbol: bound}))) > WIDE_MAX:
            return None
        bound = following
    return index(bound) if iterations.constant <= _MOST_STEPS else None


def _slope(bound: Index, symbol: str) -> float:
    """The most that `bound` rises by when `symbol` rises by one."""
    slope = 0.0
    for atom, factor in bound.terms:
        if atom == symbol:
            slope += factor
        elif isinstance(atom, Call) and symbol in index(atom).variables:
            inner = max(_slope(operand, symbol) for operand in atom.operands)
            slope += factor * inner if atom.operator == "max" else math.inf
    return slope


def bind_phis(facts: Facts, bounds: Mapping[str, Index]) -> bool:
    """Give phi symbols their values. Returns whether all that was assumed of them holds."""
    facts.phi_bounds |= bounds
    due = [claim for claim in facts.assumed_bounds if not claim[0].variables.isdisjoint(bounds)]
    facts.assumed_bounds = [claim for claim in facts.assumed_bounds if claim[0].variables.isdisjoint(bounds)]
    return all(assume_within(facts, bound, limit) for bound, limit in dict.fromkeys(due))
