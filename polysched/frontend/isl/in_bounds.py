"""Keeping the accesses of an isl statement inside their arrays. Unlike in NumPy, a negative subscript is outside."""

from collections.abc import Sequence

from polysched.errors import ArgumentError, Instance
from polysched.frontend.isl.declarations import DeclaredStatement
from polysched.frontend.tracing.facts import Facts, Scope, SourceLoop
from polysched.model.affine import from_set, to_set
from polysched.model.arrays import Array
from polysched.model.index import Index, all_of, at_least, index, less, negation
from polysched.polyhedra.names import unescape
from polysched.polyhedra.sets import smallest_point


def scope_of(declared: DeclaredStatement) -> Scope:
    """The statement's instances, as the front end holds a loop nest."""
    return with_variables(Scope(), declared.iterators).where(from_set(declared.domain, declared.iterators))


def with_variables(scope: Scope, names: Sequence[str]) -> Scope:
    return Scope((*scope.loops, *(SourceLoop(name, name, 1) for name in names)), scope.conditions)


def require_inside(facts: Facts, declared: DeclaredStatement, array: Array, subscripts: Sequence[Index | None]) -> None:
    """Prove the affine `subscripts` in bounds throughout the scope, or require it of the sizes, or refuse."""
    for axis, (at, extent) in enumerate(zip(subscripts, array.shape, strict=True)):
        if at is None:
            continue
        inside = all_of(at_least(at, 0), less(at, extent))
        if facts.require(f"axis {axis} of {array.name}", inside) or not facts.is_reachable(facts.scope):
            continue
        outside = facts.scope.domain.intersect(to_set(negation(inside), None, facts.scope.iterators))
        outside = outside.intersect_params(facts.sizes.context)
        # Sizes from 2 up show a fault that is not merely an empty array.
        are_large = all_of(*(at_least(index(name), 2) for name in facts.sizes.symbols))
        roomy = outside.intersect(to_set(are_large, None, facts.scope.iterators))
        sizes, point = smallest_point(outside if roomy.is_empty() else roomy)
        values = {unescape(name): value for name, value in sizes.items()}
        values |= dict(zip(facts.scope.iterators, point, strict=True))
        instance = Instance(declared.name, {name: values[name] for name in declared.iterators})
        relevant = sorted((extent.variables | at.variables | {*declared.sizes}).intersection(facts.sizes.names, values))
        when = ", ".join(f"{name} = {values[name]}" for name in relevant)
        raise ArgumentError(
            f"{instance} is out of bounds: it uses position {at.evaluate(values)} on axis {axis} of {array}"
            + (f", when {when}" if when else ""),
            argument=array.name,
        )
