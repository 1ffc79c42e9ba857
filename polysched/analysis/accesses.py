"""Which elements an access touches, as an isl relation."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import islpy as isl

from polysched.model.affine import to_set
from polysched.model.arrays import Array
from polysched.model.index import TRUE, Call, Index, all_of, at_least, index, less
from polysched.model.statements import Access, Statement, element_coordinates
from polysched.polyhedra.sets import IN, as_relation, graph


@dataclass(frozen=True, eq=False)
class Touch:
    """`relation` is `{ instance -> [coordinates] }`. It holds every element touched, and no other if it is `exact`.

    Coordinates can be compared between touches of one storage that have the same `space`.
    """

    statement: Statement
    access: Access
    relation: isl.Map
    exact: bool
    space: Hashable = None


def touch(statement: Statement, access: Access, array: Array) -> Touch:
    """The access in the array's own coordinates. A subscript that isl cannot hold may be anywhere along its axis."""
    element = access.element
    subscripts = element.subscripts if element else (None,) * len(array.shape)
    instances, exact = _active(statement, access)
    relation = isl.Map.from_domain(instances)
    for subscript, extent in zip(subscripts, array.shape, strict=True):
        if isinstance(subscript, Index) and subscript.is_affine:
            along = isl.Map.from_pw_aff(statement.function(subscript))
        else:
            axis = to_set(all_of(at_least(index("@"), 0), less(index("@"), extent)), None, ["@"])
            along, exact = isl.Map.from_domain_and_range(instances, axis), False
        relation = relation.flat_range_product(along)
    if access.region != TRUE and access.region.is_affine:
        region = to_set(access.region, None, [*statement.iterators, *element_coordinates(len(array.shape))])
        allowed = as_relation(region, len(statement.iterators))
        relation = relation.intersect(allowed.set_tuple_id(IN, instances.get_tuple_id()))
    return Touch(statement, access, relation, exact and element is not None)


def anywhere(statement: Statement, access: Access, array: Array) -> Touch:
    """The access as one that may be to any element of the array."""
    return touch(statement, replace(access, element=None), array)


def are_apart(first: Access, second: Access) -> bool:
    """Whether they have different constants along an axis of one array, as the fields `f[0]` and `f[1]` do."""
    if first.array != second.array or first.element is None or second.element is None:
        return False
    pairs = zip(first.element.subscripts, second.element.subscripts, strict=True)
    return any(isinstance(a, Index) and isinstance(b, Index) and a != b and not a.terms + b.terms for a, b in pairs)


def storage_touch(statement: Statement, access: Access, array: Array) -> Touch:
    """The access in coordinates that hold for all of the array's storage, whichever array is used to reach it."""
    if array.overlap is None:
        return touch(statement, access, array)
    return Touch(statement, access, isl.Map.from_domain(_active(statement, access)[0]), False)


def sharpest_touch(statement: Statement, access: Access, array: Array) -> Touch:
    """The access in the coordinates that best tell its elements apart.

    After flattening, `A[f // N, f % N]` is not affine, but two such accesses meet only where their `f` are equal.
    """
    subscripts = access.element.indices if access.element else []
    if access.element is None or len(subscripts) != len(array.shape):
        return replace(touch(statement, access, array), space=array.name)
    iterators = frozenset(statement.iterators)
    coordinates: list[Index | None] = list(subscripts)
    pattern: list[Index | None] = [None] * len(subscripts)
    for flat in statement.iterators:
        axes = [n for n, s in enumerate(subscripts) if s.variables & iterators == {flat} and any(s.calls())]
        if axes and _determine([subscripts[n] for n in axes], index(flat)):
            for n in axes:
                coordinates[n] = index(flat) if n == axes[0] else None
                pattern[n] = subscripts[n].substitute({flat: index(f"@{axes[0]}")})
    kept = [value for value in coordinates if value is not None]
    if not any(pattern) or not all(value.is_affine for value in kept):
        return replace(touch(statement, access, array), space=array.name)
    instances, exact = _active(statement, access)
    return Touch(statement, access, graph(instances, map(statement.function, kept)), exact, (array.name, *pattern))


def _active(statement: Statement, access: Access) -> tuple[isl.Set, bool]:
    """The instances that may make the access, and whether all of them do."""
    guard = access.element.guard if access.element else TRUE
    if guard == TRUE or not guard.is_affine:
        return statement.domain, guard == TRUE
    return statement.domain.intersect(to_set(guard, statement.name, statement.iterators)), True


def _determine(subscripts: Sequence[Index], number: Index) -> bool:
    """Whether `subscripts` are all the quotients and remainders of `number`, as `f // N, f % N` are of `f`."""
    moving = next((call.operands[0] for call in number.calls()), number).variables
    parts = [[atom for atom, _ in s.terms if index(atom).variables & moving] for s in subscripts]
    known = {atoms[0] for atoms in parts if len(atoms) == 1}
    while number.atom not in known:
        lowest = [a for a in known if isinstance(a, Call) and a.operator == "mod" and a.operands[0] == number]
        if not lowest:
            return False
        number //= min(lowest, key=lambda call: call.text).operands[1]
    return True
