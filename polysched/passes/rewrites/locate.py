"""Turn a search for an extreme and its position into two reductions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import islpy as isl

from polysched.analysis.folds import Operator, Update, converted, update_of
from polysched.analysis.liveness import users
from polysched.analysis.spans import in_loops, outer_names
from polysched.errors import IllegalSchedule
from polysched.model.dtypes import BOOL, INT64
from polysched.model.expressions import (
    Apply,
    Checked,
    Element,
    Expression,
    IndexValue,
    postorder,
    rewrite,
    substitute,
    variables_of,
    where,
)
from polysched.model.index import TRUE, index
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Leaf, Loop, Node, replaced, sequence
from polysched.passes.declaration import Outcome, declare
from polysched.passes.rewrites.shared.derived import Frame, leaf_of, with_values
from polysched.passes.site import Site
from polysched.passes.step import Step
from polysched.polyhedra.names import fresh

_RESTARTING = {"less": "fmax", "greater": "fmin"}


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


def _offers(at: Site) -> Iterator[Step]:
    yield Step("locate", at.name)


@declare(_offers, makes={"second": "j#2"})
def locate(state: State, loop: str) -> Outcome:
    """Let `loop` find only its extreme, and a second loop the iteration that has it.

        for j                                   for j: term[j] = x[j]; best = max(best, term[j])
          if x[j] > best              ->        for j#2: place = min(place, j#2 if term[j#2] == best)
            best, at = x[j], j                  at = place, if best has changed

    Both are reductions. Ties go to the first iteration, or to the last if the comparison allows equality, as before.
    Legal if the loop does nothing else, and what it notes depends on the iteration and not on data.

    Python's `max(x[j], best)` of floats starts anew after each NaN. There the first loop finds the last NaN, and the
    second the extreme of what follows it.
    """
    top = state.loop(loop)
    if search := search_in(state, top):
        loops = _TwoLoops(state, top, search.best, search.scratch)
        return Outcome(_located(loops, search), {"second": [loops.second]})
    if restart := restart_in(state, top):
        loops = _TwoLoops(state, top, restart.target, set())
        return Outcome(_after_last_nan(loops, restart), {"second": [loops.second]})
    raise IllegalSchedule(f"needs a loop that only keeps an extreme and notes its position, unlike {loop}")


class _TwoLoops:
    """New statements in place of those of a loop. They run `once` for all of it, or for `each` of its iterations."""

    def __init__(self, state: State, top: Loop, best: Element, gone: set[str]) -> None:
        self.state, self.top, self.best = state, top, best
        self.place, *_ = places = state.places_under(top)
        self.once, self.each = (Frame(state, self.place, loops) for loops in (self.place.loops[:-1], self.place.loops))
        self.arrays = {name: array for name, array in state.arrays.items() if name not in gone}
        old = {place.leaf.statement for place in places}
        self.statements = {name: statement for name, statement in state.statements.items() if name not in old}
        self.values: dict[str, dict[str, list[isl.PwAff]]] = {}
        self.second, (self.variable,) = fresh(top.name, state.loops), outer_names([top])
        self.here = IndexValue(INT64, index(self.variable))

    def temporary(self, frame: Frame, purpose: str, like: Expression) -> Element:
        array = frame.array(fresh(f"{self.best.array}_{purpose}", self.arrays, "_"), like.dtype)
        self.arrays[array.name] = array
        return frame.element(array)

    def assignment(self, frame: Frame, purpose: str, target: Element, value: Expression) -> Node:
        own = dict(zip(outer_names(frame.loops), map(index, frame.iterators), strict=True))
        moved = substitute(target, own)
        assert isinstance(moved, Element)
        name = fresh(f"{self.place.leaf.statement}_{purpose}", {*self.statements, *self.state.statements}, "_")
        self.statements[name] = frame.statement(name, Assign(moved, substitute(value, own)))
        self.values[name] = frame.values(self.statements[name])
        self.values[name][self.second] = self.values[name].get(self.top.name, [])
        return leaf_of(self.statements[name])

    def first_loop(self, *body: Node) -> Loop:
        return replace(self.top, child=sequence(body))

    def second_loop(self, body: Node) -> Loop:
        return Loop(self.second, self.top.dims, body)

    def result(self, *nodes: Node) -> State:
        tree = with_values(replaced(self.state.tree, self.top, sequence(nodes)), self.values)
        return self.state.rewritten(arrays=self.arrays, statements=self.statements, tree=tree)


def _located(new: _TwoLoops, search: Search) -> State:
    best, here, once, each = search.best, new.here, new.once, new.each

    def preferred(term: Expression, to: Expression) -> Expression:
        operands = (term, to) if search.test.operands[0] is search.term else (to, term)
        return Apply(BOOL, search.test.operation, operands)

    takes_ties = search.test.operation.endswith("_equal")
    earliest = Operator("maximum" if takes_ties else "minimum", INT64)
    old, term = new.temporary(once, "before", best), new.temporary(each, "terms", best)
    place = new.temporary(once, "place", here)
    hit = where(Apply(BOOL, "equal", (term, best)), here, earliest.neutral)
    found = Apply(BOOL, "not_equal", (place, earliest.neutral))
    found = found if takes_ties else Apply(BOOL, "logical_and", (found, preferred(best, old)))
    extreme = where(preferred(term, best), term, best)
    notes = {x: where(found, _at(note, new.variable, place), x) for x, note in search.notes.items()}
    return new.result(
        new.assignment(once, "before", old, best),
        new.assignment(once, "nowhere", place, earliest.neutral),
        new.first_loop(new.assignment(each, "term", term, search.term), new.assignment(each, "best", best, extreme)),
        new.second_loop(new.assignment(each, "place", place, earliest(place, hit))),
        *(new.assignment(once, "note", x, value) for x, value in notes.items()),
    )


def _after_last_nan(new: _TwoLoops, update: Update) -> State:
    """The update's operator passes over a NaN on either side, so one stands for "nothing yet"."""
    best, nothing, latest = update.target, update.operator.neutral, Operator("maximum", INT64)
    last = new.temporary(new.once, "place", new.here)
    hit = where(Apply(BOOL, "isnan", (update.term,)), new.here, latest.neutral)
    start = where(Apply(BOOL, "equal", (last, latest.neutral)), best, converted(nothing, best.dtype))
    fold = update.operator.into(best, where(Apply(BOOL, "greater", (new.here, last)), update.term, nothing))
    return new.result(
        new.assignment(new.once, "nowhere", last, latest.neutral),
        new.first_loop(new.assignment(new.each, "place", last, latest(last, hit))),
        new.assignment(new.once, "start", best, start),
        new.second_loop(new.assignment(new.each, "best", best, fold.value)),
    )


