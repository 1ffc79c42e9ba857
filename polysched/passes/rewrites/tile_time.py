"""Take several steps of a time loop while a tile is on chip."""

from collections.abc import Sequence
from dataclasses import replace

import islpy as isl

from polysched.analysis.spans import fixed_span
from polysched.errors import IllegalSchedule
from polysched.model.affine import to_set, to_sizes
from polysched.model.index import FALSE, Index, all_of, at_least, equal, index, less, maximum, minimum, select
from polysched.model.state import State, memoized
from polysched.model.statements import Assign
from polysched.model.tree import Loop, Node, replaced, restricted, sequence, statement_names, transform
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.rewrites.shared.builder import Builder, element_at
from polysched.passes.rewrites.stencils.chain import Chain
from polysched.passes.rewrites.stencils.sweeps import (
    TIME,
    Sweep,
    check_consecutive,
    coordinates,
    sweep_at,
    with_wrapping,
)
from polysched.passes.rewrites.stencils.tiles import Passes, Tiles, wrapping
from polysched.passes.site import Offers, Site
from polysched.polyhedra.names import fresh
from polysched.polyhedra.sets import SET, axis, union


def _offers(at: Site) -> Offers:
    inner = [len(place.loops) - len(at.around) - 1 for place in at.state.places_under(at.loop)]
    if rank := max(inner):
        yield at.offer(at.name, at.pick(2, 1, 3), tile=[at.factor(32) for _ in range(rank)])


@declare(_offers, makes={"pass": "t.pass", "tile": "t.tile0", "stream": "t.point0", "point": "S0.1"})
def tile_time(
    state: State,
    loop: str,
    depth: int,
    *,
    tile: Sequence[int],
    halo: Sequence[int | Sequence[int]] | None = None,
    ahead: int = 0,
) -> Outcome:
    """Run `depth` iterations of the time loop `loop` in each pass over memory, in tiles as `overlap` makes them.

        for t in range(T)                       for t.pass in range(T // depth)
          for i: b[i] = a[i - 1] + a[i + 1]       for t.tile0
          for i: a[i] = b[i - 1] + b[i + 1]  ->     load a; depth times: compute b, compute a; store a
                                                for t in range(T // depth * depth, T): as before

    An array whose old values a pass reads gets one spare copy, and passes go back and forth between the two, so no tile
    reads what another has overwritten. Any other array is stored by the last pass alone. Legal if the loop's body is
    sweeps that read one another's arrays at fixed offsets, which may wrap around, and the halo is wide enough.
    """
    time = state.loop(loop)
    chain = time_chain(state, time, arguments.whole(depth, "depth", 1))
    chain.delay(arguments.whole(ahead, "ahead", 0))
    first, steps = whole_steps(state, chain)
    around = state.places_under(time)[0].loops_above(time)
    # A halo goes around the grid at most once. A smaller grid takes no pass, and leaves all iterations over.
    is_large = all_of(*(at_least(period, wrapping(chain, axis)[1]) for axis, period in chain.periods.items()))
    if is_large == FALSE:
        raise IllegalSchedule("needs a grid that is no smaller than the halo that wraps around it")
    builder, count = Builder(state), select(is_large, maximum(steps, 0) // depth, 0)
    if not count.is_constant:
        iterators = (iterator for statement in state.statements.values() for iterator in statement.iterators)
        name = fresh("passes", {*state.sizes.names, *iterators}, "_")
        builder.sizes = replace(state.sizes, derived=(*state.sizes.derived, (name, count)))
        count = index(name)
    elif not count.constant:
        raise IllegalSchedule(f"needs {depth} whole iterations of {loop}, which has {steps}")

    spares = {name: builder.array_like(f"{name}_spare", state.arrays[name]) for name in chain.carried}
    iterations = _outer_iterations(chain)
    tiles = Tiles(builder, chain, loop, tile, halo, Passes(count, first, spares, around, iterations))
    # With an odd number of passes, the first one starts from the spare.
    is_odd = to_sizes(equal(count % 2, 1))
    copies = []
    for name, spare in spares.items():
        array, axes = state.arrays[name], builder.axes(spare, tiles.outer)
        points = chain.written[name].intersect_params(is_odd)
        points = iterations.flat_product(points) if around else points
        assignment = Assign(element_at(spare, axes), element_at(array, axes))
        copy = builder.statement(f"copy_{name}", [*tiles.outer, *axes], points, assignment, around)
        copies.append(builder.nest_over([axes[n] for n in array.memory_order], copy))

    # The old statements keep the iterations that no whole pass takes.
    later, leftovers = to_set(at_least(index(TIME), first + count * depth), None, [TIME]), dict[Node, Node]()
    for leaf in time.contents.leaves:
        left = later.preimage_multi_pw_aff(isl.MultiPwAff.from_pw_aff(time.dims[0][leaf.statement]))
        domain = state.statements[leaf.statement].domain.intersect(left).coalesce()
        leftovers[leaf] = builder.change(leaf.statement, domain=domain)
    body = sequence([*copies, tiles.tree(), transform(time, lambda node: leftovers.get(node, node))])
    body = restricted(body, lambda leaf: None if builder.sizes.given(leaf.instances).is_empty() else leaf.instances)
    tree = replaced(state.tree, time, body)
    for name in builder.statements.keys() - statement_names(tree):
        del builder.statements[name]
    return Outcome(tiles.finish(tree), tiles.made)


def time_chain(state: State, time: Loop, depth: int) -> Chain:
    """The sweeps of the loop's body, `depth` times over."""
    return Chain(state, sweeps_in(state, time), depth, repeats=True)


@memoized
def sweeps_in(state: State, time: Loop) -> list[Sweep]:
    places = state.places_under(time)
    around = (*places[0].loops_above(time), time)
    sweeps = [sweep_at(state, place, around) for place in places]
    check_consecutive(state, places, around)
    written = {sweep.array for sweep in sweeps}
    return [with_wrapping(state, sweep, written) for sweep in sweeps]


def _outer_iterations(chain: Chain) -> isl.Set:
    """Those of the loops around the time loop."""
    times = (x.instances.project_out(SET, x.instances.dim(SET) - chain.rank - 1, chain.rank + 1) for x in chain.sweeps)
    return union(times)


def whole_steps(state: State, chain: Chain) -> tuple[Index, Index]:
    """The first time, and for how many in a row each sweep covers all of its cells."""
    names = [TIME, *coordinates(chain.rank)]
    outer = _outer_iterations(chain)
    spans = [fixed_span(axis(sweep.instances, outer.dim(SET)), state.sizes.names) for sweep in chain.sweeps]
    first, steps = spans[0].first, minimum(*(span.extent for span in spans))
    during = to_set(all_of(at_least(index(TIME), first), less(index(TIME), first + steps)), None, names)
    early = to_set(less(index(TIME), first), None, names)
    for sweep in chain.sweeps:
        everywhere = outer.flat_product(sweep.cells.insert_dims(SET, 0, 1).intersect(during))
        if not everywhere.is_subset(sweep.instances) or not outer.flat_product(early).is_disjoint(sweep.instances):
            raise IllegalSchedule(f"needs the same cells at each time, unlike {sweep.statement}")
    return first, steps
