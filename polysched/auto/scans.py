"""Tell the loops that spell a scan, a recurrence or a search. Each target decides which of them to cut."""

from polysched.analysis.accumulation import accumulators
from polysched.analysis.folds import Update, update_of
from polysched.analysis.recurrences.transition import Recurrence, Variable
from polysched.analysis.regrouping import may_regroup
from polysched.analysis.searches import search_in
from polysched.auto.nests import accesses_under
from polysched.model.expressions import (
    Apply,
    Element,
    Expression,
    choice_by_index,
    depending_on,
    postorder,
    rewrite,
    with_parts,
)
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Loop, statement_names
from polysched.passes.rewrites.carry import previous_value


def is_search(state: State, loop: Loop) -> bool:
    """Whether the loop keeps an extreme and its position, so that `locate` makes two reductions of it."""
    bodies = [state.statements[statement].body for statement in statement_names(loop)]
    choices = sum(isinstance(body, Assign) and body.target in body.value.children[2:] for body in bodies)
    return choices > 1 and bool(search_in(state, loop))


def is_scan(state: State, statement: str, loop: Loop) -> bool:
    """Whether the statement folds a term into the element before, so that `carry` makes a scan of it."""
    body, previous = state.statements[statement].body, previous_value(state, loop)
    if previous is None or not isinstance(body, Assign):
        return False
    update = update_of(Assign(body.target, rewrite(body.value, lambda x: body.target if x is previous else x)))
    return update is not None and may_regroup(state, update.operator)


def may_hand_on(state: State, loop: Loop) -> bool:
    """Whether the loop reads what it writes, other than to fold terms into it. This spares isl most loops."""
    bodies = [state.statements[name].body for name in statement_names(loop)]
    accesses = accesses_under(state, loop)
    both = {access.array for access in accesses if access.writes} & {a.array for a in accesses if not a.writes}
    return bool(both) and not (len(bodies) == 1 and update_of(bodies[0]) and accumulators(state, loop))


def has_rounding_scan(recurrence: Recurrence) -> bool:
    """Whether a variable is a running sum or product of floats. Only `split_reduction` keeps such a sum from falling.

    That does not matter to one that also subtracts, as the sum of a sliding window does.
    """
    updates = ((variable, as_update(recurrence, variable)) for variable in recurrence.variables)
    return any(update and update.operator.rounds and not _adds_and_subtracts(one) for one, update in updates)


def _adds_and_subtracts(variable: Variable) -> bool:
    changing = depending_on(variable.value, variable.next)
    return {"add", "subtract"} <= {node.operation for node in changing if isinstance(node, Apply)}


def as_update(recurrence: Recurrence, variable: Variable) -> Update | None:
    """The fold that a variable makes, apart from the iterations in which an index starts it anew."""
    target, changing = Element(variable.value.dtype, "@", ()), depending_on(variable.value, variable.next)
    parts: dict[Expression, Expression] = {variable.value: target}
    for node in postorder([variable.next]):
        if node in changing and (choice := choice_by_index(node)):
            parts[node] = with_parts(choice.then if choice.then in changing else choice.otherwise, parts)
    update = update_of(Assign(target, with_parts(variable.next, parts)))
    values = {one.value for one in recurrence.variables}
    return update if update and values.isdisjoint(postorder([update.term])) else None
