"""Rewrite a rectangular nest over a single iterator."""

from collections.abc import Sequence
from dataclasses import replace

import islpy as isl

from polysched.analysis.spans import Span, fixed_span, loop_values
from polysched.errors import IllegalSchedule
from polysched.model.affine import from_function, to_set
from polysched.model.flattening import Flattening
from polysched.model.index import ONE, ZERO, Index, all_of, at_least, index, less, maximum, product
from polysched.model.state import State
from polysched.model.statements import Statement
from polysched.model.tree import Leaf, Loop, Node, Place, children, path_to, transform, with_children
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.edits import swapped
from polysched.passes.site import Offers, Site
from polysched.polyhedra.names import escape, fresh
from polysched.polyhedra.sets import OUT, SET, graph


def nest_offers(at: Site) -> Offers:
    if len(at.nest) > 1:
        yield at.offer(*at.nest[: at.pick(2, 2, 3)])


@declare(nest_offers, makes={"merged": "i*j"})
def flatten(state: State, *loops: str, name: str | None = None) -> Outcome:
    """Replace a rectangular perfect nest by one loop, and its statements by ones over that loop's count.

        for i in range(M)                       for i*j in range(P), where the host computes P = M*N
          for j in range(N)             ->        y[f // N, f % N] = x[f // N, f % N] + b[f % N]
            y[i, j] = x[i, j] + b[j]

    A contiguous array's address comes out as `f`. Legal if the loops are unbound, and span a rectangle.
    """
    state, loop = merged(state, loops, name)
    flat = flattened(state, loop)
    if flat is None:
        raise IllegalSchedule("needs loops that each run through one iterator of every statement, over a rectangle")
    return Outcome(flat, {"merged": [loop.name]})


def merged(state: State, loops: Sequence[str], name: str | None = None) -> tuple[State, Loop]:
    """The state with one loop that has the dimensions of all of the perfectly nested `loops`, and that loop."""
    nest = arguments.perfect_nest(state, loops)
    dims = tuple(dim for loop in nest for dim in loop.dims)
    loop = Loop(arguments.new_name(state, name, "*".join(loops), loops), dims, nest[-1].child, band=nest[0].band)
    return swapped(state, nest[0], loop), loop


def flattened(state: State, loop: Loop) -> State | None:
    """The state with the dimensions of `loop` made one iterator, or None if they span no rectangle of iterators."""
    spans = [fixed_span(loop_values(state, loop, n), state.sizes.names) for n in range(len(loop.dims))]
    count = product(maximum(span.extent, 0) for span in spans)
    if not count.is_constant:
        count = state.sizes.ranges.simplify(count)
    taken = frozenset(name for statement in state.statements.values() for name in statement.iterators)
    sizes, count = state.sizes.extent(count, "count", taken)
    flat = fresh("f", sizes.names, "_")

    statements: dict[str, Statement] = {}
    images: dict[str, isl.Map] = {}
    points: dict[str, dict[str, Index]] = {}
    values: dict[str, dict[str, list[Index]]] = {}
    places = state.places_under(loop)
    for place in places:
        found = _over_count(state, place, loop, spans, flat, count)
        if found is None:
            return None
        old = state.statements[place.leaf.statement]
        statements[old.name], images[old.name], points[old.name] = found
        *kept, counter = statements[old.name].iterators
        for other in place.loops:
            dims = [from_function(value, old.iterators) for value in place.values([other])]
            if other is not loop and any(dim.variables & set(old.iterators).difference(kept) for dim in dims):
                return None
            values.setdefault(other.name, {})[old.name] = [index(counter)] if other is loop else dims
    renewed = []

    def change(node: Node) -> Node:
        if isinstance(node, Leaf) and node.statement in statements:
            return Leaf(node.statement, statements[node.statement].domain)
        if not isinstance(node, Loop):
            return node
        dims = tuple(
            {**dim, **{name: statements[name].function(row[n]) for name, row in values[node.name].items()}}
            for n, dim in enumerate(({},) if node.name == loop.name else node.dims)
        )
        renewed.append((node.dims, dims))
        return replace(node, dims=dims)

    tree = transform(loop, change)
    for node, position in reversed(path_to(state.tree, loop)):
        tree = change(with_children(node, [tree if n == position else child for n, child in enumerate(children(node))]))
    after = state.reordered(tree)
    flattenings = (*state.flattenings, Flattening(places[0].loops_above(loop), loop, images, points, renewed))
    return replace(after, sizes=sizes, statements={**state.statements, **statements}, flattenings=flattenings)


def _over_count(
    state: State, place: Place, loop: Loop, spans: list[Span], flat: str, count: Index
) -> tuple[Statement, isl.Map, dict[str, Index]] | None:
    """The leaf's statement with the last iterator `flat` in place of those of `loop`, if those span the rectangle.

    It comes with `{ old instance -> new instance }`, and with each iterator that has gone in terms of the new one.
    """
    old = state.statements[place.leaf.statement]
    flat = fresh(flat, {*old.iterators, *state.sizes.names}, "_")
    replacements: dict[str, Index] = {}
    # From the fastest dimension on: `rest` is what is left of the count, and `number` the count in the old iterators.
    rectangle, rest, number, weight = [], index(flat), ZERO, ONE
    for n, (function, span) in reversed(list(enumerate(zip(place.values([loop]), spans, strict=True)))):
        value = from_function(function, old.iterators)
        moving = sorted(value.variables.intersection(old.iterators))
        slope = value.slope(moving[0]) if len(moving) == 1 and moving[0] not in replacements else None
        if slope not in (index(1), index(-1)):
            return None
        wanted = span.first + (rest % span.extent if n else rest) * span.stride
        replacements[moving[0]] = (wanted - value.substitute({moving[0]: 0})) * slope
        rest //= span.extent
        at = span.position(value)
        number, weight = number + at * weight, weight * span.extent
        rectangle += [at_least(at, 0), less(at, span.extent), at_least(span.first + at * span.stride, value)]

    others = old.domain
    for iterator in replacements:
        others = others.eliminate(SET, old.iterators.index(iterator), 1)
    whole = state.sizes.given(others.intersect(to_set(all_of(*rectangle), old.name, old.iterators)))
    if len(state.places_of(old.name)) > 1 or not whole.is_subset(old.domain):
        return None
    for position in sorted(map(old.iterators.index, replacements), reverse=True):
        others = others.project_out(SET, position, 1)
    iterators = (*(name for name in old.iterators if name not in replacements), flat)
    others = others.add_dims(SET, 1).set_dim_name(SET, len(iterators) - 1, escape(flat))
    counted = to_set(all_of(at_least(index(flat), 0), less(index(flat), count)), old.name, iterators)
    domain = counted.intersect(others.set_tuple_name(escape(old.name)))
    image = graph(old.domain, (old.function(index(name)) for name in iterators[:-1]))
    if number.is_affine:
        image = image.flat_range_product(isl.Map.from_pw_aff(old.function(number)))
    else:
        image = image.add_dims(OUT, 1)
    image = image.set_tuple_name(OUT, escape(old.name)).intersect_range(domain)
    return Statement(old.name, iterators, domain, old.substituted(replacements).body, old.run), image, replacements
