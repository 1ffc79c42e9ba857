"""The proof of a rewriting step: every read sees the value that it saw, and every result gets its last value.

The step gives each new statement's origin, the old instance that it stands for. By induction over the new order, an
instance computes its origin's value if the two expressions are alike, and each read sees the same source:

    old     S: t = x[i] + 1;        T: y[i] = t*t               T[i] sees S[i]
    new     S: t[i] = x[i] + 1;     T: y[i] = t[i]*t[i]         T[i] sees S[i], whose origin is S[i]

`window.py` cuts out what has changed, `equivalence.py` compares the expressions, `sources.py` follows a read through
the step's copies, and `assumptions.py` has the algebra that a step may rely on.
"""

from polysched.analysis.accesses import touch
from polysched.errors import InternalError
from polysched.model.affine import to_set, to_sizes
from polysched.model.index import TRUE, equal, index
from polysched.model.rewrite import AnySizes, Rewrite, TwoReductions
from polysched.model.state import State
from polysched.model.statements import Statement
from polysched.passes.proof.assumptions import Arithmetic, at_some_sizes, check_two_reductions
from polysched.passes.proof.equivalence import Comparison, affine
from polysched.passes.proof.sources import Tracker
from polysched.passes.proof.window import Window


def prove(before: State, rewrite: Rewrite, after: State) -> None:
    """Raises `IllegalSchedule` if a read would see another value, and `InternalError` if the step computes another."""
    window = Window(before, after, rewrite)
    _check_bounds(before, window.new)
    searches = [one for one in rewrite.assumes if isinstance(one, TwoReductions)]
    for search in searches:
        check_two_reductions(before, after, window, search)
    if searches:
        return
    sizes = to_sizes(TRUE)
    for name, definition in after.sizes.derived[len(before.sizes.derived) :]:
        sizes = sizes.intersect(to_sizes(equal(index(name), affine(definition))))
    if AnySizes() in rewrite.assumes:
        sizes = sizes.intersect(at_some_sizes(window))
    tracker = Tracker(window, rewrite, Arithmetic(window, rewrite.assumes))
    for statement in window.new.statements.values():
        for origin in () if _is_as_it_was(tracker, statement) else tracker.origins(statement.name):
            Comparison(tracker, statement, origin).run(after.sizes.given(statement.domain).intersect_params(sizes))


def _is_as_it_was(tracker: Tracker, statement: Statement) -> bool:
    window, name = tracker.window, statement.name
    if name not in window.unmoved:
        return False
    storages = {window.new.arrays[access.array].storage for access in statement.accesses}
    return statement.body == window.old.statements[name].body and storages <= window.steady


def _check_bounds(before: State, new: State) -> None:
    """The step has chosen the shapes of its own arrays, so it must write inside them."""
    for statement, write in (pair for pairs in new.writes.values() for pair in pairs):
        array = new.arrays[write.array]
        if array != before.arrays.get(array.name) and write.element and write.element.guard.is_affine:
            axes = [f"@{axis}" for axis in range(len(array.shape))]
            inside = to_set(array.contains(list(map(index, axes))), None, axes)
            outside = new.sizes.given(touch(statement, write, array).relation.range().subtract(inside))
            # isl is not usually told of a requirement that has cases, such as "there is no row, or a first column".
            for required in new.sizes.requirements:
                if not outside.is_empty() and required.condition.is_affine:
                    outside = outside.intersect_params(to_sizes(required.condition))
            if not outside.is_empty():
                raise InternalError(f"{statement.name} would write outside {array}")
