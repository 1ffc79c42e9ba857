"""New statements and arrays for the steps that rewrite a nest."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import islpy as isl

from polysched.analysis.spans import fixed_span, in_loops, outer_names
from polysched.errors import IllegalSchedule
from polysched.model.affine import from_function, set_space
from polysched.model.arrays import Array, dense_strides
from polysched.model.dtypes import DType
from polysched.model.expressions import Element, Expression, substitute
from polysched.model.index import Index, all_of, at_least, index, less, maximum
from polysched.model.rewrite import Origin, Rewrite
from polysched.model.state import State
from polysched.model.statements import Body, Statement
from polysched.model.tree import NOTHING, Leaf, Loop, Node, Place, Values, replaced, statement_names, transform
from polysched.polyhedra.names import escape, fresh
from polysched.polyhedra.sets import IN, axis, coordinate, union


class Frame:
    """The iterations of some `loops` around a leaf, as the domain of new statements and the shape of new arrays.

    It takes in those in which only a leaf `beside` that one runs.
    """

    def __init__(self, state: State, place: Place, loops: Sequence[Loop], beside: Sequence[Place] = ()) -> None:
        self.state, self.place, self.loops = state, place, loops
        self.points = union(at.times(loops).range() for at in (place, *beside)).coalesce()
        self.iterators: list[str] = []
        for loop in loops:
            for _ in loop.dims:
                self.iterators.append(fresh(loop.name, {*state.sizes.names, *self.iterators}))
        self.spans = [fixed_span(axis(self.points, n), state.sizes.names) for n in range(len(self.iterators))]

    def array(self, name: str, dtype: DType, slowest: int | None = None) -> Array:
        """A temporary with an element for each iteration."""
        shape = tuple(self.state.sizes.ranges.simplify(maximum(span.extent, 0)) for span in self.spans)
        order = sorted(range(len(shape)), key=lambda n: n != slowest)
        return Array(name, dtype, shape, dense_strides(shape, order), "temporary")

    def element(self, array: Array, place: Place | None = None) -> Element:
        """The element of the iteration, for a statement of the frame, or for the one at `place`."""
        values = list(map(index, self.iterators))
        if place is not None:
            iterators = self.state.statements[place.leaf.statement].iterators
            values = [from_function(value, iterators) for value in place.values(self.loops)]
        return Element(array.dtype, array.name, tuple(s.position(v) for s, v in zip(self.spans, values, strict=True)))

    def moved(self, value: Expression, others: Mapping[str, Index] | None = None) -> Expression:
        """An expression of the leaf's statement for a statement of the frame. `others` fixes further loops."""
        own = dict(zip(outer_names(self.loops), map(index, self.iterators), strict=True))
        iterators = in_loops(self.state, self.place)
        return substitute(value, {name: at.substitute(others or {}).substitute(own) for name, at in iterators.items()})

    def axes(self, array: Array) -> list[str]:
        """An iterator for each axis of `array`, which no loop has the name of."""
        taken = {*self.state.sizes.names, *self.state.loops, *self.iterators}
        return [fresh(f"{array.name}.{n}", taken) for n in range(len(array.shape))]

    def statement(self, name: str, body: Body, points: isl.Set | None = None, axes: Sequence[str] = ()) -> Statement:
        """A statement over `points`: iterations of the frame, each followed by values of any further `axes`."""
        iterators = (*self.iterators, *axes)
        domain = (self.points if points is None else points).set_tuple_name(escape(name))
        return Statement(name, iterators, isl.Set.universe(set_space(name, iterators)).intersect(domain), body)

    def values(self, statement: Statement) -> dict[str, list[isl.PwAff]]:
        """The dimensions of each loop and of each further axis, by its name, at a statement of the frame."""
        dims = (coordinate(statement.domain.get_space(), n) for n in range(len(statement.iterators)))
        own = {loop.name: [next(dims) for _ in loop.dims] for loop in self.loops}
        return own | {name: [next(dims)] for name in statement.iterators[len(self.iterators) :]}


