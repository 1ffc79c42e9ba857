"""Loops that search for an extreme, and the two reductions that give the same result.

for j                                   for j: term[j] = x[j]; best = max(best, term[j])
  if x[j] > best              =         for j: place = min(place, j if term[j] == best)
    best, at = x[j], j                  at = place, if best has changed
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from polysched.analysis.folds import Operator, Update, converted, update_of
from polysched.analysis.liveness import users
from polysched.analysis.spans import in_loops, outer_names
from polysched.errors import IllegalSchedule
from polysched.model import expressions
from polysched.model.dtypes import BOOL, INT64, DType
from polysched.model.expressions import Apply, Checked, Element, Expression, IndexValue
from polysched.model.index import TRUE, index
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Leaf, Loop

_RESTARTING = {"less": "fmax", "greater": "fmin"}

# Gives a temporary, for an array that is searched, a purpose and a dtype. Only "terms" has an element an iteration.
Temporaries = Callable[[str, str, DType], Element]


@dataclass(frozen=True)
class Search:
    """Where `test` prefers `term` to `best`, that takes its place, and each of `notes` gets its value.

    All are in terms of the `outer_names` of the loops. `scratch` is the arrays that only one iteration uses.
    """

    best: Element
    term: Expression
    test: Apply
    notes: dict[Element, Expression]
    scratch: set[str]


class Assignment(NamedTuple):
    """In terms of the `outer_names` of the old loops. It runs in `loop` 0 or 1 of the two, or else once."""

    purpose: str
    loop: int | None
    body: Assign


def as_reductions(state: State, loop: Loop, temporary: Temporaries) -> list[Assignment]:
    """What takes the place of a search, in order. Raises if `loop` is none."""
    if search := search_in(state, loop):
        return _located(search, outer_names([loop])[0], temporary)
    if restart := restart_in(state, loop):
        return _after_last_nan(restart, outer_names([loop])[0], temporary)
    raise IllegalSchedule(f"needs a loop that only keeps an extreme and notes its position, unlike {loop.name}")


def _located(search: Search, variable: str, temporary: Temporaries) -> list[Assignment]:
    best, here = search.best, IndexValue(INT64, index(variable))

    def preferred(term: Expression, to: Expression) -> Expression:
        operands = (term, to) if search.test.operands[0] is search.term else (to, term)
        return Apply(BOOL, search.test.operation, operands)

    takes_ties = search.test.operation.endswith("_equal")
    earliest = Operator("maximum" if takes_ties else "minimum", INT64)
    old, term = temporary(best.array, "before", best.dtype), temporary(best.array, "terms", best.dtype)
    place = temporary(best.array, "place", INT64)
    hit = expressions.where(Apply(BOOL, "equal", (term, best)), here, earliest.neutral)
    found = Apply(BOOL, "not_equal", (place, earliest.neutral))
    found = found if takes_ties else Apply(BOOL, "logical_and", (found, preferred(best, old)))
    notes = [Assign(x, expressions.where(found, _at(note, variable, place), x)) for x, note in search.notes.items()]
    return [
        Assignment("before", None, Assign(old, best)),
        Assignment("nowhere", None, Assign(place, earliest.neutral)),
        Assignment("term", 0, Assign(term, search.term)),
        Assignment("best", 0, Assign(best, expressions.where(preferred(term, best), term, best))),
        Assignment("place", 1, Assign(place, earliest(place, hit))),
        *(Assignment("note", None, note) for note in notes),
    ]


def _after_last_nan(update: Update, variable: str, temporary: Temporaries) -> list[Assignment]:
    """The update's operator passes over a NaN on either side, so one stands for "nothing yet"."""
    best, nothing, latest = update.target, update.operator.neutral, Operator("maximum", INT64)
    last, here = temporary(best.array, "place", INT64), IndexValue(INT64, index(variable))
    hit = expressions.where(Apply(BOOL, "isnan", (update.term,)), here, latest.neutral)
    start = expressions.where(Apply(BOOL, "equal", (last, latest.neutral)), best, converted(nothing, best.dtype))
    term = expressions.where(Apply(BOOL, "greater", (here, last)), update.term, nothing)
    return [
        Assignment("nowhere", None, Assign(last, latest.neutral)),
        Assignment("place", 0, Assign(last, latest(last, hit))),
        Assignment("start", None, Assign(best, start)),
        Assignment("best", 1, update.operator.into(best, term)),
    ]


