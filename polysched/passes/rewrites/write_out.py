"""Make one expression of a short reduction."""

from dataclasses import replace
from itertools import product
from math import prod

import islpy as isl

from polysched.analysis.spans import in_loops, outer_names
from polysched.errors import IllegalSchedule
from polysched.model.affine import from_function
from polysched.model.expressions import loads_of, substitute, with_parts
from polysched.model.index import TRUE, index
from polysched.model.rewrite import AnySizes, Origin, Rewrite
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Leaf, Loop, Place, Sequence, chain, restricted
from polysched.passes.declaration import declare
from polysched.passes.loops.move import parent
from polysched.polyhedra.sets import SET, between, constant_bounds

# What is written out for its own sake has at most the first of these, and a sum over a lattice's fields the second.
MOST_TERMS, MOST_WRITTEN_OUT = 8, 32


@declare()
def write_out(state: State, loop: str) -> State:
    """Replace `loop`, and the statement before it that starts its element, by one statement.

        r[i] = 0
        for k in range(3)       ->      r[i] = 0 + x[i, 0] + x[i, 1] + x[i, 2]
          r[i] += x[i, k]

    `inline` then accepts the array. The terms keep their order. Legal if the loop, with any that are perfectly nested
    in it, always has the same iterations, at most 32, and updates that element without reading another of its array.
    """
    along = state.loop(loop)
    nest, home = chain(along), parent(state, along)
    position = home.children.index(along) if isinstance(home, Sequence) and home.ordered else 0
    if not position or not isinstance(home, Sequence) or not isinstance(before := home.children[position - 1], Leaf):
        raise IllegalSchedule(f"needs a statement just before {loop}")
    if not isinstance(nest[-1].child, Leaf):
        raise IllegalSchedule(f"needs a nest around one statement, unlike {loop}")
    (first,), (later,) = state.places_under(before), state.places_under(along)
    start, update = (state.statements[place.leaf.statement] for place in (first, later))
    if any(len(state.places_of(one.name)) > 1 for one in (start, update)):
        raise IllegalSchedule(f"needs {start.name} and {update.name} each in one place")
    if not all(inner.is_serial for inner in nest) or later.is_marked:
        raise IllegalSchedule(f"needs a serial loop under no mark, unlike {loop}")
    if not isinstance(start.body, Assign) or not isinstance(update.body, Assign):
        raise IllegalSchedule("needs two assignments, and not C")

    # From the update's iterators, by way of the loops, to those of the start.
    values = (from_function(value, start.iterators) for value in first.values(first.loops))
    outer = dict(zip(outer_names(first.loops), values, strict=True))
    own = {name: at.substitute(outer) for name, at in in_loops(state, first).items()}  # An axis of length 1 is 0.
    value, target = substitute(start.body.value, own), substitute(start.body.target, own)
    storage = state.arrays[target.array].storage
    for point in _iterations(first, later, nest):
        inner = dict(zip(outer_names(nest), map(index, point), strict=True))
        iterators = {name: at.substitute(outer | inner) for name, at in in_loops(state, later).items()}
        if substitute(update.body.target, iterators) is not target or target.guard != TRUE or target.children:
            raise IllegalSchedule(f"needs a loop that updates the element that {start.name} writes, unlike {loop}")
        term = substitute(update.body.value, iterators)
        if any(read is not target and state.arrays[read.array].storage == storage for read in loads_of(term)):
            raise IllegalSchedule(f"needs terms that do not read {target.array}", array=target.array)
        value = with_parts(term, {target: value})
    statements = {**state.statements, start.name: replace(start, body=Assign(target, value))}
    del statements[update.name]
    tree = restricted(state.tree, lambda leaf: None if leaf is later.leaf else leaf.instances)
    last = Origin(update.name, tuple(iterators[name] for name in update.iterators))
    rewrite = Rewrite({start.name: [last]}, recomputed={start.name, update.name}, assumes=[AnySizes()])
    return state.rewritten(rewrite, statements=statements, tree=tree)


def has_fixed_terms(place: Place, nest: list[Loop]) -> bool:
    """Whether `nest`, the innermost loops around `place`, has the same iterations wherever it has any."""
    times = place.times(place.loops).range()
    inner = len(outer_names(nest))
    return _box(times.project_out(SET, times.dim(SET) - inner, inner), times) is not None


def _iterations(first: Place, later: Place, nest: list[Loop]) -> list[tuple[int, ...]]:
    """The values of the nest's loops, in order, which must be the same wherever `first` runs."""
    ranges = _box(*(place.times(place.loops).range() for place in (first, later)))
    if ranges is None or prod(map(len, ranges)) > MOST_WRITTEN_OUT:
        reason = f"needs the same iterations each time, and at most {MOST_WRITTEN_OUT}, unlike {nest[0].name}"
        raise IllegalSchedule(reason)
    return list(product(*ranges))


def _box(outer: isl.Set, times: isl.Set) -> list[range] | None:
    """The constant ranges of the further dimensions, if `times` is `outer` with all of those."""
    box, ranges = outer.add_dims(SET, times.dim(SET) - outer.dim(SET)), []
    for position in range(outer.dim(SET), times.dim(SET)):
        low, high = constant_bounds(times, position)
        if low is None or high is None:
            return None
        box = between(box, position, low, high)
        ranges.append(range(low, high + 1))
    return ranges if box.is_equal(times) else None
