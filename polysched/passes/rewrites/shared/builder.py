"""How a rewriting step makes its new arrays, statements and loops.

    builder = Builder(state)
    around = Iterations(builder, place, place.loops_above(loop))
    held = around.element(around.array("s_running", dtype))
    load, store = around.load_and_store(target, held)
    ...
    return builder.finish(replaced(state.tree, loop, sequence([load, loop, store])))

Each name that a step asks for is made unique. A new leaf can simply be put under old loops: the builder knows their
values at its statement, and `finish` fills those in.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import islpy as isl

from polysched.analysis.folds import converted
from polysched.analysis.spans import fixed_span, in_loops, outer_names
from polysched.errors import IllegalSchedule
from polysched.model.affine import from_function, set_space
from polysched.model.arrays import Array, dense_strides
from polysched.model.dtypes import DType
from polysched.model.expressions import Element, SomeExpression, substitute
from polysched.model.index import ONE, ZERO, Index, index, maximum
from polysched.model.rewrite import Origin, Rewrite, Untouched
from polysched.model.state import State
from polysched.model.statements import Assign, Body, Statement
from polysched.model.tree import Leaf, Loop, Node, Place, Values, nest, statement_names, transform
from polysched.polyhedra.names import escape, fresh
from polysched.polyhedra.sets import IN, axis, coordinate, union


class Builder:
    """The `arrays` and `statements` of the state that is being made from `state`, and the `origins` of the new ones."""

    def __init__(self, state: State) -> None:
        self.state, self.sizes = state, state.sizes
        self.arrays, self.statements = dict(state.arrays), dict(state.statements)
        self.origins: dict[str, list[Origin | Untouched]] = {}
        self._loop_names = {*state.loops, *state.sizes.names}
        # For each old loop, its dimensions at each new statement.
        self._values: dict[str, dict[str, Sequence[isl.PwAff]]] = {}

    def array(self, name: str, dtype: DType, shape: Sequence[Index], order: Sequence[int] | None = None) -> Array:
        """A dense temporary. `order` lists its axes from the slowest in memory to the fastest."""
        name = fresh(name, self.arrays, "_")
        self.arrays[name] = Array(name, dtype, tuple(shape), dense_strides(shape, order), "temporary")
        return self.arrays[name]

    def array_like(self, name: str, model: Array, leading: Sequence[Index] = ()) -> Array:
        """A temporary that holds a copy of `model` for each value of some `leading` axes."""
        order = [*range(len(leading)), *(len(leading) + n for n in model.memory_order)]
        return self.array(name, model.dtype, [*leading, *self.shape(model.shape)], order)

    def shape(self, extents: Iterable[Index]) -> list[Index]:
        """`extents`, with 0 in place of a negative one."""
        return [self.sizes.ranges.simplify(maximum(extent, 0)) for extent in extents]

    def iterators(self, loops: Sequence[Loop], beside: Collection[str] = ()) -> list[str]:
        """An iterator for each dimension of `loops`, for a statement that has others `beside` them."""
        names: list[str] = []
        for loop in loops:
            for _ in loop.dims:
                names.append(fresh(loop.name, {*self.sizes.names, *beside, *names}))
        return names

    def axes(self, array: Array, beside: Collection[str] = ()) -> list[str]:
        """An iterator for each axis of `array`, for a statement that has others `beside` them."""
        taken = {*self.sizes.names, *self.state.loops, *beside}
        return [fresh(f"{array.name}.{n}", taken) for n in range(len(array.shape))]

    def statement(
        self, name: str, iterators: Sequence[str], points: isl.Set, body: Body, loops: Sequence[Loop] = ()
    ) -> Leaf:
        """A new statement over `points`. Its first iterators are the dimensions of the old `loops`."""
        name = fresh(name, self.statements, "_")
        domain = isl.Set.universe(set_space(name, iterators)).intersect(points.set_tuple_name(escape(name)))
        dims = (coordinate(domain.get_space(), n) for n in range(len(iterators)))
        values = {loop.name: [next(dims) for _ in loop.dims] for loop in loops}
        return self.put(Statement(name, tuple(iterators), domain, body), values)

    def beside(self, place: Place, name: str, body: Body) -> Leaf:
        """A new statement with the instances of the one at `place`, and with the same values for its loops."""
        old, name = self.state.statements[place.leaf.statement], fresh(name, self.statements, "_")
        domain = old.domain.set_tuple_name(escape(name))
        values = {}
        for loop in place.loops:
            values[loop.name] = [dim[old.name].set_tuple_id(IN, domain.get_tuple_id()) for dim in loop.dims]
        return self.put(Statement(name, old.iterators, domain, body), values)

    def put(self, statement: Statement, values: Mapping[str, Sequence[isl.PwAff]]) -> Leaf:
        """Add a statement, or replace the one of its name. `values` has the dimensions of each old loop at it."""
        self.statements[statement.name] = statement
        for loop, dims in values.items():
            self._values.setdefault(loop, {})[statement.name] = dims
        return Leaf(statement.name, statement.domain)

    def change(self, statement: str, **changes: Any) -> Leaf:
        """Give a statement another `body`, say, or a smaller `domain`."""
        return self.put(replace(self.statements[statement], **changes), {})

    def stands_for(self, new: Leaf, old: Statement) -> None:
        """Tell the verifier that `new`, which has the iterators of `old` among its own, computes what that did."""
        self.origins[new.statement] = [Origin(old.name, tuple(map(index, old.iterators)))]

    def loop_name(self, wanted: str) -> str:
        name = fresh(wanted, self._loop_names)
        self._loop_names.add(name)
        return name

    def loop_over(self, name: str, iterator: str, body: Node) -> Loop:
        """A loop through an iterator that all the statements in `body` have."""
        values = {one: self.statements[one].function(index(iterator)) for one in statement_names(body)}
        return Loop(name, (values,), body)

    def nest_over(self, iterators: Sequence[str], body: Node) -> Node:
        """A loop through each of `iterators`, outermost first, and named after it."""
        return nest([self.loop_over(self.loop_name(name.partition("#")[0]), name, body) for name in iterators], body)

    def nest_like(self, models: Sequence[Loop], body: Node) -> Node:
        """Serial loops that count as the old loops `models` do, and are named after them."""
        names = [self.loop_name(model.name.partition("#")[0]) for model in models]
        return nest([Loop(name, self.dims(model, body), body) for name, model in zip(names, models, strict=True)], body)

    def dims(self, loop: Loop, body: Node) -> tuple[Values, ...]:
        """The dimensions of an old loop at the statements in `body`, whether those are old or new."""
        new, names = self._values.get(loop.name, {}), statement_names(body)
        return tuple(
            {name: new[name][n] if name in new else dim[name] for name in names} for n, dim in enumerate(loop.dims)
        )

    def finish(self, tree: Node, **claims: Any) -> State:
        """The new state, which has yet to be proved. `claims` are the fields of its `Rewrite`, but for the origins."""

        def filled(node: Node) -> Node:
            if not isinstance(node, Loop) or self._values.get(node.name, {}).keys().isdisjoint(statement_names(node)):
                return node
            return replace(node, dims=self.dims(node, node.child))

        rewrite, tree = Rewrite(self.origins, **claims), transform(tree, filled)
        return self.state.rewritten(
            rewrite, sizes=self.sizes, arrays=self.arrays, statements=self.statements, tree=tree
        )


class Iterations:
    """The iterations of some `loops` around a leaf, as the domain of new statements and the shape of new arrays.

    Those in which only one of the `others` runs count too.
    """

    def __init__(self, builder: Builder, place: Place, loops: Sequence[Loop], others: Sequence[Place] = ()) -> None:
        self.builder, self.place, self.loops = builder, place, loops
        self.points = union(at.times(loops).range() for at in (place, *others)).coalesce()
        self.iterators = builder.iterators(loops)
        self.spans = [fixed_span(axis(self.points, n), builder.sizes.names) for n in range(len(self.iterators))]
        # The iterations of a loop that only data ends take turns at one element.
        self.endless = [not builder.sizes.unbounded.isdisjoint(span.extent.variables) for span in self.spans]
        self.shape = builder.shape(ONE if x else span.extent for span, x in zip(self.spans, self.endless, strict=True))
        # From the `outer_names` of the loops to the iterators.
        self.renaming = dict(zip(outer_names(loops), map(index, self.iterators), strict=True))

    def array(self, name: str, dtype: DType, slowest: int | None = None) -> Array:
        """A temporary with an element for each iteration."""
        return self.builder.array(name, dtype, self.shape, sorted(range(len(self.shape)), key=lambda n: n != slowest))

    def element(self, array: Array, place: Place | None = None) -> Element:
        """The iteration's element of such an array, for a new statement, or for the old one at `place`."""
        values = list(map(index, self.iterators))
        if place is not None:
            iterators = self.builder.state.statements[place.leaf.statement].iterators
            values = [from_function(value, iterators) for value in place.values(self.loops)]
        axes = zip(self.spans, values, self.endless, strict=True)
        return Element(array.dtype, array.name, tuple(ZERO if x else span.position(at) for span, at, x in axes))

    def moved(self, value: SomeExpression, inner: Mapping[str, Index] | None = None) -> SomeExpression:
        """An expression of the leaf's statement, for a new one. `inner` gives values to further loops."""
        old = in_loops(self.builder.state, self.place)
        new = {name: at.substitute(inner or {}).substitute(self.renaming) for name, at in old.items()}
        return substitute(value, new)

    def statement(self, purpose: str, body: Body, points: isl.Set | None = None, axes: Sequence[str] = ()) -> Leaf:
        """A statement that runs in each iteration, or else at `points`, which may have further `axes`."""
        name, points = f"{self.place.leaf.statement}_{purpose}", self.points if points is None else points
        return self.builder.statement(name, [*self.iterators, *axes], points, body, self.loops)

    def load_and_store(self, home: Element, held: Element) -> tuple[Leaf, Leaf]:
        """A statement that copies `home` to `held` in each iteration, and one that copies it back."""
        load = self.statement("load", Assign(held, converted(home, held.dtype)))
        return load, self.statement("store", Assign(home, converted(held, home.dtype)))


def element_at(array: Array, iterators: Iterable[str]) -> Element:
    return Element(array.dtype, array.name, tuple(map(index, iterators)))


def in_bounds(array: Array, subscripts: Sequence[Index]) -> Index:
    """`Array.contains`, as a condition that isl can hold."""
    condition = array.contains(subscripts)
    if not condition.is_affine:
        raise IllegalSchedule(f"needs affine extents for {array.name}", array=array.name)
    return condition
