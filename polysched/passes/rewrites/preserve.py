"""Read from a copy what a loop reads before it overwrites it."""

from dataclasses import replace

from polysched.analysis.accesses import touch
from polysched.analysis.dependences import last_writers, occurs
from polysched.analysis.steady_reads import overwritten_pivots
from polysched.errors import IllegalSchedule
from polysched.model.expressions import Expression, with_parts
from polysched.model.state import State
from polysched.model.statements import Access, Assign, Body, Statement, mapped, read_of
from polysched.model.tree import Loop, Place, replaced, sequence
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.rewrites.shared.builder import Builder, element_at
from polysched.passes.site import each_produced_array
from polysched.polyhedra.names import escape
from polysched.polyhedra.sets import OUT, agreeing, maps_of, union


@declare(each_produced_array, makes={"copy": "a_old.0"})
def preserve(state: State, array: str, loop: str, *, pivots: bool = False) -> Outcome:
    """Copy, ahead of `loop`, the elements of `array` that it reads as they were before it, and read those there.

        for i                                   for a.0: a_old[a.0] = a[a.0]
          a[i] = a[i] + a[i + 1]        ->      for i
                                                  a[i] = a[i] + a_old[i + 1]

    An iteration then need not wait for the reads of those before it. A read that may see a write of the same run of
    the loop stays as it is. With `pivots`, only what many iterations read is copied, and only if a statement after the
    loop overwrites it. Legal if some read of the array sees no such write.
    """
    along, old = state.loop(loop), state.array(array)
    places = state.places_under(along)
    if not along.is_serial or any(place.is_marked for place in places):
        raise IllegalSchedule(f"needs a serial loop with no mark in it or around it, unlike {loop}")
    if old.overlap is not None:
        raise IllegalSchedule(f"cannot follow {array}, which overlaps another argument", array=array)
    find = _pivot_reads if arguments.flag(pivots, "pivots") else _early_reads
    early = {place: reads for place in places if (reads := find(state, along, place, array))}
    if not early:
        raise IllegalSchedule(f"has nothing to do: {loop} reads no other element of {array} before it writes it")

    builder, outer = Builder(state), places[0].loops_above(along)
    copy = builder.array_like(f"{array}_old", old)
    footprints = []
    for place, reads in early.items():
        reader = state.statements[place.leaf.statement]
        for read in reads:
            # { [outer loops, element] }
            footprints.append(place.times(outer).flat_range_product(touch(reader, read, old).relation).range())
        builder.change(reader.name, body=_reading(reader, reads, copy.name))

    iterators = builder.iterators(outer)
    axes = builder.axes(copy, iterators)
    body = Assign(element_at(copy, axes), element_at(old, axes))
    keep = builder.statement(f"keep_{array}", [*iterators, *axes], union(footprints), body, outer)
    copying = builder.nest_over([axes[n] for n in copy.memory_order], keep)
    after = builder.finish(replaced(state.tree, along, sequence([copying, along])))
    return Outcome(after, {"copy": list(copying.contents.loops)})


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


def _pivot_reads(state: State, loop: Loop, place: Place, array: str) -> list[Access]:
    return [read_of(load) for load in overwritten_pivots(state, loop, place) if load.array == array]


def _reading(statement: Statement, reads: list[Access], array: str) -> Body:
    """The statement's body with `reads` made from `array`, also where one is in the subscript of another."""
    assert isinstance(statement.body, Assign)
    moved: dict[Expression, Expression] = {}
    for element in filter(None, (read.element for read in reads)):  # One in a subscript comes first.
        moved[element] = replace(element.rebuilt(lambda child: with_parts(child, moved)), array=array)
    return mapped(statement.body, lambda root: with_parts(root, moved))
