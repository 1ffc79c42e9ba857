"""Leave out the stores that are overwritten before anything reads them."""

from dataclasses import replace

import islpy as isl

from polysched.analysis.dependences import dependences
from polysched.analysis.value_flow import touch_in
from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.expressions import Checked, postorder
from polysched.model.index import index
from polysched.model.rewrite import Origin, Rewrite
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Leaf, restricted
from polysched.passes.declaration import declare
from polysched.passes.site import Offers, Site


def _offers(at: Site) -> Offers:
    for statement in at.statements:
        yield at.offer(statement)


@declare(_offers)
def trim(state: State, statement: str) -> State:
    """Run only those instances of `statement` whose values are read, or are left at the end.

        for i in range(N): y[i] = 0                     y[0] = 0
        for t in range(1, N)                    ->      for t in range(1, N)
          y[t] = y[t - 1]/2 + x[t]                        y[t] = y[t - 1]/2 + x[t]

    Legal if it is an assignment that reports no fault, and other statements overwrite some of its elements unread.
    """
    if not isinstance(statement, str) or statement not in state.statements:
        raise ArgumentError(f"there is no statement {statement!r}; the statements are {', '.join(state.statements)}")
    old = state.statements[statement]
    unread, overwriting = unread_instances(state, statement)
    if state.sizes.given(unread).is_empty():
        raise IllegalSchedule(f"has nothing to do: every value that {statement} stores may be needed")

    statements, domain = dict(state.statements), old.domain.subtract(unread).coalesce()
    if state.sizes.given(domain).is_empty():
        del statements[statement]
    else:
        statements[statement] = replace(old, domain=domain)

    def kept(leaf: Leaf) -> isl.Set | None:
        if leaf.statement != statement:
            return leaf.instances
        return leaf.instances.intersect(domain) if statement in statements else None

    tree = restricted(state.tree, kept)
    # The proof has to see the later stores too.
    origins = {name: [Origin(name, tuple(map(index, statements[name].iterators)))] for name in overwriting}
    return state.rewritten(Rewrite(origins), statements=statements, tree=tree)


def unread_instances(state: State, name: str) -> tuple[isl.Set, list[str]]:
    """The instances that may be left out, and the statements that overwrite them."""
    statement = state.statements[name]
    body, unread = statement.body, isl.Set.empty(statement.domain.get_space())
    if not isinstance(body, Assign) or any(isinstance(x, Checked) for x in postorder([body.target, body.value])):
        return unread, []
    if state.arrays[body.target.array].overlap is not None or not touch_in(state, name, statement.accesses[-1]).exact:
        return unread, []
    leaving = [found for found in dependences(state, storage=body.target.array) if found.source == name]
    overwriting = []
    for found in (found for found in leaving if found.kind == "output" and found.sink != name):
        if touch_in(state, found.sink, state.statements[found.sink].accesses[-1]).exact:
            unread = unread.union(found.relation.domain())
            overwriting.append(found.sink)
    for found in (found for found in leaving if found.kind == "flow"):
        unread = unread.subtract(found.relation.domain())
    return unread.coalesce(), overwriting
