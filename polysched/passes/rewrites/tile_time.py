"""Take several steps of a time loop while a tile is on chip."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import islpy as isl

from polysched.analysis.spans import fixed_span
from polysched.errors import IllegalSchedule
from polysched.model.affine import set_space, to_set, to_sizes
from polysched.model.arrays import Array, dense_strides
from polysched.model.expressions import Element
from polysched.model.index import Index, all_of, at_least, equal, index, less, maximum, minimum
from polysched.model.state import State, memoized
from polysched.model.statements import Assign, Statement
from polysched.model.tree import Leaf, Loop, Node, replaced, restricted, sequence, statement_names, transform
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.rewrites.shared.derived import leaf_of
from polysched.passes.rewrites.stencils.chain import Chain
from polysched.passes.rewrites.stencils.sweeps import TIME, Sweep, check_in_turn, coordinates, sweep_at
from polysched.passes.rewrites.stencils.tiles import Passes, Tiles
from polysched.passes.site import Site
from polysched.passes.step import Step
from polysched.polyhedra.names import escape, fresh
from polysched.polyhedra.sets import SET, axis


def _offers(at: Site) -> Iterator[Step]:
    inner = [len(place.loops) - len(at.around) - 1 for place in at.state.places_under(at.loop)]
    if rank := max(inner):
        yield Step("tile_time", at.name, at.pick(2, 1, 3), tile=[at.factor(32) for _ in range(rank)])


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
    sweeps that read one another's arrays at fixed offsets, and the halo is wide enough.
    """
    time = state.loop(loop)
    chain = time_chain(state, time, arguments.whole(depth, "depth", 1))
    chain.delay(arguments.whole(ahead, "ahead", 0))
    first, steps = whole_steps(state, chain)
    sizes, count = state.sizes, maximum(steps, 0) // depth
    if not count.is_constant:
        name = fresh("passes", {*sizes.names, *(x for s in state.statements.values() for x in s.iterators)}, "_")
        sizes, count = replace(sizes, derived=(*sizes.derived, (name, count))), index(name)
    elif not count.constant:
        raise IllegalSchedule(f"needs {depth} whole iterations of {loop}, which has {steps}")

    arrays, spares = dict(state.arrays), {}
    for old in map(state.arrays.__getitem__, chain.carried):
        shape = tuple(sizes.ranges.simplify(maximum(extent, 0)) for extent in old.shape)
        spare = Array(
            fresh(f"{old.name}_spare", arrays, "_"),
            old.dtype,
            shape,
            dense_strides(shape, old.memory_order),
            "temporary",
        )
        arrays[spare.name] = spares[old.name] = spare
    tiles = Tiles(replace(state, sizes=sizes, arrays=arrays), chain, loop, tile, halo, Passes(count, first, spares))
    statements = tiles.statements
    copies = [_copy(tiles, state.arrays[name], spare, equal(count % 2, 1)) for name, spare in spares.items()]

    later = at_least(index(TIME), first + count * depth)
    for name in statement_names(time):
        left = statements[name].domain.intersect(
            to_set(later, None, [TIME]).preimage_multi_pw_aff(isl.MultiPwAff.from_pw_aff(time.dims[0][name]))
        )
        statements[name] = replace(statements[name], domain=left.coalesce())
    rest = transform(time, lambda node: leaf_of(statements[node.statement]) if isinstance(node, Leaf) else node)
    body = restricted(
        sequence([*copies, tiles.tree(), rest]),
        lambda leaf: None if sizes.given(leaf.instances).is_empty() else leaf.instances,
    )
    tree = replaced(state.tree, time, body)
    kept = set(statement_names(tree))
    after = state.rewritten(
        tiles.rewrite,
        sizes=sizes,
        arrays=tiles.arrays,
        statements={name: s for name, s in statements.items() if name in kept},
        tree=tree,
    )
    return Outcome(after, tiles.made)


def time_chain(state: State, time: Loop, depth: int) -> Chain:
    """The sweeps of the loop's body, `depth` times over."""
    return Chain(state, _sweeps(state, time), depth, repeats=True)


@memoized
def _sweeps(state: State, time: Loop) -> list[Sweep]:
    places = state.places_under(time)
    if places[0].loops[0] is not time:
        raise IllegalSchedule(f"needs an outermost loop, unlike {time.name}")
    sweeps = [sweep_at(state, place, time) for place in places]
    check_in_turn(state, places, [time])
    return sweeps


def whole_steps(state: State, chain: Chain) -> tuple[Index, Index]:
    """The first time, and for how many in a row each sweep covers all of its cells."""
    names = [TIME, *coordinates(chain.rank)]
    spans = [fixed_span(axis(sweep.instances, 0), state.sizes.names) for sweep in chain.sweeps]
    first, steps = spans[0].first, minimum(*(span.extent for span in spans))
    during = to_set(all_of(at_least(index(TIME), first), less(index(TIME), first + steps)), None, names)
    early = to_set(less(index(TIME), first), None, names)
    for sweep in chain.sweeps:
        if not sweep.cells.insert_dims(SET, 0, 1).intersect(during).is_subset(sweep.instances) or not early.is_disjoint(
            sweep.instances
        ):
            raise IllegalSchedule(f"needs the same cells at each time, unlike {sweep.statement}")
    return first, steps


def _copy(tiles: Tiles, array: Array, spare: Array, condition: Index) -> Node:
    """With an odd number of passes, the first one starts from the spare."""
    name, names = fresh(f"copy_{array.name}", tiles.statements, "_"), coordinates(len(array.shape))
    iterators = [tiles.name_for(f"{spare.name}.{n}") for n in range(len(names))]
    cells = tiles.chain.written[array.name].set_tuple_name(escape(name)).intersect_params(to_sizes(condition))
    point = tuple(map(index, iterators))
    body = Assign(Element(array.dtype, spare.name, point), Element(array.dtype, array.name, point))
    tiles.statements[name] = statement = Statement(
        name, tuple(iterators), isl.Set.universe(set_space(name, iterators)).intersect(cells), body
    )
    node: Node = leaf_of(statement)
    for n in reversed(array.memory_order):
        node = Loop(iterators[n], ({name: statement.function(point[n])},), node)
    return node
