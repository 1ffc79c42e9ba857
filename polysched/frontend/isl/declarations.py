"""The forms in which `from_isl` takes statements, brought to one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import islpy as isl

from polysched.errors import ArgumentError
from polysched.frontend.limits import check_limit
from polysched.isl_tree.cursor import Cursor
from polysched.isl_tree.renaming import renamed_set, with_escaped_sizes
from polysched.model.affine import iterator_names, size_names
from polysched.polyhedra.names import fresh, unescape
from polysched.polyhedra.parsing import is_tree, read_maps, read_sets
from polysched.polyhedra.sets import sets_of, union

_KEYS = ("name", "domain", "body", "code", "reads", "writes")
_FORMS = "a (domain, body) pair, or a dict of domain and body, or of domain, code, reads and writes"


@dataclass(frozen=True, eq=False)
class DeclaredStatement:
    """A statement as given. `text` is Python, or C if it is `opaque`. `sizes` are the parameters of its domain."""

    name: str
    iterators: tuple[str, ...]
    domain: isl.Set
    sizes: tuple[str, ...]
    text: str
    opaque: bool
    reads: object = None
    writes: object = None


def declarations(statements: object, order: object) -> list[DeclaredStatement]:
    """In the order given. A statement with a name and no domain has the instances that `order` has for it."""
    found: dict[str, DeclaredStatement] = {}
    ordered: Mapping[str, isl.Set] | None = None
    for position, entry in enumerate(_entries(statements)):
        name = entry.get("name")
        what = f"statement {position if name is None else name}"
        if unknown := [key for key in entry if key not in _KEYS]:
            raise ArgumentError(f"{what} has the unknown key {unknown[0]!r}; the keys are {', '.join(_KEYS)}")
        if name is not None and not (isinstance(name, str) and name):
            raise ArgumentError(f"a statement's name is a string that is not empty, not {name!r}")
        if "domain" in entry:
            domains = _domains(entry["domain"], f"the domain of {what}")
        else:
            ordered = _instances_in(order) if ordered is None else ordered
            if name is None or name not in ordered:
                raise ArgumentError(f"{what} has no domain, and `order` does not give it one")
            domains = [ordered[name]]
        for domain in domains:
            declared = _declared(entry, domain, f"S{position}")
            if found.setdefault(declared.name, declared) is not declared:
                raise ArgumentError(f"two statements are called {declared.name}")
            check_limit("statements", len(found))
            check_limit("nested loops", len(declared.iterators))
    return list(found.values())


def _entries(statements: object) -> Iterator[Mapping[str, Any]]:
    if isinstance(statements, Mapping):
        for key, value in statements.items():
            is_name = isinstance(key, str) and "{" not in key
            yield {**_entry(value), "name" if is_name else "domain": key}
    elif isinstance(statements, Sequence) and not isinstance(statements, str):
        yield from map(_entry, statements)
    else:
        raise ArgumentError(f"statements must be a list or a dict, not {type(statements).__name__}")


def _entry(value: object) -> Mapping[str, Any]:
    if isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[1], str | Mapping):
        return {**_entry(value[1]), "domain": value[0]}
    if not isinstance(value, str | Mapping):
        raise ArgumentError(f"a statement is {_FORMS}; found {value!r}")
    return {"body": value} if isinstance(value, str) else value


def _domains(given: object, what: str) -> list[isl.Set]:
    """A union of several statements' instances gives each of them the same body."""
    sets = read_sets(given, what)
    if members := sets_of(sets):
        return members
    # A union keeps no trace of a member that is empty.
    try:
        return [isl.Set(str(given))]
    except isl.Error:
        raise ArgumentError(f"{what} names no statement: {given}") from None


def _instances_in(order: object) -> Mapping[str, isl.Set]:
    if order is None:
        return {}
    if not is_tree(order):
        return {_name(points): points for points in sets_of(read_maps(order, "the order").domain())}
    root = Cursor(order).root  # type: ignore[arg-type]
    expanded: dict[str, list[isl.Set]] = {}
    for expansion in root.find_all("expansion"):
        for points in sets_of(expansion.child().instances):
            expanded.setdefault(_name(points), []).append(points)
    stated = {_name(points): points for points in sets_of(root.instances)}
    return {name: union(parts) for name, parts in expanded.items()} | stated


def _name(domain: isl.Set) -> str:
    return unescape(domain.get_tuple_name() or "") if not domain.is_params() else ""


def _declared(entry: Mapping[str, Any], domain: isl.Set, default: str) -> DeclaredStatement:
    domain = isl.Set.from_params(domain) if domain.is_params() else domain
    name = entry.get("name") or _name(domain) or default
    if _name(domain) not in ("", name):
        raise ArgumentError(f"statement {name} has a domain for {_name(domain)}")
    if domain.is_wrapping():
        raise ArgumentError(f"the domain of {name} is a nested space; write it as {name}[iterators]")
    opaque = "code" in entry
    text = entry.get("code" if opaque else "body")
    if not isinstance(text, str) or (opaque and "body" in entry):
        raise ArgumentError(f"statement {name} needs one string: a body in Python, or code in C")
    if not opaque and ("reads" in entry or "writes" in entry):
        raise ArgumentError(f"the accesses of {name} follow from its body; reads and writes go with code, which is C")
    sizes = tuple(size_names(domain.get_space()))
    given = [iterator or "" for iterator in iterator_names(domain)]
    iterators: list[str] = []
    for position, iterator in enumerate(given):
        usable = iterator and iterator not in iterators and iterator not in sizes
        iterators.append(iterator if usable else fresh(f"i{position}", {*given, *iterators, *sizes}, "_"))
    domain = renamed_set(with_escaped_sizes(domain), name, iterators)
    return DeclaredStatement(
        name, tuple(iterators), domain, sizes, text, opaque, entry.get("reads"), entry.get("writes")
    )
