"""Give each iteration of a short loop statements of its own."""

from dataclasses import replace

import islpy as isl

from polysched.analysis.spans import fixed_span, loop_values
from polysched.errors import IllegalSchedule
from polysched.model.affine import from_function, to_set
from polysched.model.expressions import Expression, choice_by_index
from polysched.model.index import Index, equal, index
from polysched.model.rewrite import AnySizes, Origin
from polysched.model.state import State
from polysched.model.statements import rewritten, substituted
from polysched.model.tree import Leaf, Loop, Node, Place, replaced, restricted, sequence, transform
from polysched.passes.declaration import declare
from polysched.passes.rewrites.shared.builder import Builder
from polysched.passes.site import Offers, Site
from polysched.polyhedra.sets import SET

MOST_ITERATIONS = 8


def _offers(at: Site) -> Offers:
    yield at.offer(at.name)


@declare(_offers)
def spell_out(state: State, loop: str) -> State:
    """Replace a short `loop` by a copy of its body for each iteration, with statements and loops of its own.

        for i                                   for i
          for c in range(2)             ->        for j: f[i, 0] += w[i, j] * p[j, 0]
            for j                                 for j#2: f[i, 1] += w[i, j#2] * p[j#2, 1]
              f[i, c] += w[i, j] * p[j, c]

    Unlike those of `unroll`, the copies can then be moved and fused apart. Legal if the loop has at most 8 constant
    values, runs through an iterator of each statement, and is serial and under no mark, like the loops in it.
    """
    old = state.loop(loop)
    places = state.places_under(old)
    if not all(inner.is_serial for inner in old.contents.loops.values()) or any(place.is_marked for place in places):
        raise IllegalSchedule(f"needs a serial loop under no mark, unlike {loop}")
    if any(len(state.places_of(place.leaf.statement)) > 1 for place in places):
        raise IllegalSchedule(f"needs each statement of {loop} in one place")
    if not (values := short_values(state, old)):
        raise IllegalSchedule(f"needs a loop of at most {MOST_ITERATIONS} constant values, unlike {loop}")

    builder, names = Builder(state), set(old.contents.loops)
    copies = [_copy(builder, old, number, value, names) for number, value in enumerate(values)]
    for place in places:
        del builder.statements[place.leaf.statement]
    tree = replaced(state.tree, old, sequence(copies))
    return builder.finish(tree, assumes=[AnySizes()])


def short_values(state: State, loop: Loop) -> range:
    """The values of a loop that is short enough to spell out. Of any other, none."""
    span = fixed_span(loop_values(state, loop), state.sizes.names)
    is_fixed = len(loop.dims) == 1 and span.first.is_constant and span.extent.is_constant
    if not is_fixed or span.extent.constant > MOST_ITERATIONS:
        return range(0)
    return range(span.first.constant, span.first.constant + span.extent.constant * span.stride, span.stride)


def _copy(builder: Builder, loop: Loop, number: int, value: int, unused_names: set[str]) -> Node:
    """The body of `loop` in one iteration. The first copy of an inner loop keeps its name."""
    new: dict[Node, Leaf] = {}
    for place in builder.state.places_under(loop):
        if leaf := _statement_at(builder, place, loop, number, value):
            new[place.leaf] = leaf

    def copied(node: Node) -> Node:
        if isinstance(node, Leaf):
            return next(leaf for old, leaf in new.items() if isinstance(old, Leaf) and old.statement == node.statement)
        if not isinstance(node, Loop):
            return node
        name = node.name if node.name in unused_names else builder.loop_name(node.name.partition("#")[0])
        unused_names.discard(name)
        return replace(node, name=name, dims=builder.dims(node, node.child))

    return transform(restricted(loop.child, lambda leaf: leaf.instances if leaf in new else None), copied)


def _statement_at(builder: Builder, place: Place, loop: Loop, number: int, value: int) -> Leaf | None:
    """The instances of a statement in one iteration, without the loop's iterator. None if there are none."""
    old = builder.state.statements[place.leaf.statement]
    along = from_function(place.values([loop])[0], old.iterators)
    moving = [name for name in old.iterators if name in along.variables]
    if len(moving) != 1 or (slope := along.slope(moving[0])) not in (index(1), index(-1)):
        raise IllegalSchedule(f"needs a loop that runs through one iterator of {old.name}, unlike {loop.name}")
    assert slope is not None
    fixed: dict[str, Index] = {moving[0]: (index(value) - along.substitute({moving[0]: 0})) * slope}

    points: isl.Set = old.domain.intersect(to_set(equal(along, value), old.name, old.iterators))
    if builder.sizes.given(points).is_empty():
        return None
    points = points.project_out(SET, old.iterators.index(moving[0]), 1)
    iterators = [name for name in old.iterators if name not in fixed]
    body = rewritten(substituted(old.body, fixed), _decided)
    leaf = builder.statement(f"{old.name}_{number}", iterators, points, body)

    new = replace(builder.statements[leaf.statement], run=old.run)
    builder.origins[new.name] = [Origin(old.name, tuple(index(name).substitute(fixed) for name in old.iterators))]
    values = {}
    for other in (other for other in place.loops if other is not loop):
        dims = (from_function(dim, old.iterators).substitute(fixed) for dim in place.values([other]))
        values[other.name] = [new.function(dim) for dim in dims]
    return builder.put(new, values)


def _decided(node: Expression) -> Expression:
    """A choice that depended only on the loop, as one among stacked arrays does, is made now."""
    if (choice := choice_by_index(node)) and choice.condition.is_constant:
        return choice.then if choice.condition.constant else choice.otherwise
    return node
