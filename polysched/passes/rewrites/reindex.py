"""Let a statement's iterators be the rows and columns that it touches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from polysched.analysis.accesses import touch
from polysched.analysis.coordinates import Coordinates, coordinates, coordinates_of
from polysched.analysis.liveness import users
from polysched.analysis.spans import fixed_span
from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.affine import from_function, to_map
from polysched.model.expressions import Element
from polysched.model.index import ONE, Index, index, total
from polysched.model.rewrite import Origin
from polysched.model.state import State
from polysched.model.statements import Assign, elements
from polysched.model.tree import Leaf, Loop, Node, statement_names, transform
from polysched.passes import arguments
from polysched.passes.declaration import declare
from polysched.passes.rewrites.shared.builder import Builder
from polysched.passes.site import Offers, Site
from polysched.polyhedra.names import escape
from polysched.polyhedra.sets import OUT, axis, union


def _offers(at: Site) -> Offers:
    if sliced := [name for name in at.statements if not coordinates(at.state, name).are_iterators]:
        yield at.offer(*sliced)


@declare(_offers)
def reindex(state: State, *statements: str) -> State:
    """Number the instances of `statements` by the subscripts that they touch, and not from the start of each slice.

        for j in range(N - i)           ->      for j in range(i, N)
          t[i, j] = a[i + j]                      t[i, j] = a[j]

    `pack` lays out its panels by these numbers, so rows can share an operand only once it has the same for all of
    them. A temporary that holds the slices is numbered alike, in all of its statements.
    Legal if the statements are assignments, and no dependence is reversed, as none is in the source's order.
    """
    builder, names = Builder(state), list(arguments.names(statements, "the statements"))
    for name in statements:
        if name not in state.statements:
            raise ArgumentError(f"there is no statement {name!r}; the statements are {', '.join(state.statements)}")
        if not isinstance(state.statements[name].body, Assign):
            raise IllegalSchedule(f"needs an assignment, unlike {name}")
        for element in elements([coordinates(state, name).body]):
            if shear := _shear_for(element, state.statements[name].iterators):
                names += _shear_temporary(builder, element.array, shear)

    found = {name: coordinates_of(state, builder.statements[name]) for name in names}
    leaves = dict[Node, Node]()
    for name, new in found.items():
        old, places = state.statements[name], state.places_of(name)
        # { old instance -> new instance }
        moved = to_map(list(new.values.values()), name, old.iterators).set_tuple_id(OUT, old.domain.get_tuple_id())
        for position, iterator in enumerate(old.iterators):
            moved = moved.set_dim_name(OUT, position, escape(iterator))
        around = dict.fromkeys(loop for place in places for loop in place.loops)
        values = {loop.name: list(map(old.function, _counts(state, loop, name, found))) for loop in around}
        whole = builder.put(replace(old, domain=old.domain.apply(moved), body=new.body), values)
        builder.origins[name] = [Origin(name, tuple(new.inverse.values()))]
        for place in places:
            leaves[place.leaf] = whole if len(places) == 1 else Leaf(name, place.leaf.instances.apply(moved))
    return builder.finish(transform(state.tree, lambda node: leaves.get(node, node)))


def _counts(state: State, loop: Loop, name: str, found: Mapping[str, Coordinates]) -> list[Index]:
    """A loop's values at a statement's new instances. It follows those, if all that it holds shifts alike."""

    def counts(statement: str) -> tuple[list[Index], list[Index]]:
        """The old values, and how far the new numbers are from those."""
        iterators = state.statements[statement].iterators
        old = [from_function(dim[statement], iterators) for dim in loop.dims]
        kept = [count.substitute(found[statement].inverse) for count in old]
        return kept, [was - now for was, now in zip(old, kept, strict=True)]

    def by_position(statement: str) -> tuple[Index, ...]:
        positions = {x: index(f"@{n}") for n, x in enumerate(state.statements[statement].iterators)}
        return tuple(shift.substitute(positions) for shift in counts(statement)[1])

    inside, (kept, shifts) = statement_names(loop), counts(name)
    is_alike = found.keys() >= set(inside) and len(set(map(by_position, inside))) == 1
    is_shift = all(
        shift.variables.isdisjoint(_own(count, state, name)) for count, shift in zip(kept, shifts, strict=True)
    )
    return [count + shift for count, shift in zip(kept, shifts, strict=True)] if is_alike and is_shift else kept


def _own(count: Index, state: State, name: str) -> list[str]:
    """The innermost iterator in a loop's value, if it has one."""
    return [iterator for iterator in state.statements[name].iterators if iterator in count.variables][-1:]


@dataclass(frozen=True)
class _Shear:
    """Adds to the subscript along an `axis` a constant, and `multiples` of those along others."""

    axis: int
    multiples: Mapping[int, int]
    constant: int

    def subscript(self, subscripts: Sequence[Index]) -> Index:
        others = total(subscripts[n] * factor for n, factor in self.multiples.items())
        return subscripts[self.axis] + others + self.constant

    def element(self, old: Element) -> Element:
        new = [*old.indices]
        new[self.axis] = self.subscript(old.indices)
        return replace(old, subscripts=tuple(new))


def _shear_for(element: Element, iterators: Sequence[str]) -> _Shear | None:
    """What turns `t[k, i - k - 1]` into `t[k, i]`."""
    subscripts = [] if element.children else element.indices
    plain = {(at - at.constant).atom: n for n, at in enumerate(subscripts)}
    for position, at in enumerate(subscripts):
        used = [iterator for iterator in iterators if iterator in at.variables]
        if len(used) > 1 and at.slope(used[-1]) == ONE:
            offset = index(used[-1]) - at
            if all(atom in plain and atom in used for atom, _ in offset.terms):
                multiples = {plain[atom]: factor for atom, factor in offset.terms}
                constant = offset.constant - sum(subscripts[n].constant * factor for n, factor in multiples.items())
                return _Shear(position, multiples, constant)
    return None


def _shear_temporary(builder: Builder, name: str, shear: _Shear) -> list[str]:
    """Shear an array if it is a temporary that this hardly lengthens. Returns the statements that have changed."""
    state, array = builder.state, builder.state.arrays[name]
    if array.role != "temporary" or builder.arrays[name] is not array:
        return []
    using = [builder.statements[place.leaf.statement] for place in users(state, name)]
    touches = [touch(one, access, array) for one in using for access in one.accesses if access.array == name]
    if not all(found.exact and isinstance(found.statement.body, Assign) for found in touches):
        return []
    axes = [f"@{n}" for n in range(len(array.shape))]
    sheared = to_map([shear.subscript(list(map(index, axes)))], None, axes)
    positions = axis(union(found.relation.range() for found in touches).apply(sheared), 0)
    span = fixed_span(positions, state.sizes.names)
    extent = state.sizes.ranges.simplify(span.first + span.extent)
    if span.stride != 1 or not span.first.is_constant or span.first.constant < 0:
        return []
    if state.sizes.ranges.interval(extent - array.shape[shear.axis])[1] > span.first.constant:
        return []

    del builder.arrays[name]
    shape = [*array.shape[: shear.axis], extent, *array.shape[shear.axis + 1 :]]
    builder.array(name, array.dtype, builder.shape(shape), array.memory_order)
    for one in {one.name: one for one in using}.values():
        builder.put(one.with_elements(lambda x: shear.element(x) if x.array == name else x), {})
    return [one.name for one in using]
