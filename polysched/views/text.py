"""A schedule as short pseudo-Python."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass

import islpy as isl

from polysched.errors import BudgetExceeded, InternalError
from polysched.model.affine import from_function, from_set
from polysched.model.index import TRUE, Index, index
from polysched.model.marks import Foreign, Label
from polysched.model.state import State
from polysched.model.tree import Leaf, Loop, Mark, Node, Place, Sequence, Values, children, is_empty, leaves
from polysched.polyhedra.context import budget, locked
from polysched.polyhedra.names import fresh
from polysched.polyhedra.sets import IN, SET, graph
from polysched.views.bounds import loop_bounds
from polysched.views.notation import condition_text, statement_text

# A few tenths of a second of isl's time for a nest, and a little more for each of its leaves.
_NEST_BUDGET, _LEAF_BUDGET = 400_000, 20_000

# A longer body loses its middle.
_WIDTH = 400


@locked
def loop_text(state: State) -> str:
    """The loops with their names and bounds, and each statement in terms of them:

        for i.tile in range((N + 15) // 16):  # block.x
            for i.point in range(min(16, N - 16*i.tile)):  # thread.x
                i = i.point + 16*i.tile
                y[i] += 1.0  # S0

    Where isl cannot find a nest's bounds quickly they show as `...`, and its statements keep their own iterators.
    """
    if state.calls:
        return "\n".join(_routines(state))
    whole = state.tree
    nests = whole.children if isinstance(whole, Sequence) and whole.ordered else (whole,)
    return "\n".join(line for nest in nests for line in _nest(state, nest)) or "pass"


def _routines(state: State) -> Iterator[str]:
    """Each routine as a function of the arrays that it shares with others, and then the calls."""
    parameters = [[name for name, array in one.arrays.items() if array.role != "temporary"] for one in state.routines]
    for number, routine in enumerate(state.routines):
        yield f"def routine{number}({', '.join(parameters[number])}):"
        yield from (f"    {line}" for line in loop_text(routine).splitlines())
    for call in state.calls:
        yield f"routine{call.routine}({', '.join(call.arrays[name] for name in parameters[call.routine])})"


def _nest(state: State, nest: Node) -> list[str]:
    allowance = _NEST_BUDGET + _LEAF_BUDGET * len(leaves(nest))
    with suppress(InternalError, BudgetExceeded), budget("showing loop bounds", allowance):
        lines = list(_LoopPrinter(state).lines(nest, (), isl.Set.from_params(state.sizes.context)))
        return lines
    return list(_LoopPrinter(state).lines(nest, (), None))


class _LoopPrinter:
    """`names` are the loop variables above a node, and `known` is where they lie: None if bounds are not sought."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.schedule_maps: dict[Leaf, isl.Map] = {}
        self.descending: dict[int, bool] = {}

    def lines(self, node: Node, names: tuple[str, ...], known: isl.Set | None) -> Iterator[str]:
        if isinstance(node, Leaf):
            yield from self.leaf(node, names, known)
            return
        head = None
        if isinstance(node, Loop):
            head, names, known = self.loop(node, names, known)
        elif isinstance(node, Mark):
            head = f"with {label_text(node.label)}:"
        elif not is_empty(node):
            head = f"with {'in_order' if node.ordered else 'any_order'}():"
        inside = children(node)
        if not isinstance(node, Sequence) and isinstance(only := inside[0], Sequence) and only.ordered:
            inside = only.children
        body: list[str] = []
        defined: list[str] = []
        for child in inside:
            lines = list(self.lines(child, names, known))
            # Neighbouring statements with the same iterators share the lines that define them.
            own = lines[:-1] if isinstance(child, Leaf) and not lines[0].endswith(":") else []
            body += [f"    {line}" for line in (lines[len(own) :] if own == defined else lines)]
            defined = own
        yield from [head, *(body or ["    pass"])] if head else []

    def loop(
        self, loop: Loop, names: tuple[str, ...], known: isl.Set | None
    ) -> tuple[str, tuple[str, ...], isl.Set | None]:
        ranges = []
        times = [] if known is None else [self.schedule_map(place).range() for place in self.state.places_under(loop)]
        for name, dim in zip(_variables(loop), loop.dims, strict=True):
            names += (fresh(name, {*names, *self.state.sizes.names}, "_"),)
            bounds = None if known is None else loop_bounds(times, names, known)
            known = bounds.known if bounds else None if known is None else known.add_dims(SET, 1)
            ranges.append("..." if not bounds else f"reversed({bounds})" if self.descends(dim) else str(bounds))
        notes = [loop.name] * (names[-1] != loop.name) + requests(loop)
        values = f"product({', '.join(ranges)})" if len(ranges) > 1 else ranges[0]
        head = f"for {', '.join(names[-len(ranges) :])} in {values}:"
        return head + (f"  # {', '.join(notes)}" if notes else ""), names, known

    def descends(self, dim: Values) -> bool:
        """Whether the loop falls as iterators rise, and so reads better as its negation, running backwards."""
        if id(dim) not in self.descending:
            slopes = [
                value.as_aff().get_coefficient_val(IN, n).sgn() if _is_linear(value) else 1
                for value in dim.values()
                for n in range(value.dim(IN))
            ]
            self.descending[id(dim)] = -1 in slopes and 1 not in slopes
        return self.descending[id(dim)]

    def schedule_map(self, place: Place) -> isl.Map:
        """`{ instance -> [the loop variables as shown] }`"""
        if place.leaf not in self.schedule_maps:
            dims = [dim for loop in place.loops for dim in loop.dims]
            values = [
                value.neg() if self.descends(dim) else value
                for dim, value in zip(dims, place.values(place.loops), strict=True)
            ]
            self.schedule_maps[place.leaf] = graph(place.leaf.instances, values)
        return self.schedule_maps[place.leaf]

    def leaf(self, leaf: Leaf, names: tuple[str, ...], known: isl.Set | None) -> Iterator[str]:
        statement, condition = self.state.statements[leaf.statement], TRUE
        note = f"{statement.name}({', '.join(statement.iterators)})"
        named: dict[str, Index] = {}
        if known is not None:
            instance = self.schedule_map(self.state.places_under(leaf)[0]).reverse().intersect_domain(known)
            if not known.is_subset(instance.domain()):
                condition = from_set(instance.domain().gist(known), names, known)
            if instance.is_single_valued():
                values = dict(zip(statement.iterators, _iterators(instance, names), strict=True))
                for iterator, value in values.items():
                    if len(value.variables.intersection(names)) > 1:
                        name = fresh(iterator, {*names, *named, *self.state.arrays}, "_")
                        named[name], values[iterator] = value, index(name)
                statement, note = statement.substituted(values), statement.name
        text = statement_text(statement)
        if len(text) > _WIDTH:
            text = f"{text[: _WIDTH // 2]} ... {text[-_WIDTH // 2 :]}"
        lines = [*(f"{name} = {value}" for name, value in named.items()), f"{text}  # {note}"]
        if condition != TRUE:
            lines = [f"if {condition_text(condition, names)}:", *(f"    {line}" for line in lines)]
        yield from lines


def requests(loop: Loop) -> list[str]:
    """What has been asked of a loop."""
    return [*filter(None, [loop.binding]), *["vector"] * loop.vector, *["unroll"] * loop.unroll]


def _variables(loop: Loop) -> list[str]:
    """A name for each dimension that does not read as a product: `i` and `j` for the merged loop `i*j`."""
    if len(parts := loop.name.split("*")) == len(loop.dims):
        return parts
    stem = "_".join(parts)
    return [stem] if len(loop.dims) == 1 else [f"{stem}.{n}" for n in range(len(loop.dims))]


def _is_linear(value: isl.PwAff) -> bool:
    return value.isa_aff() and not value.as_aff().dim(isl.dim_type.div)


def _iterators(instance: isl.Map, names: tuple[str, ...]) -> list[Index]:
    """Each iterator in terms of the loop variables, for `instance`, which is `{ [variables] -> instance }`."""
    function = isl.PwMultiAff.from_map(instance)
    return [from_function(function.get_at(n), names) for n in range(instance.dim(isl.dim_type.out))]


def label_text(label: Label) -> str:
    if isinstance(label, Foreign):
        return f"mark({label.name!r})"
    if not is_dataclass(label):
        return str(label)
    return f"{type(label).__name__}({', '.join(repr(getattr(label, field.name)) for field in fields(label))})"