def restart_in(state: State, loop: Loop) -> Update | None:
    """If all that a loop does is Python's `best = max(term, best)` or `min` of floats, that as `fmax` or `fmin`."""
    if not isinstance(loop.child, Leaf) or len(loop.dims) > 1 or loop.binding or loop.vector:
        return None
    place, *others = state.places_of(loop.child.statement)
    body = state.statements[loop.child.statement].body
    if others or not isinstance(body, Assign) or not _is_choice(body.value) or body.target.guard != TRUE:
        return None
    best, value = (expressions.substitute(part, in_loops(state, place)) for part in (body.target, body.value))
    test, kept, term = value.children
    assert isinstance(best, Element)
    moves = not expressions.variables_of(best).isdisjoint(outer_names([loop]))
    if kept is not best or state.arrays[best.array].overlap or moves:
        return None
    # With its sides swapped, the choice is a reduction to the opposite extreme.
    mirrored = update_of(Assign(best, expressions.where(test, term, best)))
    if mirrored is None or not mirrored.operator.compares or term not in test.children:
        return None
    return replace(mirrored, operator=replace(mirrored.operator, name=_RESTARTING[mirrored.operator.name]))


def search_in(state: State, loop: Loop) -> Search | None:
    """What one iteration of an innermost loop does, if that is a search."""
    places, (*_, variable) = state.places_under(loop), outer_names([loop])
    if len(loop.contents.loops) > 1 or len(loop.dims) > 1 or loop.binding or loop.vector or len(places) < 2:
        return None
    after: dict[Expression, Expression] = {}
    for place in places:
        body, iterators = state.statements[place.leaf.statement].body, in_loops(state, place)
        if not isinstance(body, Assign) or len(state.places_of(place.leaf.statement)) > 1:
            return None
        if not place.times(place.loops).range().is_equal(places[0].times(place.loops).range()):
            return None
        target, value = (expressions.substitute(part, iterators) for part in (body.target, body.value))
        after[target] = expressions.rewrite(value, expressions.replacing(after))
    targets = [x for x in after if isinstance(x, Element) and x.guard == TRUE and not x.children]
    kept = [x for x in targets if expressions.substitute(x, {variable: index(variable) + 1}) is x]
    scratch = {x.array for x in targets if x not in kept}
    if len({x.array for x in targets}) < len(after) or any(state.arrays[x.array].overlap for x in targets):
        return None
    if any(state.arrays[name].role != "temporary" or not set(users(state, name)) <= set(places) for name in scratch):
        return None
    choices = {x: after[x].children for x in kept if _is_choice(after[x]) and after[x].children[2] is x}
    best = next((x for x in choices if x in choices[x][0].children and update_of(Assign(x, after[x]))), None)
    if best is None or len(choices) < max(len(kept), 2) or len({test for test, _, _ in choices.values()}) > 1:
        return None
    test, term, _ = choices.pop(best)
    notes, written = {x: note for x, (_, note, _) in choices.items()}, {x.array for x in targets}
    if any(isinstance(node, Element) and node.array in written for node in expressions.postorder([term])):
        return None
    for node in expressions.postorder(notes.values()):
        if isinstance(node, Element | Checked) or (isinstance(node, IndexValue) and node.value.slope(variable) is None):
            return None
    assert isinstance(test, Apply)
    return Search(best, term, test, notes, scratch)


def _is_choice(node: Expression) -> bool:
    return isinstance(node, Apply) and node.operation == "where"


def _at(note: Expression, variable: str, place: Element) -> Expression:
    """`note` in the iteration that `place` holds."""

    def change(node: Expression) -> Expression:
        if not isinstance(node, IndexValue) or variable not in node.value.variables:
            return node
        slope = IndexValue(INT64, node.value.slope(variable) or TRUE)
        rest = IndexValue(INT64, node.value.substitute({variable: 0}))
        return converted(Apply(INT64, "add", (Apply(INT64, "multiply", (place, slope)), rest)), node.dtype)

    return expressions.rewrite(note, change)
