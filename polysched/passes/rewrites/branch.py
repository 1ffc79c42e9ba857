"""Keep two versions of a nest, for short loops and for long ones."""

from collections.abc import Iterator
from dataclasses import replace

from polysched.analysis.liveness import users
from polysched.errors import IllegalSchedule
from polysched.model.affine import to_sizes
from polysched.model.index import at_least, negation
from polysched.model.marks import Reduce, Stage
from polysched.model.rewrite import Rewrite
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Leaf, Loop, Mark, Node, replaced, sequence, transform
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.loops.assume import extent_in_sizes
from polysched.passes.rewrites.shared.derived import copied_values, copy_of, leaf_of, origin_of, with_values
from polysched.passes.site import Site
from polysched.passes.step import Step
from polysched.polyhedra.names import fresh


def _offers(at: Site) -> Iterator[Step]:
    for by in at.inside:
        yield Step("branch", at.name, by=by, most=at.factor(1024))


@declare(_offers, makes={"long": "i#2, j#2"})
def branch(state: State, loop: str, *, by: str, most: int) -> Outcome:
    """Run the nest at `loop` only if the extent of the loop `by` is at `most` a number, and else a copy of it.

        for i                   if N <= most
          for j in range(N)       for i: for j: S
            S           ->      if N > most
                                  for i#2: for j#2: S_long

    Each version can then have a schedule of its own, and has its own copy of the temporaries that only the nest uses.
    The host launches one of them. Legal if the extent is symbolic.
    """
    top, short = state.loop(loop), at_least(arguments.whole(most, "most", 0), extent_in_sizes(state, by))
    places = state.places_under(top)
    if short.is_constant or any(len(state.places_of(place.leaf.statement)) > 1 for place in places):
        raise IllegalSchedule(f"needs a symbolic extent for {by}, and a nest whose statements are each in one place")
    arrays, statements, loops = dict(state.arrays), dict(state.statements), {name: name for name in state.loops}
    twins = {}
    for name in dict.fromkeys(a.array for place in places for a in statements[place.leaf.statement].accesses):
        using = users(state, name)
        plain = all(isinstance(statements[place.leaf.statement].body, Assign) for place in using)
        if arrays[name].role == "temporary" and plain and all(place.is_under(top) for place in using):
            twins[name] = fresh(f"{name}_long", arrays, "_")
            arrays[twins[name]] = replace(arrays[name], name=twins[name])
    for name in top.contents.loops:
        loops[name] = fresh(name.rpartition("#")[0] or name, {*state.loops, *loops.values()})

    copies, values = {}, {}
    for place in places:
        old = statements[place.leaf.statement]
        copy = copy_of(old, fresh(f"{old.name}_long", statements, "_"))
        copy = copy.with_elements(lambda element: replace(element, array=twins.get(element.array, element.array)))
        copies[old.name] = statements[copy.name] = replace(
            copy, domain=copy.domain.intersect_params(to_sizes(negation(short)))
        )
        statements[old.name] = replace(old, domain=old.domain.intersect_params(to_sizes(short)))
        values[copy.name] = {loops[name]: dims for name, dims in copied_values(place, copy.name).items()}

    def first(node: Node) -> Node:
        return leaf_of(statements[node.statement]) if isinstance(node, Leaf) else node

    def second(node: Node) -> Node:
        if isinstance(node, Mark) and isinstance(node.label, Stage | Reduce):
            return Mark(replace(node.label, array=twins.get(node.label.array, node.label.array)), node.child)
        if isinstance(node, Loop):
            return replace(node, name=loops[node.name])
        return leaf_of(copies[node.statement]) if isinstance(node, Leaf) else node

    tree = replaced(state.tree, top, sequence([transform(top, first), transform(top, second)]))
    rewrite = Rewrite({copy.name: [origin_of(state.statements[name])] for name, copy in copies.items()})
    after = state.rewritten(rewrite, arrays=arrays, statements=statements, tree=with_values(tree, values))
    return Outcome(after, {"long": [loops[name] for name in top.contents.loops]})
