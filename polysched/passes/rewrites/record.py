"""Keep the values that a scalar takes in a loop, so that its readers need not run in step with its writers."""

from dataclasses import replace
from itertools import groupby

from polysched.analysis.exits import exit_of
from polysched.analysis.liveness import written_under
from polysched.errors import IllegalSchedule
from polysched.model.expressions import Element
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Leaf, Node, Place, parts_of, replaced, sequence
from polysched.passes.declaration import declare
from polysched.passes.rewrites.shared.builder import Builder, Iterations
from polysched.passes.site import Offers, Site


def _offers(at: Site) -> Offers:
    for array in at.produced:
        if not at.state.arrays[array].shape:
            yield at.offer(array, at.name)


@declare(_offers)
def record(state: State, scalar: str, loop: str) -> State:
    """Let the nests in the body of `loop` read `scalar` from an array that has its value for each iteration.

        for t                               for t
          for i: x[i] -= rate*g[i]    ->      rate_seen[t] = rate
          rate *= 0.9                         for i: x[i] -= rate_seen[t]*g[i]
                                              rate *= 0.9

    The statements on the scalar can then go to a loop of their own. Legal if a nest reads it, and data does not end
    the loop.
    """
    along, array = state.loop(loop), state.array(scalar)
    if array.shape or array.overlap is not None:
        raise IllegalSchedule(f"needs a scalar of its own, unlike {scalar}", array=scalar)
    if not along.is_serial or exit_of(state, along):
        raise IllegalSchedule(f"needs a serial loop that data does not end, unlike {loop}")
    builder, original, body = Builder(state), Element(array.dtype, scalar, ()), list[Node]()
    for writes, group in groupby(parts_of(along.child), lambda part: scalar in written_under(state, [part])):
        parts = list(group)
        nests = [] if writes else [part for part in parts if not isinstance(part, Leaf)]
        if readers := [place for nest in nests for place in state.places_under(nest) if _reads(state, place, scalar)]:
            around = Iterations(builder, readers[0], [*readers[0].loops_above(along), along], readers[1:])
            seen = around.array(f"{scalar}_seen", array.dtype)
            body.append(around.statement("record", Assign(around.element(seen), original)))
            for place in readers:
                _redirect(builder, place, scalar, around.element(seen, place))
        body += parts
    if len(body) == len(parts_of(along.child)):
        raise IllegalSchedule(f"has nothing to do: no nest in {loop} only reads {scalar}", array=scalar)
    return builder.finish(replaced(state.tree, along, replace(along, child=sequence(body))))


def _reads(state: State, place: Place, scalar: str) -> bool:
    statement = state.statements[place.leaf.statement]
    is_plain = isinstance(statement.body, Assign) and len(state.places_of(statement.name)) == 1
    return is_plain and any(access.array == scalar for access in statement.accesses)


def _redirect(builder: Builder, place: Place, scalar: str, copy: Element) -> None:
    old = builder.statements[place.leaf.statement].body
    assert isinstance(old, Assign)
    builder.change(place.leaf.statement, body=old.with_reads(scalar, lambda read: replace(copy, guard=read.guard)))
