"""Turn a search for an extreme and its position into two reductions."""

from __future__ import annotations

from dataclasses import dataclass, replace

import islpy as isl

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
    where,
)
from polysched.model.index import TRUE, index
from polysched.model.reductions import Operator, converted, update_of
from polysched.model.spans import in_loops, outer_names
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Loop, Node, replaced, sequence
from polysched.passes.derived import Frame, leaf_of, with_values
from polysched.passes.privatize import users
from polysched.polyhedra.names import fresh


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


def locate(state: State, loop: str) -> State:
    """Let `loop` find only its extreme, and a second loop the iteration that has it.

        for j                                   for j: term[j] = x[j]; best = max(best, term[j])
          if x[j] > best              ->        for j#2: place = min(place, j#2 if term[j#2] == best)
            best, at = x[j], j                  at = place, if best has changed

    Both are reductions. Ties go to the first iteration, or to the last if the comparison allows equality, as before.
    Legal if the loop does nothing else, and what it notes depends on the iteration and not on data.
    """
    top = state.loop(loop)
    if (search := search_in(state, top)) is None:
        raise IllegalSchedule(f"needs a loop that only keeps an extreme and notes its position, unlike {loop}")
    places = state.places_under(top)
    once, each = (Frame(state, places[0], loops) for loops in (places[0].loops[:-1], places[0].loops))
    arrays = {name: array for name, array in state.arrays.items() if name not in search.scratch}
    statements = {name: s for name, s in state.statements.items() if name not in {p.leaf.statement for p in places}}
    values: dict[str, dict[str, list[isl.PwAff]]] = {}
    second, best, (variable,) = fresh(loop, state.loops), search.best, outer_names([top])

    def temporary(frame: Frame, purpose: str, like: Expression) -> Element:
        array = frame.array(fresh(f"{best.array}_{purpose}", arrays, "_"), like.dtype)
        arrays[array.name] = array
        return frame.element(array)

    def assignment(frame: Frame, purpose: str, target: Element, value: Expression) -> Node:
        own = dict(zip(outer_names(frame.loops), map(index, frame.iterators), strict=True))
        moved = substitute(target, own)
        assert isinstance(moved, Element)
        name = fresh(f"{places[0].leaf.statement}_{purpose}", {*statements, *state.statements}, "_")
        statements[name] = frame.statement(name, Assign(moved, substitute(value, own)))
        values[name] = frame.values(statements[name])
        values[name][second] = values[name].get(loop, [])
        return leaf_of(statements[name])

    def preferred(term: Expression, to: Expression) -> Expression:
        operands = (term, to) if search.test.operands[0] is search.term else (to, term)
        return Apply(BOOL, search.test.operation, operands)

    here, takes_ties = IndexValue(INT64, index(variable)), search.test.operation.endswith("_equal")
    earliest = Operator("maximum" if takes_ties else "minimum", INT64)
    old, term, place = temporary(once, "before", best), temporary(each, "terms", best), temporary(once, "place", here)
    hit = where(Apply(BOOL, "equal", (term, best)), here, earliest.neutral)
    found = Apply(BOOL, "not_equal", (place, earliest.neutral))
    found = found if takes_ties else Apply(BOOL, "logical_and", (found, preferred(best, old)))
    extreme = where(preferred(term, best), term, best)
    nodes = [
        assignment(once, "before", old, best),
        assignment(once, "nowhere", place, earliest.neutral),
        replace(
            top, child=sequence([assignment(each, "term", term, search.term), assignment(each, "best", best, extreme)])
        ),
        Loop(second, top.digits, assignment(each, "place", place, earliest(place, hit))),
        *(assignment(once, "note", x, where(found, _at(note, variable, place), x)) for x, note in search.notes.items()),
    ]
    tree = with_values(replaced(state.tree, top, sequence(nodes)), values)
    return state.rewritten(arrays=arrays, statements=statements, tree=tree)


def search_in(state: State, loop: Loop) -> Search | None:
    """What one iteration of an innermost loop does, if that is a search."""
    places, (*_, variable) = state.places_under(loop), outer_names([loop])
    if len(loop.contents.loops) > 1 or len(loop.digits) > 1 or loop.binding or loop.vector or len(places) < 2:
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
