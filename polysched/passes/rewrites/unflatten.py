"""Rewrite a loop's statements over two iterators."""

from dataclasses import replace

from polysched.analysis.spans import loop_spans
from polysched.errors import IllegalSchedule
from polysched.model.affine import from_function, to_map
from polysched.model.index import ZERO, Index, index
from polysched.model.rewrite import Origin
from polysched.model.state import State
from polysched.model.statements import Assign, Statement, rewritten
from polysched.model.tree import Leaf, Loop, Node, Place, replaced, transform
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.rewrites.shared.builder import Builder
from polysched.passes.site import Offers, Site
from polysched.polyhedra.names import escape, fresh
from polysched.polyhedra.sets import SET, constant_bounds


def _offers(at: Site) -> Offers:
    yield at.offer(at.name, at.factor(4))


@declare(_offers, per_loop="factor", makes={"outer": "i.outer", "inner": "i.inner"})
def unflatten(state: State, loop: str, factor: int) -> Outcome:
    """Replace `loop` by an outer loop over an inner one of `factor` iterations, each with an iterator of its own.

        for c in range(256)             ->      for c.outer in range(32)
          y[c] = x[c] / s[c // 8]                 for c.inner in range(8)
                                                    y[8*c.outer + c.inner] = x[8*c.outer + c.inner] / s[c.outer]

    Unlike those of `split`, the two can be flattened with their neighbours. So a nest can take another shape.
    Legal if the loop is serial, and counts an iterator of each of its statements, which are assignments, from 0.
    """
    old, factor = state.loop(loop), arguments.whole(factor, "a factor", 1)
    if not old.is_serial or len(old.dims) > 1 or loop_spans(state, old)[0].first != ZERO:
        raise IllegalSchedule(f"needs a plain serial loop that starts at 0, unlike {loop}")
    builder = Builder(state)
    outer, inner = (builder.loop_name(f"{loop}.{part}") for part in ("outer", "inner"))
    leaves = dict[Node, Node]()
    high, low = {}, {}
    for place in state.places_under(old):
        statement, pair = _over_two(builder, place, old, factor)
        leaves[place.leaf] = Leaf(statement.name, statement.domain)
        high[statement.name], low[statement.name] = (statement.function(index(name)) for name in pair)
    body = transform(old.child, lambda node: leaves.get(node, node))
    nest = Loop(outer, (high,), Loop(inner, (low,), body), band=old.band)
    return Outcome(builder.finish(replaced(state.tree, old, nest)), {"outer": [outer], "inner": [inner]})


def _over_two(builder: Builder, place: Place, loop: Loop, factor: int) -> tuple[Statement, list[str]]:
    """Put the leaf's statement over two iterators in place of the loop's. Returns it, and their names."""
    state = builder.state
    old = state.statements[place.leaf.statement]
    gone = from_function(loop.dims[0][old.name], old.iterators).atom
    if gone not in old.iterators or len(state.places_of(old.name)) > 1 or not isinstance(old.body, Assign):
        raise IllegalSchedule(f"needs an assignment in one place, with an iterator that {loop.name} counts: {old.name}")
    pair = [fresh(f"{gone}_{part}", {*old.iterators, *state.sizes.names}, "_") for part in ("outer", "inner")]
    values = {name: index(name) for name in old.iterators} | {gone: index(pair[0]) * factor + index(pair[1])}
    position = old.iterators.index(gone)
    iterators = (*old.iterators[:position], *pair, *old.iterators[position + 1 :])

    # { old instance -> new instance }
    point = [index(name) for name in old.iterators]
    point[position : position + 1] = index(gone) // factor, index(gone) % factor
    domain = old.domain.apply(to_map(point, old.name, old.iterators)).set_tuple_name(escape(old.name))
    for n, name in enumerate(iterators):
        domain = domain.set_dim_name(SET, n, escape(name))

    ranges = state.sizes.ranges
    for n, name in enumerate(iterators):
        low, high = constant_bounds(domain, n)
        ranges = ranges if low is None or high is None else ranges.between(name, low, high)

    def moved(value: Index) -> Index:
        value = value.substitute(values)
        return ranges.simplify(value) if value.is_affine else value  # The proof compares the others as they are spelt.

    new = replace(old, iterators=iterators, domain=domain, body=rewritten(old.body, change_index=moved))
    around = {}
    for other in place.loops:
        if other is not loop:
            around[other.name] = [new.function(moved(from_function(x, old.iterators))) for x in place.values([other])]
    builder.put(new, around)
    builder.origins[old.name] = [Origin(old.name, tuple(values.values()))]
    return new, pair
