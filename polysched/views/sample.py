"""A few instances of a few statements, at concrete sizes, laid out in rows and columns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import islpy as isl

from polysched.analysis.dependences import edges
from polysched.errors import ArgumentError, Instance
from polysched.model.affine import size_names, to_sizes
from polysched.model.state import State
from polysched.model.statements import Statement
from polysched.model.tree import Place
from polysched.polyhedra import sets
from polysched.polyhedra.sets import PARAM, SET, at_sizes, between, constant_bounds, enumerated, integer, union
from polysched.views.html import shortened

# Of a dependence with more pairs in view than this, only each source's first is kept.
_MOST_PAIRS = 8_000


class Dot(NamedTuple):
    """An instance: its statement, and the values of its iterators."""

    statement: str
    values: tuple[int, ...]

    @staticmethod
    def of(instance: Instance) -> Dot:
        return Dot(instance.statement, tuple(instance.iterators.values()))


# Which of a statement's iterators runs down and which across, by position. It may lack either.
Axes = tuple[int | None, int | None]


@dataclass(frozen=True)
class Sample:
    """`dots` has the leaf of each instance in view. `is_cut` if the statements reach beyond the rows or columns."""

    state: State
    sizes: Mapping[str, int]
    axes: Mapping[str, Axes]
    dots: Mapping[Dot, Place]
    is_cut: bool
    shown: Mapping[str, isl.Set]

    def cell(self, dot: Dot) -> tuple[int | None, int | None]:
        return _cell(dot, self.axes[dot.statement])

    def values(self, dot: Dot) -> dict[str, int]:
        """The sizes and the iterators, by name."""
        return {**self.sizes, **dict(zip(self.state.statements[dot.statement].iterators, dot.values, strict=True))}

    def arrows(self) -> tuple[dict[tuple[Dot, Dot], bool], bool]:
        """The dependent pairs in view, each with whether a value flows between them; and whether that is all."""
        is_all = True
        found: dict[tuple[Dot, Dot], bool] = {}
        for edge in edges(self.state, list(dict.fromkeys(self.dots.values()))):
            link = edge.dependence
            pairs = at_sizes(edge.relation, self.sizes)
            pairs = pairs.intersect_domain(self.shown[link.source]).intersect_range(self.shown[link.sink])
            if integer(pairs.wrap().count_val()) > _MOST_PAIRS:
                pairs, is_all = pairs.lexmin(), False
            rank = len(self.state.statements[link.source].iterators)
            for values in enumerated(pairs.wrap()):
                pair = Dot(link.source, values[:rank]), Dot(link.sink, values[rank:])
                if pair[0] in self.dots and pair[1] in self.dots:
                    found[pair] = found.get(pair, False) or link.kind == "flow"
        return found, is_all


def small_sizes(state: State, given: Mapping[str, int], wishes: Mapping[str, int] | int) -> dict[str, int]:
    """Every size: as `given`, or else the allowed value that is nearest to its wish, from above if there is one.

    The largest wish is granted first.
    """
    values = dict(given)
    wishes = dict.fromkeys(state.sizes.symbols, wishes) if isinstance(wishes, int) else wishes
    for name, wanted in sorted(wishes.items(), key=lambda wish: -wish[1]):
        if name not in values:
            allowed = state.sizes.about([name])
            # The context lacks requirements with cases, such as `N >= 12 or N == 0`.
            for condition in (requirement.condition for requirement in state.sizes.requirements):
                if condition.is_affine and condition.variables - values.keys() == {name}:
                    allowed = allowed.intersect(to_sizes(condition))
            names = size_names(allowed.get_space())
            allowed = isl.Set.from_params(allowed).move_dims(SET, 0, PARAM, 0, len(names))
            for position, other in enumerate(names):
                if other in values:
                    allowed = allowed.fix_val(SET, position, sets.val(values[other]))
            values[name] = wanted
            if name in names and not allowed.is_empty():
                values[name] = sets.nearest(allowed, names.index(name), wanted)
    for name, definition in state.sizes.derived:
        values.setdefault(name, definition.evaluate(values))
    return values


def check_size(state: State, name: str, value: object) -> int:
    """A value that a user has given for a size."""
    if name not in (symbols := state.sizes.symbols):
        listed = f"the sizes are {shortened(', '.join(symbols), 300)}" if symbols else "every extent is a constant"
        raise ArgumentError(f"there is no size {name!r}; {listed}", argument="sizes")
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise ArgumentError(f"the size {name} must be an integer, not {value!r}", argument="sizes")
    return int(value)


def lay_out(statements: Sequence[Statement], names: Sequence[str] = ()) -> dict[str, Axes]:
    """Each statement's axes: `names` or the deepest one's first two iterators, by name and failing that in order."""
    if not names:
        names = max(map(moving_iterators, statements), key=len, default=())[:2]
        names = names or max((statement.iterators for statement in statements), key=len, default=())[:2]
    down, across = (None, None, *names)[-2:]
    found: dict[str, Axes] = {}
    for statement in statements:
        own = statement.iterators
        moving = moving_iterators(statement) or own
        usable = moving if len(moving) > 1 else own
        row, column = (own.index(name) if name in usable else None for name in (down, across))
        free = [position for position in map(own.index, moving) if position not in (row, column)]
        if down is not None and row is None and len(free) > (column is None):
            row = free.pop(0)
        found[statement.name] = row, free[0] if column is None and free else column
    return found


def moving_iterators(statement: Statement) -> tuple[str, ...]:
    """The iterators that take more than one value, unlike that of an axis kept by `keepdims`."""
    bounds = (constant_bounds(statement.domain, position) for position in range(len(statement.iterators)))
    return tuple(
        name for name, (low, high) in zip(statement.iterators, bounds, strict=True) if low is None or low != high
    )


def sample(
    state: State,
    sizes: Mapping[str, int],
    axes: Mapping[str, Axes],
    window: tuple[int, int],
    needed: Sequence[Dot] = (),
) -> Sample:
    """The first `window` rows and columns, and those around the `needed` instances.

    Where a cell has several instances, the dot is a needed one, else one in the same plane, else the first.
    """
    shown, dots, is_cut = {}, {}, False
    domains = {name: at_sizes(state.statements[name].domain, sizes) for name in axes}
    spans = [_spans(domains, axes, needed, side, length) for side, length in enumerate(window)]
    for name, whole in domains.items():
        kept = whole
        for position, ranges in zip(axes[name], spans, strict=True):
            if position is not None and ranges:
                kept = union(between(kept, position, low, high) for low, high in ranges)
        is_cut = is_cut or not whole.is_subset(kept)
        own = [dot for dot in needed if dot.statement == name]
        used = [position for position in axes[name] if position is not None]
        for position in set(range(kept.dim(SET))).difference(used) if own else ():
            kept = between(kept, position, own[0].values[position], own[0].values[position])
        kept = sets.graph(kept, (sets.coordinate(kept.get_space(), n) for n in used)).reverse().lexmin().range()
        shown[name] = kept = union([kept, *(sets.only(whole, dot.values) for dot in own)])
        taken = {_cell(dot, axes[name]) for dot in own}
        for place in state.places_of(name):
            for values in enumerated(kept.intersect(at_sizes(place.leaf.instances, sizes))):
                if (dot := Dot(name, values)) in own or _cell(dot, axes[name]) not in taken:
                    dots[dot] = place
    return Sample(state, sizes, axes, dots, is_cut, shown)


def _spans(
    domains: Mapping[str, isl.Set], axes: Mapping[str, Axes], needed: Iterable[Dot], side: int, length: int
) -> list[tuple[int, int]]:
    """The ranges of values in view along one side."""
    lows = (constant_bounds(domains[name], own[side] or 0)[0] for name, own in axes.items() if own[side] is not None)
    first = min((low for low in lows if low is not None), default=None)
    around = (value for dot in needed if (value := _cell(dot, axes[dot.statement])[side]) is not None)
    return [*([] if first is None else [(first, first + length - 1)]), *((value - 1, value + 1) for value in around)]


def _cell(dot: Dot, axes: Axes) -> tuple[int | None, int | None]:
    row, column = (None if position is None else dot.values[position] for position in axes)
    return row, column
