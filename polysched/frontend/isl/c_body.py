"""A statement's body in C, with the accesses that it declares."""

import re
from collections.abc import Collection, Iterator, Mapping

import islpy as isl

from polysched.errors import ArgumentError
from polysched.frontend.c.scanner import identifiers, is_identifier, with_flat_subscripts
from polysched.frontend.isl.declarations import DeclaredStatement
from polysched.frontend.isl.in_bounds import require_inside, with_variables
from polysched.frontend.tracing.facts import Facts
from polysched.isl_tree.renaming import with_escaped_sizes
from polysched.isl_tree.tree_builder import functions_of
from polysched.model.affine import from_function, from_set, size_names
from polysched.model.arrays import Array
from polysched.model.dtypes import INT64
from polysched.model.expressions import Element, Expression, IndexValue
from polysched.model.index import Index, index
from polysched.model.statements import Opaque, Reference, element_coordinates
from polysched.polyhedra.names import fresh, unescape
from polysched.polyhedra.parsing import read_maps
from polysched.polyhedra.sets import IN, OUT, maps_of


def opaque(
    declared: DeclaredStatement,
    facts: Facts,
    arrays: Mapping[str, Array],
    scalars: Mapping[str, Expression],
    statements: Collection[str],
) -> Opaque:
    """The code, with a reference for each access, and for each iterator, size and scalar that it mentions."""
    what = f"the code of {declared.name}"
    used = identifiers(declared.text, what)
    numbers = {name: IndexValue(INT64, index(name)) for name in (*facts.sizes.symbols, *declared.iterators)}
    known: dict[str, Expression] = {**numbers, **scalars}
    references = {name: Reference(name, value) for name, value in known.items() if name in used}
    elements: dict[str, Reference] = {}
    pointers: dict[tuple[str, bool], isl.Map] = {}
    for written, given in (False, declared.reads), (True, declared.writes):
        for name, array, relation in _accesses(declared, given, written, facts, arrays, statements):
            if name is None:
                pointers[array.name, written] = relation.union(pointers.get((array.name, written), relation))
                continue
            if not is_identifier(name) or name in known or name in arrays:
                raise ArgumentError(f"{declared.name} cannot call an element {name!r}: it needs a C name of its own")
            element = _element(declared, facts, name, array, relation)
            if name in elements and elements[name].value is not element:
                raise ArgumentError(f"{declared.name} reads and writes different elements under the name {name}")
            elements[name] = Reference(name, element, written)
    references |= elements
    taken = {*re.findall(r"\w+", declared.text), *references}
    strides: dict[str, list[str]] = {}
    for (name, written), relation in sorted(pointers.items(), key=lambda item: (item[0][0], not item[0][1])):
        region = _region(declared, facts, arrays[name], relation)
        # The code knows an array by one pointer. What it only reads of a written one is declared by a second.
        alias = name if name in used and name not in references else fresh("unused", {*taken, *references}, "_")
        references[alias] = Reference(alias, name, written, region)
        if alias == name:
            strides[name] = [fresh(f"{name}_stride{n}", {*taken, *arrays}, "_") for n in range(len(arrays[name].shape))]
    if undeclared := [name for name in arrays if name in used and name not in strides]:
        raise ArgumentError(f"{what} uses {undeclared[0]}, but neither reads nor writes has a map to that array")
    code = with_flat_subscripts(declared.text, strides, what)
    mentioned = identifiers(code, what)
    for name, names in strides.items():
        steps = (pair for pair in zip(names, arrays[name].strides, strict=True) if pair[0] in mentioned)
        references |= {stride: Reference(stride, IndexValue(INT64, step)) for stride, step in steps}
    return Opaque(code, tuple(references.values()))


def _accesses(
    declared: DeclaredStatement,
    given: object,
    written: bool,
    facts: Facts,
    arrays: Mapping[str, Array],
    statements: Collection[str],
) -> Iterator[tuple[str | None, Array, isl.Map]]:
    """Each `{ instance -> element }` of this statement, with the name that the code has for the element, if any."""
    what = f"the {'writes' if written else 'reads'} of {declared.name}"
    if isinstance(given, list | tuple):
        for item in given:
            yield from _accesses(declared, item, written, facts, arrays, statements)
        return
    for name, maps in given.items() if isinstance(given, Mapping) else [] if given is None else [(None, given)]:
        mine = [m for m in maps_of(read_maps(maps, what)) if _owner(m, declared, statements, what) == declared.name]
        if name is not None and len(mine) != 1:
            raise ArgumentError(f"{name!r} in {what} must be a map to one array, but is {maps}")
        for relation in map(with_escaped_sizes, mine):
            array = arrays.get(unescape(relation.get_tuple_name(OUT) or ""))
            if array is None:
                raise ArgumentError(f"{what} name no array in {relation}; the arrays are {', '.join(arrays)}")
            if (relation.dim(IN), relation.dim(OUT)) != (len(declared.iterators), len(array.shape)):
                raise ArgumentError(
                    f"{relation} does not lead from {declared.name}[{', '.join(declared.iterators)}] to {array}"
                )
            if unknown := [size for size in size_names(relation.get_space()) if size not in facts.sizes.symbols]:
                raise ArgumentError(f"{what} use the parameter {unknown[0]}, which no domain and no array has")
            yield name, array, relation.set_tuple_id(IN, declared.domain.get_tuple_id()).reset_tuple_id(OUT)


def _owner(relation: isl.Map, declared: DeclaredStatement, statements: Collection[str], what: str) -> str:
    """One union map may hold the accesses of all statements, and be given to each."""
    name = unescape(relation.get_tuple_name(IN) or "") or declared.name
    if name not in statements or relation.domain_is_wrapping():
        raise ArgumentError(f"{what} hold {relation}, which starts from no statement")
    return name


def _element(declared: DeclaredStatement, facts: Facts, name: str, array: Array, relation: isl.Map) -> Element:
    if not relation.is_single_valued():
        relation = relation.intersect_domain(declared.domain)
    if not relation.is_single_valued():
        raise ArgumentError(f"{name} is more than one element of {array.name} at some instances of {declared.name}")
    guard = from_set(relation.domain().gist(declared.domain), declared.iterators, declared.domain)
    subscripts = tuple(from_function(function, declared.iterators) for function in functions_of(relation))
    with facts.inside(facts.scope.where(guard)):
        require_inside(facts, declared, array, subscripts)
    return Element(array.dtype, array.name, subscripts, guard)


def _region(declared: DeclaredStatement, facts: Facts, array: Array, relation: isl.Map) -> Index:
    """The relation as a condition. Along an axis that it leaves free, as in `A[i, *]`, it means the whole extent."""
    coordinates = element_coordinates(len(array.shape))
    region = from_set(relation.wrap().flatten().reset_tuple_id(), [*declared.iterators, *coordinates])
    with facts.inside(with_variables(facts.scope, coordinates).where(region)):
        require_inside(facts, declared, array, [index(at) if at in region.variables else None for at in coordinates])
    return region
