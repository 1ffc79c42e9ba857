"""Narrow the sizes that a schedule serves."""

from dataclasses import replace

from polysched.analysis.spans import fixed_span, loop_spans, loop_values
from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.affine import to_sizes
from polysched.model.index import FALSE, Index, at_least, equal
from polysched.model.sizes import Assumption
from polysched.model.state import State
from polysched.model.tree import Leaf, Node, statement_names, transform
from polysched.passes import arguments
from polysched.passes.declaration import declare
from polysched.passes.site import Offers, Site


def _offers(at: Site) -> Offers:
    if not all(span.extent.is_constant for span in loop_spans(at.state, at.loop)):
        yield at.offer(at.name, **{at.pick("multiple", "least", "most"): at.pick(4, 2, 16)})


@declare(_offers)
def assume(
    state: State, loop: str, *, least: int | None = None, most: int | None = None, multiple: int | None = None
) -> State:
    """Require at each call that the extent of `loop` lies from `least` to `most`, and is a `multiple` of a number.

    A loop with a bound fits on chip, and one that is a multiple of a vector needs no tail. A call with other sizes
    raises `ArgumentError`, at which `jit` compiles again. Legal if some size is left.
    """
    extent = extent_in_sizes(state, loop)
    conditions = []
    if least is not None:
        conditions.append(at_least(extent, arguments.whole(least, "least", 0)))
    if most is not None:
        conditions.append(at_least(arguments.whole(most, "most", 0), extent))
    if multiple is not None:
        conditions.append(equal(extent % arguments.whole(multiple, "multiple", 1), 0))
    if not conditions:
        raise ArgumentError("assume takes least=, most= or multiple=")
    sizes = state.sizes
    for condition in conditions:
        sizes = sizes.require(Assumption(condition, f"the schedule of loop {loop}"))
    if FALSE in conditions or sizes.context.is_empty():
        raise IllegalSchedule(f"leaves no sizes at all: the extent of {loop} is {extent}")
    if most is None:
        return replace(state.reordered(state.tree), sizes=sizes)

    # Extents are read off the statements' domains, so the bound goes there too.
    bound, statements = to_sizes(at_least(most, extent)), dict(state.statements)
    inside = statement_names(state.places_under(state.loop(loop))[0].loops[0])
    for name in inside:
        statements[name] = replace(statements[name], domain=statements[name].domain.intersect_params(bound))

    def narrowed(node: Node) -> Node:
        if not isinstance(node, Leaf) or node.statement not in inside:
            return node
        if node.instances is state.statements[node.statement].domain:
            return Leaf(node.statement, statements[node.statement].domain)
        return Leaf(node.statement, node.instances.intersect_params(bound))

    return replace(state.reordered(transform(state.tree, narrowed)), sizes=sizes, statements=statements)


def extent_in_sizes(state: State, loop: str) -> Index:
    found = state.loop(loop)
    if len(found.dims) > 1:
        raise IllegalSchedule(f"needs a plain loop, but {loop} is merged", detail="Flatten it instead.")
    return fixed_span(loop_values(state, found), state.sizes.names).extent