def restart_in(state: State, loop: Loop) -> Update | None:
    """If all that a loop does is Python's `best = max(term, best)` or `min` of floats, that as `fmax` or `fmin`."""
    if not isinstance(loop.child, Leaf) or len(loop.dims) > 1 or loop.binding or loop.vector:
        return None
    place, *others = state.places_of(loop.child.statement)
    body = state.statements[loop.child.statement].body
    if others or not isinstance(body, Assign) or not _is(body.value, "where") or body.target.guard != TRUE:
        return None
    best, value = (substitute(part, in_loops(place, state)) for part in (body.target, body.value))
    test, kept, term = value.children
    assert isinstance(best, Element)
    if kept is not best or state.arrays[best.array].overlap or not variables_of(best).isdisjoint(outer_names([loop])):
        return None
    # With its sides swapped, the choice is a reduction to the opposite extreme.
    mirrored = update_of(Assign(best, where(test, term, best)))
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
        body, iterators = state.statements[place.leaf.statement].body, in_loops(place, state)
        if not isinstance(body, Assign) or len(state.places_of(place.leaf.statement)) > 1:
            return None
        if not place.times(place.loops).range().is_equal(places[0].times(place.loops).range()):
            return None
        after[substitute(body.target, iterators)] = rewrite(
            substitute(body.value, iterators), lambda x: after.get(x, x)
        )
    targets = [
        target for target in after if isinstance(target, Element) and target.guard == TRUE and not target.children
    ]
    kept = [x for x in targets if substitute(x, {variable: index(variable) + 1}) is x]
    scratch = {x.array for x in targets if x not in kept}
    if len({x.array for x in targets}) < len(after) or any(state.arrays[x.array].overlap for x in targets):
        return None
    if any(state.arrays[name].role != "temporary" or not set(users(state, name)) <= set(places) for name in scratch):
        return None
    choices = {x: after[x].children for x in kept if _is(after[x], "where") and after[x].children[2] is x}
    best = next((x for x in choices if x in choices[x][0].children and update_of(Assign(x, after[x]))), None)
    if best is None or len(choices) < max(len(kept), 2) or len({test for test, _, _ in choices.values()}) > 1:
        return None
    test, term, _ = choices.pop(best)
    notes, written = {x: note for x, (_, note, _) in choices.items()}, {x.array for x in targets}
    if any(isinstance(node, Element) and node.array in written for node in postorder([term])):
        return None
    for node in postorder(notes.values()):
        if isinstance(node, Element | Checked) or (isinstance(node, IndexValue) and node.value.slope(variable) is None):
            return None
    assert isinstance(test, Apply)
    return Search(best, term, test, notes, scratch)


def _is(node: Expression, operation: str) -> bool:
    return isinstance(node, Apply) and node.operation == operation


def _at(note: Expression, variable: str, place: Element) -> Expression:
    """`note` in the iteration that `place` holds."""

    def change(node: Expression) -> Expression:
        if not isinstance(node, IndexValue) or variable not in node.value.variables:
            return node
        slope, rest = (
            IndexValue(INT64, x) for x in (node.value.slope(variable) or TRUE, node.value.substitute({variable: 0}))
        )
        return converted(Apply(INT64, "add", (Apply(INT64, "multiply", (place, slope)), rest)), node.dtype)

    return rewrite(note, change)
