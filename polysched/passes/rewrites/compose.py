"""Make one sweep of several: of a stencil, its copies of the grid, its boundary statements and its test."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product, takewhile

from polysched.analysis.spans import in_loops, outer_names
from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.affine import from_function
from polysched.model.expressions import loads_of, substitute
from polysched.model.index import Index, index
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import (
    Leaf,
    Loop,
    Node,
    Place,
    nest,
    parts_of,
    replaced,
    sequence,
    shared_loops,
    statement_names,
)
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.edits import around_gathered
from polysched.passes.rewrites.shared.builder import Builder, element_at
from polysched.passes.rewrites.stencils.composition import Composition, Piece, composed, is_fold
from polysched.passes.site import Offers, Site


def _offers(at: Site) -> Offers:
    """The statements of this nest and the one before it."""
    position = at.siblings.index(at.loop)
    nests = at.siblings[max(position - 1, 0) : position + 1]
    yield at.offer(*dict.fromkeys(name for nest in nests for name in statement_names(nest)))


@declare(_offers, makes={"sweep": "p.0", "copy": "p_spare.0"})
def compose(state: State, *statements: str) -> Outcome:
    """Compute all that `statements` leave behind in one nest, from the arrays as they were before them.

        for i: q[i] = p[i]                      for i
        for i: p[i] = q[i - 1] + q[i + 1]  ->     p_spare[i] = p[0] + p[2] if i == 0 else p[i - 1] + p[i + 1]
        p[0] = p[1]                             for i: p[i] = p_spare[i]

    Each statement sweeps over a grid, or folds one to a number, which it then does in the same nest. An array whose
    old values are needed gets its new ones in a spare, and a copy follows, which `alternate` removes. Temporaries that
    nothing else reads go. Legal if the subscripts are affine, and no statement needs the result of a fold.
    """
    for name in arguments.names(statements, "the statements"):
        if name not in state.leaves:
            raise ArgumentError(f"there is no statement {name!r}")
    places = [place for place in state.places if place.leaf.statement in statements]
    around = _loops_around(state, places)
    top = around[-1].child if around else state.tree
    before, later = around_gathered(state, top, {place.leaf for place in places})
    _check_gathering(state, top, places, before, around)
    composition, builder = composed(state, statements, around), Builder(state)

    # Each new leaf with the values of its loops. Those with as many loops share a nest.
    nests: dict[int, dict[Leaf, list[Index]]] = {}
    copies = []
    for name, pieces in composition.results.items():
        array = home = state.arrays[name]
        if name in composition.clashing:
            home = builder.array_like(f"{name}_spare", array)
            outer = builder.iterators(around)
            axes = builder.axes(home, outer)
            body = Assign(element_at(array, axes), element_at(home, axes))
            points = composition.during(composition.written[name])
            copy = builder.statement(f"copy_{name}", [*outer, *axes], points, body, around)
            copies.append(builder.nest_over([axes[n] for n in array.memory_order], copy))
        for piece in pieces:
            leaf, values = _statement(builder, composition, piece, home.name, around)
            nests.setdefault(len(values), {})[leaf] = values
    for place in (place for place in places if place.leaf.statement in composition.folds):
        old = state.statements[place.leaf.statement]
        assert isinstance(old.body, Assign)
        leaf = builder.change(old.name, body=Assign(old.body.target, composition.folds[old.name]))
        values = _cell_of_fold(state, place, place.loops[len(around) :])
        nests.setdefault(len(values), {})[leaf] = values

    sweeps = [_nest(builder, leaves) for leaves in nests.values()]
    for sweep in composition.sweeps:
        del builder.statements[sweep.statement]
    used = {access.array for statement in builder.statements.values() for access in statement.accesses}
    for name in composition.written.keys() - used:
        del builder.arrays[name]
    tree = replaced(state.tree, top, sequence([*before, *sweeps, *copies, *later]))
    made = {
        role: [x for node in nodes for x in node.contents.loops]
        for role, nodes in (("sweep", sweeps), ("copy", copies))
    }
    recomputed = {sweep.statement for sweep in composition.sweeps}
    return Outcome(builder.finish(tree, recomputed=recomputed, within=around[-1].name if around else ""), made)


def _loops_around(state: State, places: Sequence[Place]) -> tuple[Loop, ...]:
    """The loops around all of the statements, down to the first that a sweep moves along."""
    moving = set[str]()
    for place in places:
        statement = state.statements[place.leaf.statement]
        if isinstance(statement.body, Assign) and not is_fold(statement):
            for subscript in substitute(statement.body.target, in_loops(state, place)).indices:
                moving |= subscript.variables
    return tuple(takewhile(lambda loop: moving.isdisjoint(outer_names([loop])), shared_loops(*places)))


def _check_gathering(
    state: State, top: Node, members: Sequence[Place], before: Sequence[Node], around: Sequence[Loop]
) -> None:
    """Raise if another statement has to run between two of them. It goes `before` them all, or else after."""
    early = {name for node in before for name in statement_names(node)}
    nests = [part for part in parts_of(top) if any(place.is_under(part) for place in members)]
    first, last = parts_of(top).index(nests[0]), parts_of(top).index(nests[-1])
    places = [place for part in parts_of(top)[first : last + 1] for place in state.places_under(part)]
    for other in (place for place in places if place not in members):
        for member in members:
            is_early = other.leaf.statement in early
            if other.loops[len(around) :][:1] == member.loops[len(around) :][:1] != ():
                is_swapped = True  # They share a loop, and so take turns.
            else:
                is_swapped = is_early != (places.index(other) < places.index(member))
            if is_swapped and _conflict(state, other, member):
                raise IllegalSchedule(f"cannot move {other.leaf.statement} past {member.leaf.statement}")


def _conflict(state: State, *places: Place) -> bool:
    """Whether one of two statements writes an array that the other uses."""
    first, second = (state.statements[place.leaf.statement].accesses for place in places)
    return any(
        (a.writes or b.writes) and state.arrays[a.array].storage == state.arrays[b.array].storage
        for a, b in product(first, second)
    )


def _statement(
    builder: Builder, composition: Composition, piece: Piece, home: str, around: Sequence[Loop]
) -> tuple[Leaf, list[Index]]:
    """The statement that puts a piece in the array `home`, and its iterators along the grid."""
    outer = builder.iterators(around)
    every = builder.axes(builder.arrays[piece.target.array], outer)
    own = [every[axis] for axis in piece.axes]
    values = dict(zip(composition.names(piece.axes), map(index, [*outer, *own]), strict=True))
    body = Assign(substitute(replace(piece.target, array=home), values), substitute(piece.value, values))
    leaf = builder.statement(f"next_{piece.target.array}", [*outer, *own], piece.points, body, around)
    builder.origins[leaf.statement] = [
        replace(one, point=tuple(at.substitute(values) for at in one.point), condition=one.condition.substitute(values))
        for one in piece.origins
    ]
    return leaf, list(map(index, own))


def _cell_of_fold(state: State, place: Place, own: Sequence[Loop]) -> list[Index]:
    """The values of a fold's loops, moved to the first cell that it reads, so that it shares loads with the sweeps."""
    fold = state.statements[place.leaf.statement]
    assert isinstance(fold.body, Assign)
    values = [from_function(value, fold.iterators) for value in place.values(own)]
    for read in (read for read in loads_of(fold.body.value) if len(read.subscripts) == len(values)):
        if all((at - value).is_constant for at, value in zip(read.indices, values, strict=True)):
            return read.indices
    return values


def _nest(builder: Builder, leaves: dict[Leaf, list[Index]]) -> Node:
    body, first = sequence(leaves), next(iter(leaves.values()))
    loops = []
    for depth, named in enumerate(first):
        values = {x.statement: builder.statements[x.statement].function(own[depth]) for x, own in leaves.items()}
        loops.append(Loop(builder.loop_name(re.sub(r"#\d+$", "", min(named.variables))), (values,), body))
    return nest(loops, body)
