"""Keep two versions of a nest, for short loops and for long ones."""

from collections.abc import Iterator
from dataclasses import replace

from polysched.analysis.liveness import users
from polysched.errors import IllegalSchedule
from polysched.model.affine import to_sizes
from polysched.model.expressions import Element
from polysched.model.index import Index, all_of, at_least, negation
from polysched.model.state import State
from polysched.model.statements import Assign, with_elements
from polysched.model.tree import Loop, Node, replaced, sequence, statement_names, transform
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.edits import with_marks_on
from polysched.passes.loops.assume import extent_in_sizes
from polysched.passes.rewrites.shared.builder import Builder
from polysched.passes.site import Offers, Site
from polysched.polyhedra.names import fresh


def _offers(at: Site) -> Offers:
    for by in at.inside:
        yield at.offer(at.name, by=by, most=at.factor(1024))


@declare(_offers, makes={"long": "i#2, j#2"})
def branch(state: State, loop: str, *, by: str, most: int) -> Outcome:
    """Run the nest at `loop` only if the extent of the loop `by` is at `most` a number, and else a copy of it.

        for i                   if N <= most
          for j in range(N)       for i: for j: S
            S           ->      if N > most
                                  for i#2: for j#2: S_long

    Each version can then have a schedule of its own, and has its own copy of the temporaries that only the nest uses.
    The host launches one of them. `by` may also name an array, each of whose symbolic extents is then tested. Legal if
    the extent is symbolic.
    """
    top, most = state.loop(loop), arguments.whole(most, "most", 0)
    short = all_of(*(at_least(most, extent) for extent in _extents(state, by)))
    places = state.places_under(top)
    if short.is_constant or any(len(state.places_of(place.leaf.statement)) > 1 for place in places):
        raise IllegalSchedule(f"needs a symbolic extent for {by}, and a nest whose statements are each in one place")
    builder = Builder(state)
    twins = {}
    for name in _own_temporaries(state, top):
        twins[name] = twin = fresh(f"{name}_long", builder.arrays, "_")
        builder.arrays[twin] = replace(state.arrays[name], name=twin)
    names = {name: builder.loop_name(name.rpartition("#")[0] or name) for name in top.contents.loops}

    def in_twin(element: Element) -> Element:
        return replace(element, array=twins.get(element.array, element.array))

    shorts, longs = dict[Node, Node](), dict[Node, Node]()
    for place in places:
        old = state.statements[place.leaf.statement]
        copy = builder.beside(place, f"{old.name}_long", with_elements(old.body, in_twin))
        builder.stands_for(copy, old)
        shorts[place.leaf] = builder.change(old.name, domain=old.domain.intersect_params(to_sizes(short)))
        where_long = copy.instances.intersect_params(to_sizes(negation(short)))
        longs[place.leaf] = builder.change(copy.statement, domain=where_long)

    def copied(node: Node) -> Node:
        if isinstance(node, Loop):
            return replace(node, name=names[node.name], dims=builder.dims(node, node.child))
        return longs.get(node, node)

    versions = transform(top, lambda node: shorts.get(node, node)), with_marks_on(transform(top, copied), twins)
    return Outcome(builder.finish(replaced(state.tree, top, sequence(versions))), {"long": list(names.values())})


def _extents(state: State, by: str) -> list[Index]:
    if isinstance(by, str) and by in state.arrays and by not in state.loops:
        return [extent for extent in state.arrays[by].shape if not extent.is_constant]
    return [extent_in_sizes(state, by)]


def _own_temporaries(state: State, top: Loop) -> Iterator[str]:
    """The temporaries that only assignments under `top` use."""
    accesses = (access for name in statement_names(top) for access in state.statements[name].accesses)
    for name in dict.fromkeys(access.array for access in accesses):
        using = users(state, name)
        is_plain = all(isinstance(state.statements[place.leaf.statement].body, Assign) for place in using)
        if state.arrays[name].role == "temporary" and is_plain and all(place.is_under(top) for place in using):
            yield name
