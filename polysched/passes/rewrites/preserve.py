"""Read from a copy what a loop reads before it overwrites it."""

from collections.abc import Iterator

from polysched.analysis.accesses import touch
from polysched.analysis.dependences import last_writers, occurs
from polysched.errors import IllegalSchedule
from polysched.model.expressions import Element, Expression, postorder
from polysched.model.index import index
from polysched.model.rewrite import Rewrite
from polysched.model.state import State
from polysched.model.statements import Access, Assign, Statement
from polysched.model.tree import Loop, Mark, Place, nest, replaced, sequence
from polysched.passes.declaration import Outcome, declare
from polysched.passes.rewrites.shared.derived import Frame, leaf_of, loops_along, with_leading, with_values
from polysched.passes.site import Site
from polysched.passes.step import Step
from polysched.polyhedra.names import escape, fresh
from polysched.polyhedra.sets import OUT, agreeing, maps_of, union


def _offers(at: Site) -> Iterator[Step]:
    for array in at.produced:
        yield Step("preserve", array, at.name)


@declare(_offers, makes={"copy": "a_old.0"})
def preserve(state: State, array: str, loop: str) -> Outcome:
    """Copy, ahead of `loop`, the elements of `array` that it reads as they were before it, and read those there.

        for i                                   for a.0: a_old[a.0] = a[a.0]
          a[i] = a[i] + a[i + 1]        ->      for i
                                                  a[i] = a[i] + a_old[i + 1]

    An iteration then need not wait for the reads of those before it. A read that may see a write of the same run of
    the loop stays as it is. Legal if some read of the array sees no such write.
    """
    along, old = state.loop(loop), state.array(array)
    places = state.places_under(along)
    if along.binding or along.vector or any(isinstance(node, Mark) for place in places for node, _ in place.path):
        raise IllegalSchedule(f"needs a serial loop with no mark in it or around it, unlike {loop}")
    if old.overlap is not None:
        raise IllegalSchedule(f"cannot follow {array}, which overlaps another argument", array=array)
    reads = [(place, access) for place in places for access in _early_reads(state, along, place, array)]
    if not reads:
        raise IllegalSchedule(f"has nothing to do: {loop} reads no other element of {array} before it writes it")

    frame = Frame(state, places[0], places[0].loops_above(along))
    copy = with_leading(state, old, fresh(f"{array}_old", state.arrays, "_"))
    statements, footprints = dict(state.statements), []
    for place, access in reads:
        elements = touch(state.statements[place.leaf.statement], access, old).relation
        footprints.append(place.times(frame.loops).flat_range_product(elements).range())
    for name in dict.fromkeys(place.leaf.statement for place, _ in reads):
        moved = [access.element for place, access in reads if place.leaf.statement == name and access.element]
        statements[name] = _reading(statements[name], moved, copy.name)

    axes = frame.axes(copy)
    ends = (Element(old.dtype, name, tuple(map(index, axes))) for name in (copy.name, array))
    keep = frame.statement(fresh(f"keep_{array}", statements, "_"), Assign(*ends), union(footprints), axes)
    copying = loops_along(copy, axes)
    tree = replaced(state.tree, along, sequence([nest(copying, leaf_of(keep)), along]))
    after = state.rewritten(
        Rewrite(),
        arrays={**state.arrays, copy.name: copy},
        statements={**statements, keep.name: keep},
        tree=with_values(tree, {keep.name: frame.values(keep)}),
    )
    return Outcome(after, {"copy": [loop.name for loop in copying]})


def _early_reads(state: State, loop: Loop, place: Place, array: str) -> list[Access]:
    """The reads of `array` at a leaf, other than of its target, that see no write of the same run of `loop`."""
    reader, outer = state.statements[place.leaf.statement], place.loops_above(loop)
    writers = {escape(statement.name) for statement, _ in state.writes.get(array, ())}
    inside = [other for other in state.places_under(loop) if escape(other.leaf.statement) in writers]
    if not inside or not isinstance(reader.body, Assign) or len(state.places_of(reader.name)) > 1:
        return []

    def sees_write(access: Access) -> bool:
        sources = {
            relation.get_tuple_name(OUT): relation for relation in maps_of(last_writers(state, reader, access)[0])
        }
        for writer in inside:
            if (pairs := sources.get(escape(writer.leaf.statement))) is not None:
                same_run = zip(place.values(outer), writer.values(outer), strict=True)
                if occurs(state, agreeing(pairs.intersect_range(writer.leaf.instances), same_run)):
                    return True
        return False

    others = (a for a in reader.accesses if a.array == array and a.element is not reader.body.target)
    return [access for access in others if not sees_write(access)]


def _reading(statement: Statement, moved: list[Element], array: str) -> Statement:
    """The statement with the `moved` elements read from `array`, also where one is in the subscript of another."""
    assert isinstance(statement.body, Assign)
    new: dict[Expression, Expression] = {}
    for node in postorder([statement.body.target, statement.body.value]):
        new[node] = rebuilt = node.rebuilt(new.__getitem__, lambda value: value)
        if node in moved and isinstance(rebuilt, Element):
            new[node] = Element(rebuilt.dtype, array, rebuilt.subscripts, rebuilt.guard)
    return statement.mapped(new.__getitem__)
