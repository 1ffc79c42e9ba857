"""Compute, in each iteration of a consumer's loop, the part of an array that the iteration reads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import islpy as isl

from polysched.analysis.accesses import touch
from polysched.analysis.liveness import users
from polysched.analysis.spans import Span, constant_span, fixed_span, outer_names, values_at
from polysched.errors import IllegalSchedule
from polysched.model.affine import from_function, set_space
from polysched.model.arrays import Array, dense_strides
from polysched.model.expressions import Element
from polysched.model.index import ZERO, Index, index, maximum
from polysched.model.rewrite import Rewrite
from polysched.model.state import State
from polysched.model.statements import Assign, Statement
from polysched.model.tree import Leaf, Loop, Mark, Node, Place, loops, restricted, sequence, transform
from polysched.passes.declaration import Outcome, declare
from polysched.passes.edits import with_unique_names
from polysched.passes.rewrites.inline import array_named
from polysched.passes.rewrites.shared.derived import origin_of
from polysched.passes.site import Site
from polysched.passes.step import Step
from polysched.polyhedra.names import escape, fresh
from polysched.polyhedra.sets import OUT, axis, coordinate, to_parameters, union


def _offers(at: Site) -> Iterator[Step]:
    for array in at.produced:
        yield Step("compute_at", array, at.name)


@declare(_offers, makes={"producer": "i, i#2"})
def compute_at(state: State, producer: str, at: str) -> Outcome:
    """Move the statements that write an array, named by itself or by one of them, into the loop `at`.

        for i: t[i] = x[i] + 1                  for i.tile
        for i.tile                        ->      for i in range(4*i.tile, 4*i.tile + 5): t[i.tile, i - 4*i.tile] = ...
          for i.point: y[i] = t[i]*t[i + 1]       for i.point: y[i] = t[i.tile, i.point]*t[i.tile, i.point + 1]

    Each iteration gets its own copy of what it reads, so neighbours compute their overlap twice. The old statements
    stay if anything else needs their array. Legal if nothing that they read has been overwritten by then, and
    neither they nor the loop read an element of the array as the caller gave it.
    """
    array, loop = state.arrays[array_named(state, producer)], state.loop(at)
    places = users(state, array.name)
    consumers = [place for place in places if place.is_under(loop)]
    writers = [place for place in places if _writes(state, place, array)]
    if not consumers or any(place in writers for place in consumers):
        raise IllegalSchedule(
            f"needs a loop that reads {array.name} and does not write it, unlike {at}", array=array.name
        )
    for place in (*consumers, *writers):
        statement = state.statements[place.leaf.statement]
        subscripts = [
            s for a in statement.accesses if a.array == array.name and a.element for s in a.element.subscripts
        ]
        is_plain = isinstance(statement.body, Assign) and all(isinstance(s, Index) for s in subscripts)
        if not is_plain or (place in writers and not touch(statement, statement.accesses[-1], array).exact):
            raise IllegalSchedule(f"cannot tell which part of {array.name} {statement.name} uses", array=array.name)
    if any(not place.is_under(loop) for one in consumers for place in state.places_of(one.leaf.statement)):
        raise IllegalSchedule(f"needs consumers that lie wholly in {at}", detail="Split off tails afterwards.")
    moves = len(consumers) + len(writers) == len(places) and array.role == "temporary"
    after = _Recomputation(state, array, loop, consumers, moves).applied(writers)
    return Outcome(
        after, {"producer": [name for name in after.loop(at).contents.loops if name not in loop.contents.loops]}
    )


def _writes(state: State, place: Place, array: Array) -> bool:
    return any(a.writes and a.array == array.name for a in state.statements[place.leaf.statement].accesses)


class _Recomputation:
    """A tile is one iteration of `outer`, the loops down to `loop`. `needed` is `{ [tile] -> [element] }`."""

    def __init__(self, state: State, array: Array, loop: Loop, consumers: list[Place], moves: bool) -> None:
        self.state, self.array, self.loop, self.consumers, self.moves = state, array, loop, consumers, moves
        self.outer = [*consumers[0].loops_above(loop), loop]
        self.tile = outer_names(self.outer)
        self.needed = union(
            place.times(self.outer).reverse().apply_range(touch(statement, access, array).relation)
            for place in consumers
            for statement in [state.statements[place.leaf.statement]]
            for access in statement.accesses
            if access.array == array.name
        )
        footprint = to_parameters(self.needed, [escape(name) for name in self.tile])
        self.spans = [
            *(self._tile_span(dim) for outer in self.outer for dim in outer.dims),
            *(constant_span(axis(footprint, n)) or Span(ZERO, 1, extent) for n, extent in enumerate(array.shape)),
        ]
        shape = tuple(maximum(span.extent, 0) for span in self.spans)
        name = array.name if moves else fresh(f"{array.name}_local", state.arrays, "_")
        self.local = Array(name, array.dtype, shape, dense_strides(shape), "temporary")

    def applied(self, writers: list[Place]) -> State:
        state = self.state
        statements, origins, copies = dict(state.statements), {}, {}
        for name in dict.fromkeys(place.leaf.statement for place in writers):
            copies[name], origin = self._copy(state.statements[name], fresh(f"{name}_at", statements, "_"))
            statements[copies[name].name], origins[copies[name].name] = copies[name], origin
        for name in {place.leaf.statement for place in self.consumers}:
            values = [dim[name] for outer in self.outer for dim in outer.dims]
            statements[name] = self._redirected(
                statements[name], [from_function(v, statements[name].iterators) for v in values]
            )
        for name in copies if self.moves else ():
            del statements[name]
        tree = self._tree(copies, origins)
        stands_for = {copy.name: [origin_of(state.statements[old])] for old, copy in copies.items()}
        arrays = {**state.arrays, self.local.name: self.local}
        return state.rewritten(Rewrite(stands_for), arrays=arrays, statements=statements, tree=tree)

    def _tile_span(self, dim: Mapping[str, isl.PwAff]) -> Span:
        values = union(values_at(place, (), dim[place.leaf.statement]) for place in self.consumers)
        return fixed_span(values, self.state.sizes.names)

    def _copy(self, old: Statement, name: str) -> tuple[Statement, isl.Map]:
        """The statement once for each tile that needs it, and `{ name[tile, instance] -> instance }`."""
        write = touch(old, old.accesses[-1], self.array).relation
        pairs = self.needed.apply_range(write.reverse())
        for depth, loop in enumerate(self.outer):
            if old.name in loop.dims[0] and self.state.places_of(old.name)[0].is_under(loop):
                start = len(outer_names(self.outer[:depth]))
                for n, dim in enumerate(loop.dims):
                    pairs = pairs.intersect(coordinate(pairs.domain().get_space(), start + n).eq_map(dim[old.name]))
        taken = {*old.iterators, *self.state.sizes.names}
        tile: list[str] = []
        for loop in self.outer:
            for _ in loop.dims:
                tile.append(fresh(loop.name, {*taken, *tile}))
        iterators = (*tile, *old.iterators)
        domain = pairs.wrap().flatten().set_tuple_name(escape(name))
        domain = isl.Set.universe(set_space(name, iterators)).intersect(domain).coalesce()
        origin = domain.identity().project_out(OUT, 0, len(tile)).set_tuple_name(OUT, escape(old.name))
        return self._redirected(Statement(name, iterators, domain, old.body), list(map(index, tile))), origin

    def _redirected(self, statement: Statement, tile: list[Index]) -> Statement:
        values = dict(zip(self.tile, tile, strict=True))
        spans = [replace(span, first=span.first.substitute(values)) for span in self.spans]

        def change(element: Element) -> Element:
            if element.array != self.array.name:
                return element
            subscripts = [*tile, *(s for s in element.subscripts if isinstance(s, Index))]
            local = tuple(span.position(s) for span, s in zip(spans, subscripts, strict=True))
            return Element(element.dtype, self.local.name, local, element.guard)

        return statement.with_elements(change)

    def _tree(self, copies: Mapping[str, Statement], origins: Mapping[str, isl.Map]) -> Node:
        """The old tree with the producers' own loops, over the copies, at the start of the loop's body."""
        outer = {loop.name: len(outer_names(self.outer[:depth])) for depth, loop in enumerate(self.outer)}

        def copied(node: Node) -> Node:
            if isinstance(node, Leaf):
                copy = copies[node.statement]
                return Leaf(copy.name, origins[copy.name].intersect_range(node.instances).domain().coalesce())
            if isinstance(node, Mark) or (isinstance(node, Loop) and node.name in outer):
                return node.child
            if not isinstance(node, Loop):
                return node
            dims = tuple(
                {c.name: _pulled(d[old], origins[c.name]) for old, c in copies.items() if old in d} for d in node.dims
            )
            return Loop(node.name, dims, node.child)

        nest = transform(
            restricted(self.state.tree, lambda leaf: leaf.instances if leaf.statement in copies else None), copied
        )
        rest = restricted(
            self.state.tree, lambda leaf: None if self.moves and leaf.statement in copies else leaf.instances
        )
        (nest,) = with_unique_names([nest], [loop.name for loop in loops(rest)])

        def placed(node: Node) -> Node:
            if not isinstance(node, Loop) or node.name not in outer:
                return node
            dims = tuple(
                {**dim, **{c.name: coordinate(c.domain.get_space(), outer[node.name] + n) for c in copies.values()}}
                for n, dim in enumerate(node.dims)
            )
            return replace(
                node, dims=dims, child=_prefixed(nest, node.child) if node.name == self.loop.name else node.child
            )

        return transform(rest, placed)


def _pulled(value: isl.PwAff, origin: isl.Map) -> isl.PwAff:
    return value.pullback_pw_multi_aff(isl.PwMultiAff.from_map(origin))


def _prefixed(nest: Node, body: Node) -> Node:
    """Stagings at the loop cover the producers too."""
    return Mark(body.label, _prefixed(nest, body.child)) if isinstance(body, Mark) else sequence([nest, body])