def in_bounds(array: Array, subscripts: Sequence[Index]) -> Index:
    tests = [all_of(at_least(s, 0), less(s, extent)) for s, extent in zip(subscripts, array.shape, strict=True)]
    if not all(test.is_affine for test in tests):
        raise IllegalSchedule(f"needs affine extents for {array.name}", array=array.name)
    return all_of(*tests)


def loops_along(array: Array, axes: Sequence[str]) -> list[Loop]:
    """Loops over the `axes` of an array in the order of its memory, which `with_values` has yet to fill in."""
    return [Loop(axes[n], ({},), NOTHING) for n in array.memory_order]


def with_leading(state: State, array: Array, name: str, extents: Sequence[Index] = ()) -> Array:
    """A dense temporary that holds a copy of `array` for each value of some leading axes."""
    shape = (*extents, *(state.sizes.ranges.simplify(maximum(extent, 0)) for extent in array.shape))
    order = [*range(len(extents)), *(len(extents) + n for n in array.memory_order)]
    return Array(name, array.dtype, shape, dense_strides(shape, order), "temporary")


def copy_of(statement: Statement, name: str, body: Body | None = None) -> Statement:
    return Statement(name, statement.iterators, statement.domain.set_tuple_name(escape(name)), body or statement.body)


def origin_of(statement: Statement) -> Origin:
    """The origin of a new statement that has the iterators of `statement` among its own."""
    return Origin(statement.name, tuple(map(index, statement.iterators)))


def copied_values(place: Place, name: str) -> dict[str, list[isl.PwAff]]:
    """The dimensions of each loop around a leaf, by its name, at a `copy_of` the leaf's statement."""
    own = isl.Id.read_from_str(place.leaf.instances.get_ctx(), escape(name))
    return {loop.name: [d[place.leaf.statement].set_tuple_id(IN, own) for d in loop.dims] for loop in place.loops}


def with_iterator(state: State, loop: Loop) -> State:
    """The state with a last iterator in each statement under `loop`, which is that loop's value.

    A subscript can then name the loop itself, and need not divide to find it.
    """
    statements, values = dict(state.statements), {}
    for place in state.places_under(loop):
        old = state.statements[place.leaf.statement]
        iterators = (*old.iterators, fresh(loop.name, {*old.iterators, *state.sizes.names}))
        points = isl.Map.from_pw_aff(loop.dims[0][old.name]).intersect_domain(old.domain).wrap().flatten()
        domain = isl.Set.universe(set_space(old.name, iterators)).intersect(points.set_tuple_name(escape(old.name)))
        statements[old.name] = new = replace(old, iterators=iterators, domain=domain)
        dims = {x.name: [from_function(value, old.iterators) for value in place.values([x])] for x in place.loops}
        dims[loop.name] = [index(iterators[-1])]
        values[old.name] = {name: list(map(new.function, own)) for name, own in dims.items()}
    new_leaves = transform(loop, lambda node: leaf_of(statements[node.statement]) if isinstance(node, Leaf) else node)
    tree = with_values(replaced(state.tree, loop, new_leaves), values)
    return state.rewritten(Rewrite(), statements=statements, tree=tree)


def leaf_of(statement: Statement) -> Leaf:
    return Leaf(statement.name, statement.domain)


def with_values(tree: Node, values: Mapping[str, Mapping[str, list[isl.PwAff]]]) -> Node:
    """`tree` with loop values for its new statements. `values` holds those of each, by statement and then by loop."""

    def change(node: Node) -> Node:
        if not isinstance(node, Loop):
            return node
        names = statement_names(node)
        if values.keys().isdisjoint(names):
            return node
        return replace(node, dims=tuple(_dim(node, n, names, values) for n in range(len(node.dims))))

    return transform(tree, change)


def _dim(loop: Loop, n: int, names: Iterable[str], new: Mapping[str, Mapping[str, list[isl.PwAff]]]) -> Values:
    return {name: new[name][loop.name][n] if name in new else loop.dims[n][name] for name in names}
