"""Let a step by hand put the factors of a product of floats out of order.

In another order a product may overflow or become 0 on its way, where the source's does not. So the verifier keeps
the factors in order, also under a `Reduce` mark. If a step is refused for that alone, the statement is given a range
without limits, and then any order will do:

    p *= x[i]       ->      p = float32(scaled(p) * unbounded(x[i]))

`long_products.py` keeps `p` in that type between the factors. `auto` never does this, since such a product
cannot tell whether the source's order overflows.
"""

from dataclasses import replace

from polysched.analysis.accumulation import folds_under
from polysched.analysis.folds import update_of
from polysched.errors import IllegalSchedule
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.passes.apply import apply
from polysched.passes.declaration import Outcome
from polysched.passes.step import Step


def apply_freeing_products(state: State, step: Step) -> Outcome:
    """As `apply`, whose refusal stands unless the step is legal once the products that it names are free."""
    try:
        return apply(state, step)
    except IllegalSchedule as refusal:
        if state.fastmath or (freed := _freed(state, refusal)) is None:
            raise
        try:
            return apply_freeing_products(freed, step)
        except IllegalSchedule:
            raise refusal from None


def _freed(state: State, refusal: IllegalSchedule) -> State | None:
    """The state in which the refused statements, and those that share their product, take factors in any order."""
    named = [end.statement for end in (refusal.source, refusal.sink) if end is not None]
    places = [place for name in named for place in state.places_of(name)] if named else state.places
    changed = {}
    for place in places:
        body = state.statements[place.leaf.statement].body
        if not isinstance(body, Assign) or body.target.array != refusal.array:
            continue
        update = update_of(body)
        if update is None or not update.operator.overflows:
            continue
        found = (folds_under(state, node, body.target.array) for node, _ in place.path)
        for at, update in next(filter(None, found), {}).items():
            if not update.is_out_of_order:
                old, free = state.statements[at.leaf.statement], update.widened().out_of_order()
                changed[old.name] = replace(old, body=free.operator.into(free.target, free.term))
    return replace(state, statements={**state.statements, **changed}, before=state.source) if changed else None
