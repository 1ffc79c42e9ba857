"""Compute, in each iteration of a consumer's loop, the part of an array that the iteration reads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import islpy as isl

from polysched.analysis.accesses import touch
from polysched.analysis.liveness import users
from polysched.analysis.spans import Span, constant_span, fixed_span, outer_names, values_at
from polysched.errors import IllegalSchedule
from polysched.model.affine import from_function
from polysched.model.arrays import Array, dense_strides
from polysched.model.expressions import Element
from polysched.model.index import ZERO, Index, index, maximum
from polysched.model.state import State
from polysched.model.statements import Assign, Body, Statement, with_elements
from polysched.model.tree import (
    Leaf,
    Loop,
    Mark,
    Node,
    Place,
    Values,
    replaced,
    restricted,
    sequence,
    shared_loops,
    statement_names,
    transform,
)
from polysched.passes.declaration import Outcome, declare
from polysched.passes.edits import with_unique_names
from polysched.passes.rewrites.inline import array_named
from polysched.passes.rewrites.shared.builder import Builder
from polysched.passes.site import each_produced_array
from polysched.polyhedra.names import escape, fresh
from polysched.polyhedra.sets import OUT, axis, coordinate, to_parameters, union


@declare(each_produced_array, makes={"producer": "i, i#2"})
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
        is_indirect = any(a.array == array.name and a.element and a.element.children for a in statement.accesses)
        is_plain = isinstance(statement.body, Assign) and not is_indirect
        if not is_plain or (place in writers and not touch(statement, statement.accesses[-1], array).exact):
            raise IllegalSchedule(f"cannot tell which part of {array.name} {statement.name} uses", array=array.name)
    if any(not place.is_under(loop) for one in consumers for place in state.places_of(one.leaf.statement)):
        raise IllegalSchedule(f"needs consumers that lie wholly in {at}", detail="Split off tails afterwards.")
    moves = len(consumers) + len(writers) == len(places) and array.role == "temporary"
    after = _LocalCopies(state, array, loop, consumers, moves).applied(writers)
    made = [name for name in after.loop(at).contents.loops if name not in loop.contents.loops]
    return Outcome(after, {"producer": made})


def _writes(state: State, place: Place, array: Array) -> bool:
    return any(a.writes and a.array == array.name for a in state.statements[place.leaf.statement].accesses)


class _LocalCopies:
    """A tile is one iteration of `outer`, the loops down to `loop`. `needed` is `{ [tile] -> [element] }`.

    If the array `moves`, nothing else uses it, so its old statements go and the `local` copies take its name.
    """

    def __init__(self, state: State, array: Array, loop: Loop, consumers: list[Place], moves: bool) -> None:
        self.state, self.array, self.consumers, self.moves = state, array, consumers, moves
        self.builder, self.outer = Builder(state), [*consumers[0].loops_above(loop), loop]
        self.dims = [dim for outer in self.outer for dim in outer.dims]
        reads = []
        for place in consumers:
            statement, instances = state.statements[place.leaf.statement], place.times(self.outer).reverse()
            own = (access for access in statement.accesses if access.array == array.name)
            reads += [instances.apply_range(touch(statement, access, array).relation) for access in own]
        self.needed = union(reads)
        footprint = to_parameters(self.needed, [escape(name) for name in outer_names(self.outer)])
        self.spans = [
            *map(self._tile_span, self.dims),
            *(constant_span(axis(footprint, n)) or Span(ZERO, 1, extent) for n, extent in enumerate(array.shape)),
        ]
        shape = [maximum(span.extent, 0) for span in self.spans]
        name = array.name if moves else fresh(f"{array.name}_local", state.arrays, "_")
        self.local = self.builder.arrays[name] = Array(name, array.dtype, (*shape,), dense_strides(shape), "temporary")

    def applied(self, writers: list[Place]) -> State:
        state, builder = self.state, self.builder
        producers = dict.fromkeys(place.leaf.statement for place in writers)
        nest = self._nest({name: self._copy(state.statements[name]) for name in producers})
        for consumer in {state.statements[place.leaf.statement] for place in self.consumers}:
            tile = [from_function(dim[consumer.name], consumer.iterators) for dim in self.dims]
            builder.change(consumer.name, body=self._redirected(consumer.body, tile))
        for name in producers if self.moves else ():
            del builder.statements[name]
        rest = restricted(state.tree, lambda leaf: leaf.instances if leaf.statement in builder.statements else None)
        (nest,) = with_unique_names([nest], rest.contents.loops)
        body = rest.contents.loops[self.outer[-1].name].child
        return builder.finish(replaced(rest, body, _prefixed(nest, body)))

    def _tile_span(self, dim: Mapping[str, isl.PwAff]) -> Span:
        values = union(values_at(place, (), dim[place.leaf.statement]) for place in self.consumers)
        return fixed_span(values, self.state.sizes.names)

    def _copy(self, old: Statement) -> tuple[str, isl.Map]:
        """The name of a copy of `old` for each tile that needs it, and `{ copy[tile, instance] -> instance }`."""
        pairs = self.needed.apply_range(touch(old, old.accesses[-1], self.array).relation.reverse())
        # In a loop that is around the old statement too, an iteration computes only its own instances.
        shared = shared_loops(self.state.places_of(old.name)[0], self.consumers[0])
        for n, dim in enumerate(dim for loop in shared for dim in loop.dims):
            pairs = pairs.intersect(coordinate(pairs.domain().get_space(), n).eq_map(dim[old.name]))
        tile = self.builder.iterators(self.outer, old.iterators)
        body, points = self._redirected(old.body, list(map(index, tile))), pairs.wrap().flatten().coalesce()
        copy = self.builder.statement(f"{old.name}_at", [*tile, *old.iterators], points, body, self.outer)
        self.builder.stands_for(copy, old)
        origin = copy.instances.identity().project_out(OUT, 0, len(tile)).set_tuple_name(OUT, escape(old.name))
        return copy.statement, origin

    def _redirected(self, body: Body, tile: list[Index]) -> Body:
        values = dict(zip(outer_names(self.outer), tile, strict=True))
        spans = [replace(span, first=span.first.substitute(values)) for span in self.spans]

        def change(element: Element) -> Element:
            if element.array != self.array.name:
                return element
            local = tuple(span.position(s) for span, s in zip(spans, [*tile, *element.indices], strict=True))
            return replace(element, array=self.local.name, subscripts=local)

        return with_elements(body, change)

    def _nest(self, copies: Mapping[str, tuple[str, isl.Map]]) -> Node:
        """The producers' own loops, around their copies."""
        outer = {loop.name for loop in self.outer}

        def pulled(dim: Values, body: Node) -> Values:
            inside = statement_names(body)
            return {
                name: dim[old].pullback_pw_multi_aff(isl.PwMultiAff.from_map(origin))
                for old, (name, origin) in copies.items()
                if name in inside
            }

        def copied(node: Node) -> Node:
            if isinstance(node, Leaf):
                name, origin = copies[node.statement]
                return Leaf(name, origin.intersect_range(node.instances).domain().coalesce())
            if isinstance(node, Loop) and node.name not in outer:
                return Loop(node.name, tuple(pulled(dim, node.child) for dim in node.dims), node.child)
            return node.child if isinstance(node, Loop | Mark) else node

        own = restricted(self.state.tree, lambda leaf: leaf.instances if leaf.statement in copies else None)
        return transform(own, copied)


def _prefixed(nest: Node, body: Node) -> Node:
    """Stagings at the loop cover the producers too."""
    return Mark(body.label, _prefixed(nest, body.child)) if isinstance(body, Mark) else sequence([nest, body])
