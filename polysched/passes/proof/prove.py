"""The proof of a rewriting step: every read sees the value that it saw, and every result gets its last value.

The step gives each new statement's origin, the old instance that it stands for. By induction over the new order, an
instance computes its origin's value if the two expressions are alike, and each read sees the same source:

    old     S: t = x[i] + 1;        T: y[i] = t*t               T[i] sees S[i]
    new     S: t[i] = x[i] + 1;     T: y[i] = t[i]*t[i]         T[i] sees S[i], whose origin is S[i]

`window.py` cuts out what has changed, `equivalence.py` compares the expressions, `sources.py` follows a read through
the step's copies, and `assumptions.py` has the algebra that a step may rely on.
"""

from collections.abc import Iterable, Iterator
from functools import cache

import islpy as isl

from polysched.analysis.value_flow import opaque_axes, touch_in
from polysched.errors import IllegalSchedule, InternalError
from polysched.model.affine import as_affine, to_sizes
from polysched.model.arrays import Array
from polysched.model.index import TRUE, equal, index
from polysched.model.rewrite import AnySizes, Expanded, Rewrite, Seams, TwoReductions
from polysched.model.state import State
from polysched.model.statements import Statement
from polysched.passes.proof.assumptions import Arithmetic, at_some_sizes, check_two_reductions
from polysched.passes.proof.equivalence import Comparison
from polysched.passes.proof.expansions import check_expansion
from polysched.passes.proof.iterations import one_iteration
from polysched.passes.proof.seams import check_seams
from polysched.passes.proof.sources import Tracker
from polysched.passes.proof.window import Window, elements_of


def prove(before: State, rewrite: Rewrite, after: State) -> None:
    """Raises `IllegalSchedule` if a read would see another value, and `InternalError` if the step computes another."""
    window, rewrite = one_iteration(before, rewrite, after) or (Window(before, after, rewrite), rewrite)
    changed = [name for name, statement in window.new.statements.items() if not _is_as_it_was(window, statement)]
    old, new, sizes = window.old, window.new, to_sizes(TRUE)
    for name, definition in after.sizes.derived[len(before.sizes.derived) :]:
        sizes = sizes.intersect(to_sizes(equal(index(name), as_affine(definition))))
    if search := next((one for one in rewrite.assumes if isinstance(one, TwoReductions)), None):
        check_two_reductions(before, after, window, search)
    elif seams := next((one for one in rewrite.assumes if isinstance(one, Seams)), None):
        check_seams(before, after, window, seams)
    elif expanded := next((one for one in rewrite.assumes if isinstance(one, Expanded)), None):
        check_expansion(before, after, window, expanded)
    else:
        any_sizes = next((one for one in rewrite.assumes if isinstance(one, AnySizes)), None)
        proved_at = sizes.intersect(at_some_sizes(window, any_sizes.least)) if any_sizes else sizes
        tracker = Tracker(window, rewrite, Arithmetic(window, rewrite.assumes))
        try:
            _compare(tracker, changed, proved_at)
        except IllegalSchedule:
            # A new guard may fail at sizes that the call refuses, of which isl does not know all.
            accepted = _accepted(old, proved_at)
            if accepted is proved_at:
                raise
            _compare(tracker, changed, accepted)
    _check_bounds(old, new, changed, sizes)


def _compare(tracker: Tracker, names: Iterable[str], sizes: isl.Set) -> None:
    new = tracker.window.new
    for statement in map(new.statements.__getitem__, names):
        instances = new.sizes.given(statement.domain).intersect_params(sizes)
        for origin in tracker.origins(statement.name):
            Comparison(tracker, statement, origin).run(instances)


def _accepted(old: State, sizes: isl.Set) -> isl.Set:
    """Those of the `sizes` at which the old accesses are in bounds."""
    for _, _, refused in _out_of_bounds(old, old.statements):
        sizes = sizes.subtract(refused)
    return sizes


def _is_as_it_was(window: Window, statement: Statement) -> bool:
    if statement.name not in window.unmoved:
        return False
    storages = {window.new.arrays[access.array].storage for access in statement.accesses}
    return statement.body == window.old.statements[statement.name].body and storages <= window.steady


def _check_bounds(old: State, new: State, names: Iterable[str], sizes: isl.Set) -> None:
    """The new accesses are in bounds, given that the old ones are. That tells isl of requirements that it lacks."""
    accesses = (access for statement in old.statements.values() for access in statement.accesses)
    unknown = {access.array for access in accesses if opaque_axes(old, access)}
    for name, array, outside in _out_of_bounds(new, names):
        outside = outside.intersect(sizes)
        outside = outside if outside.is_empty() else _accepted(old, outside)
        if array.name not in unknown and not outside.is_empty():
            raise InternalError(f"{name} would reach outside {array}")


def _out_of_bounds(state: State, names: Iterable[str]) -> Iterator[tuple[str, Array, isl.Set]]:
    """The statement and the array of each access whose affine subscripts go too far, and the sizes where they do."""
    inside = cache(elements_of)
    for name in names:
        for access in state.statements[name].accesses:
            if access.element and access.element.guard.is_affine:
                array, relation = state.arrays[access.array], touch_in(state, name, access).relation
                if not (outside := state.sizes.given(relation.subtract_range(inside(array)))).is_empty():
                    yield name, array, outside.params()
