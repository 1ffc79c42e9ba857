"""The proof behind a rewriting step: every read sees the value that it saw before."""

from collections.abc import Collection, Mapping

import islpy as isl

from polysched.analysis.dependences import first_reads, last_writers
from polysched.errors import IllegalSchedule, Instance, InternalError
from polysched.model.state import State
from polysched.model.statements import Access, Statement
from polysched.polyhedra.names import unescape
from polysched.polyhedra.sets import IN, OUT, maps_of, smallest_point, unite_maps

# A read: in which state, by which statement, and which of its accesses.
Read = tuple[State, Statement, Access]


def check_read(old: Read, new: Read, origins: Mapping[str, isl.Map]) -> None:
    """Raise unless each instance of the new read sees the write that the old read saw at the instance it stands for.

    `origins` holds `{ new instance -> old instance }` for the statements that are not their old selves, and for the
    new reader if its read was made elsewhere before.
    """
    (before, old_reader, old_access), (after, reader, access) = old, new
    if before.arrays[old_access.array].storage not in before.writes:
        return
    if access.array != old_access.array and before.arrays[old_access.array].role == "argument":
        _check_written(old, reader, origins)
    expected = last_writers(before, old_reader, old_access)[0]
    if reader.name in origins:
        expected = isl.UnionMap.from_map(origins[reader.name]).apply_range(expected)
    seen = []
    for relation in maps_of(last_writers(after, reader, access)[0]):
        writer = unescape(relation.get_tuple_name(OUT) or "")
        seen.append(relation if writer in before.statements else relation.apply_range(origins[writer]))
    found = unite_maps(seen)
    for wrong, verb in (found.subtract(expected), "would see"), (expected.subtract(found), "would miss"):
        for relation in maps_of(after.sizes.given(wrong)):
            if not relation.is_empty():
                raise _refusal(before, reader, old_access.array, relation, verb)


def check_reads(before: State, after: State, name: str, arrays: Collection[str]) -> None:
    """`check_read` for the reads of `arrays` by a statement that has kept its instances and the order of its reads."""
    old, new = before.statements[name], after.statements[name]
    if len(old.accesses) != len(new.accesses):
        raise InternalError(f"the accesses of {name} no longer correspond")
    for old_access, access in zip(old.accesses, new.accesses, strict=True):
        if not access.writes and old_access.array in arrays:
            check_read((before, old, old_access), (after, new, access), {})


def _check_written(old: Read, reader: Statement, origins: Mapping[str, isl.Map]) -> None:
    """A read that moves to another array cannot find there what the caller had put in the old one."""
    before, old_reader, access = old
    unwritten = first_reads(*old)
    if reader.name in origins:
        unwritten = unwritten.intersect_domain(origins[reader.name].range())
    if unwritten.is_empty():
        return
    sizes, point = smallest_point(unwritten.wrap())
    sink = Instance(old_reader.name, dict(zip(old_reader.iterators, point, strict=False)))
    element = tuple(point[len(old_reader.iterators) :])
    raise IllegalSchedule(
        f"changes the value that is read from {access.array}",
        detail=f"{sink} would miss what the caller gave in {access.array}{list(element) or ''}.",
        array=access.array,
        element=element if before.arrays[access.array].overlap is None else None,
        sink=sink,
        sizes={unescape(name): value for name, value in sizes.items()},
    )


def _refusal(before: State, reader: Statement, array: str, pairs: isl.Map, verb: str) -> IllegalSchedule:
    """`pairs` is `{ reader -> writer }`."""
    writer = before.statements[unescape(pairs.get_tuple_name(OUT) or "")]
    sizes, point = smallest_point(pairs.wrap())
    sink = Instance(reader.name, dict(zip(reader.iterators, point, strict=False)))
    source = Instance(writer.name, dict(zip(writer.iterators, point[pairs.dim(IN) :], strict=True)))
    return IllegalSchedule(
        f"changes the value that is read from {array}",
        detail=f"{sink} {verb} what {source} writes to {array}.",
        array=array,
        source=source,
        sink=sink,
        sizes={unescape(name): value for name, value in sizes.items()},
    )
