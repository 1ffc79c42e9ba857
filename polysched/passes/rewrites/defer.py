"""Take the statements that only use a running value out of the loop that computes it."""

from dataclasses import replace

import islpy as isl

from polysched.analysis.spans import in_loops, outer_names
from polysched.errors import IllegalSchedule
from polysched.model.affine import to_set
from polysched.model.expressions import Element, replacing, substitute, variables_of
from polysched.model.index import TRUE, equal, index
from polysched.model.state import State
from polysched.model.statements import Assign, rewritten
from polysched.model.tree import Leaf, Loop, Node, Place, parts_of, replaced, sequence
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.rewrites.shared.builder import Builder, Iterations
from polysched.passes.site import Offers, Site


def _offers(at: Site) -> Offers:
    if len(at.inside) == 1 and len(at.statements) > 1:
        yield at.offer(at.name, at.pick(*at.statements))


@declare(_offers, makes={"second": "k#2"})
def defer(state: State, loop: str, *statements: str) -> Outcome:
    """Run `statements` in a loop of their own after `loop`, which notes the running values that they read.

        for k                               n_at[0] = n
          y[n] = x[k], if keep[k]   ->      for k: n += keep[k]; n_at[k + 1] = n
          n += keep[k]                      for k#2: y[n_at[k]] = x[k], if keep[k]

    The first loop is then a scan, and the second waits for nothing but its own writes. Legal if the loop holds no other
    loop, and the statements that stay neither use what these write, nor overwrite anything else that these read.
    """
    top, names = state.loop(loop), arguments.names(statements, "the statements")
    places = state.places_under(top)
    if not all(isinstance(part, Leaf) for part in parts_of(top.child)) or len(top.dims) > 1 or not top.is_serial:
        raise IllegalSchedule(f"needs a plain loop with no loop or mark in it, unlike {loop}")
    moved = [place for place in places if place.leaf.statement in names]
    if len(moved) != len(set(names)) or len(moved) == len(places):
        raise IllegalSchedule(f"needs some of the statements of {loop}, and not all")
    for place in places:
        statement = state.statements[place.leaf.statement]
        if place.is_marked or len(state.places_of(statement.name)) > 1 or not isinstance(statement.body, Assign):
            raise IllegalSchedule(f"needs {statement.name} in one place, under no mark, and not in C")

    notes = _Notes(state, top, moved)
    for place in moved:
        notes.redirect(place)
    kept = sequence(node for place in places for node in notes.in_place_of(place))
    second = notes.builder.nest_like([top], sequence(place.leaf for place in moved))
    assert isinstance(second, Loop)
    tree = replaced(state.tree, top, sequence([*notes.ahead, replace(top, child=kept), second]))
    return Outcome(notes.builder.finish(tree), {"second": [second.name]})


def running_values(state: State, top: Loop, reader: Place) -> dict[Element, list[Place]]:
    """The elements that a statement reads in every iteration of the loop, with the other statements that write each."""
    (variable,), found = outer_names([top]), {}
    for access in state.statements[reader.leaf.statement].accesses:
        element = access.element
        if element and not access.writes and not element.children and element.guard == TRUE:
            others = (place for place in state.places_under(top) if place is not reader)
            writers = [at for at in others if state.statements[at.leaf.statement].accesses[-1].array == element.array]
            if writers and variable not in variables_of(substitute(element, in_loops(state, reader))):
                found[element] = writers
    return found


class _Notes:
    """The copies of running values: `ahead` of the loop, in the place of a reader, or `behind` the last writer."""

    def __init__(self, state: State, top: Loop, moved: list[Place]) -> None:
        self.state, self.top, self.moved, self.builder = state, top, moved, Builder(state)
        self.ahead: list[Node] = []
        self.behind: dict[Place, list[Node]] = {}
        # By an element in terms of the loops, and by the writers that an iteration has passed.
        self._noted: dict[tuple[Element, int], Element] = {}

    def in_place_of(self, place: Place) -> list[Node]:
        return [*([] if place in self.moved else [place.leaf]), *self.behind.get(place, [])]

    def redirect(self, reader: Place) -> None:
        state, order = self.state, self.state.places_under(self.top)
        each = Iterations(self.builder, reader, reader.loops, order)
        new = {}
        for element, writers in running_values(state, self.top, reader).items():
            passed = [writer for writer in writers if order.index(writer) < order.index(reader)]
            key = substitute(element, in_loops(state, reader)), len(passed)
            if key not in self._noted:
                self._noted[key] = self._note(each, each.moved(element), (passed or writers)[-1], not passed)
            own = self._noted[key]
            new[element] = each.element(self.builder.arrays[own.array], reader)
        name = reader.leaf.statement
        self.builder.change(name, body=rewritten(self.builder.statements[name].body, replacing(new)))

    def _note(self, each: Iterations, value: Element, writer: Place, is_for_the_next: bool) -> Element:
        """A reader ahead of all writers gets what the iteration before has left, since a scan can have none there."""
        *outer, length = each.shape
        own = each.element(self.builder.array(f"{value.array}_at", value.dtype, [*outer, length + is_for_the_next]))
        *others, last = own.indices
        if is_for_the_next:
            first: isl.Set = each.points.intersect(to_set(equal(last, index(0)), None, each.iterators))
            self.ahead.append(each.statement("first", Assign(own, value), first))
        target = replace(own, subscripts=(*others, last + is_for_the_next))
        self.behind.setdefault(writer, []).append(each.statement("note", Assign(target, value)))
        return own
