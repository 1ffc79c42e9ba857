"""The sizes at which a schedule is most likely to be wrong: the smallest, and those around the end of each tile."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from itertools import cycle, product

import islpy as isl

from polysched.cost.workload import UNBOUNDED_TRIPS
from polysched.errors import ArgumentError
from polysched.model.affine import size_names
from polysched.model.index import Index, index
from polysched.model.state import State
from polysched.polyhedra.context import locked
from polysched.polyhedra.sets import IN, PARAM, finite, integer, val
from polysched.testing.interpreter import count_instances
from polysched.views.sample import check_size, small_sizes

# Extents that differ, so that an axis taken for another shows.
SMALL = (3, 5, 7)
# The work in a case where several sizes are large at once.
JOINT_WORK = 2**15

Case = dict[str, int]
Wanted = Mapping[str, int | Iterable[int]]


@locked
def sweep(source: State, scheduled: State, wanted: Wanted, most: int) -> tuple[list[Case], list[Case]]:
    """Values for the symbols that `scheduled` accepts, least work first, and those left out as more than `most` work.

    Symbols in `wanted` take each combination of their values. Those that are left are swept for each.
    """
    symbols = scheduled.sizes.symbols
    choices = _choices(scheduled, wanted)
    free = [symbol for symbol in symbols if symbol not in choices]
    breaks = _breaks(scheduled)
    work: dict[tuple[int, ...], int] = {}
    needed = set()
    for values in product(*choices.values()):
        fixed = dict(zip(choices, values, strict=True))
        proposed = _proposals(source, scheduled, free, fixed, breaks) if free else ()
        cases = [case for wish in proposed if (case := closest_case(scheduled, wish, fixed)) is not None]
        if not cases:
            cases = [settle(scheduled, fixed, SMALL[0])]
        keys = [tuple(case[symbol] for symbol in symbols) for case in cases]
        work |= {key: _work(source, scheduled, case) for key, case in zip(keys, cases, strict=True)}
        needed.add(keys[0])
    kept: list[Case] = []
    left: list[Case] = []
    for key in sorted(work, key=lambda key: (work[key], key)):
        (kept if key in needed or work[key] <= most else left).append(dict(zip(symbols, key, strict=True)))
    return kept, left


def settle(state: State, fixed: Case, usual: int) -> Case:
    """Values for all the symbols: those of `fixed`, and for the rest `usual`, or the nearest that is accepted."""
    symbols = state.sizes.symbols
    _choices(state, fixed)
    wish = {symbol: usual for symbol in symbols if symbol not in fixed}
    case = closest_case(state, wish, fixed) or wish | fixed
    try:
        state.sizes.complete(case)
    except ArgumentError as error:
        if not wish:
            raise
        message = f"found no values of {', '.join(wish)} that the program accepts, so give them: {error}"
        raise ArgumentError(message, argument="sizes") from None
    return {symbol: case[symbol] for symbol in symbols}


def spell(case: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in case.items())


def _choices(state: State, wanted: Wanted) -> dict[str, list[int]]:
    if not isinstance(wanted, Mapping):
        raise ArgumentError(f'sizes must be a dict such as {{"N": [7, 64]}}, not {wanted!r}', argument="sizes")
    choices = {}
    for name, given in wanted.items():
        values: list[object] = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        choices[name] = [check_size(state, name, value) for value in values or [given]]
    return choices


def _work(source: State, scheduled: State, case: Case) -> int:
    """Statement instances, and one for every 16 elements that have to be made and compared."""
    sizes = scheduled.sizes.with_bound(UNBOUNDED_TRIPS).complete(case)
    return count_instances(source, sizes) + sum(array.size.evaluate(sizes) for array in source.arrays.values()) // 16


def _proposals(
    source: State, scheduled: State, free: list[str], fixed: Case, breaks: Mapping[tuple[str, ...], set[int]]
) -> Iterator[Case]:
    """One size at a time while the others are small, and then as many at once as is quick to run."""
    small = dict(zip(free, cycle(SMALL)))
    yield from (small, *(dict.fromkeys(free, n) for n in (0, 1, 2, 11)))
    yield from (small | {symbol: n} for symbol in free for n in (0, 1))
    for factors, ends in breaks.items():
        if names := [name for name in factors if name in free]:
            around = [n for end in sorted(ends) for n in (end - 1, end, end + 1)] + [_prime_above(2 * max(ends))]
            # A product is just n where its other factors are 1, and is near n with rows that end inside a tile.
            yield from (small | dict.fromkeys(names, 1) | {names[-1]: n} for n in around)
            if len(names) > 1:
                yield small | dict.fromkeys(names, 1) | {names[0]: SMALL[0], names[-1]: max(ends) // 2 + 1}
    alone = {factors[0]: sorted(ends) for factors, ends in breaks.items() if len(factors) == 1 and factors[0] in free}
    for past in 0, 1:
        joint = small
        for level in range(max(map(len, alone.values()), default=0)):
            for symbol, ascending in alone.items():
                larger = joint | {symbol: ascending[min(level, len(ascending) - 1)] + past}
                if (case := closest_case(scheduled, larger, fixed)) and _work(source, scheduled, case) <= JOINT_WORK:
                    joint = larger
        yield joint


@locked
def closest_case(state: State, wish: Case, fixed: Case) -> Case | None:
    """The values that the program accepts closest above `wish`, or else below. Sizes that must broadcast are equal."""
    for values in wish, *(dict.fromkeys(wish, n) for n in (*fixed.values(), max(wish.values(), default=0))):
        found = small_sizes(state, fixed, values)
        case = {name: found[name] for name in state.sizes.symbols}
        try:
            state.sizes.complete(case)
        except ArgumentError:
            continue
        return case
    return None


def _breaks(state: State) -> dict[tuple[str, ...], set[int]]:
    """For each symbol, or product of symbols, the values at which some loop's first tile is just full.

    A loop over tiles of t counts `floor((i + c)/t)`. If the last i is `N + k`, a tile ends where t divides
    `N + k + c + 1`.
    """
    found: dict[tuple[str, ...], set[int]] = {}
    for routine in state.routines:
        for factors, ends in _breaks(routine).items():
            found.setdefault(factors, set()).update(ends)
    for place in state.places:
        statement = state.statements[place.leaf.statement]
        dims = (dim[statement.name] for loop in place.loops for dim in loop.dims)
        for tile, shift, position in {part for dim in dims for part in _tiles(dim)}:
            # isl may simplify a set in place, which would change the code that is made of it. So this is a copy.
            for _, last in isl.Set(str(statement.domain)).dim_max(position).get_pieces():
                for n, name in enumerate(size_names(last.get_domain_space())):
                    if last.involves_dims(PARAM, n, 1):
                        offset = (finite(last.get_constant_val()) or 0) + shift + 1
                        end = (-offset - tile // 2 - 1) % tile + tile // 2 + 1
                        size = state.sizes.expand(index(name))
                        if factors := tuple(symbol for symbol in state.sizes.symbols if symbol in size.variables):
                            found.setdefault(factors, set()).add(_least_value(size, factors, end))
    return dict(sorted(found.items()))


def _least_value(size: Index, factors: tuple[str, ...], end: int) -> int:
    """The least value of the last factor at which `size`, such as `M*N*N`, is `end` or more, where the rest are 1."""
    ones = dict.fromkeys(factors, 1)
    return max(bisect_left(range(end), end, key=lambda n: size.evaluate(ones | {factors[-1]: n})), 1)


def _tiles(dim: isl.PwAff) -> Iterator[tuple[int, int, int]]:
    """t, c and the position of i, for each `floor((i + c)/t)` in a loop's value."""
    for _, piece in dim.get_pieces():
        for n in range(piece.dim(isl.dim_type.div)):
            fraction = piece.get_div(n)
            tile = integer(fraction.get_denominator_val())
            shift = integer(fraction.get_constant_val().mul(val(tile)))
            yield from ((tile, shift, at) for at in range(fraction.dim(IN)) if fraction.involves_dims(IN, at, 1))


def _prime_above(number: int) -> int:
    while True:
        number += 1
        if all(number % divisor for divisor in range(2, int(number**0.5) + 1)):
            return number
