"""Compute a temporary twice."""

from dataclasses import replace

from polysched.analysis.liveness import users
from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.state import State
from polysched.model.statements import Assign, Body, with_elements
from polysched.model.tree import Mark, Node, sequence, transform
from polysched.passes import arguments
from polysched.passes.declaration import declare
from polysched.passes.rewrites.shared.builder import Builder
from polysched.passes.site import Offers, Site


def _offers(at: Site) -> Offers:
    for name in at.produced:
        yield at.offer(name, users(at.state, name)[-1].leaf.statement)


@declare(_offers)
def duplicate(state: State, array: str, *readers: str) -> State:
    """Give the statements `readers` a copy of the temporary `array`, which copies of its statements compute.

        for i, j: d[i, j] = ...                 for i, j: d[i, j] = ...;  d_copy[i, j] = ...
        for i, j: a[i] = min(a[i], d[i, j])  -> for i, j: a[i] = min(a[i], d[i, j])
        for j, i: b[j] = min(b[j], d[i, j])     for j, i: b[j] = min(b[j], d_copy[i, j])

    Each can then be fused with its own readers. Two copies of a sum may round differently, if later steps reorder
    their terms. Legal if the array is written by assignments in serial loops, other than the readers.
    """
    old, builder = state.array(array), Builder(state)
    if unknown := [name for name in arguments.names(readers, "the readers") if name not in state.statements]:
        raise ArgumentError(f"there is no statement {unknown[0]!r}")
    writers = {writer.name for writer, _ in state.writes.get(old.storage, ())}
    if old.role != "temporary" or not writers.isdisjoint(readers):
        raise IllegalSchedule(f"needs a temporary that the readers do not write, unlike {array}", array=array)
    copy = builder.array_like(f"{array}_copy", old)

    def on_copy(body: Body) -> Body:
        return with_elements(body, lambda x: replace(x, array=copy.name) if x.array == array else x)

    beside = dict[Node, Node]()
    for place in users(state, array):
        statement = state.statements[place.leaf.statement]
        if statement.name not in (*writers, *readers):
            continue
        is_marked = any(isinstance(node, Mark) for node, _ in place.path)
        is_serial = all(loop.is_serial for loop in place.loops) and not is_marked
        if not isinstance(statement.body, Assign) or not is_serial or len(state.places_of(statement.name)) > 1:
            raise IllegalSchedule(f"needs assignments in one place, with no binding or mark, unlike {statement.name}")
        if statement.name in writers:
            leaf = builder.beside(place, f"{statement.name}_copy", on_copy(statement.body))
            builder.stands_for(leaf, statement)
            beside[place.leaf] = sequence([place.leaf, builder.change(leaf.statement, run=statement.run)])
        else:
            builder.change(statement.name, body=on_copy(statement.body))
    return builder.finish(transform(state.tree, lambda node: beside.get(node, node)))
