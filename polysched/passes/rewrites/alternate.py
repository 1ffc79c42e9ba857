"""Let two buffers take turns, in place of a copy from one to the other in each iteration."""

from dataclasses import replace
from functools import partial

from polysched.analysis.accesses import touch
from polysched.analysis.liveness import users
from polysched.analysis.spans import loop_spans
from polysched.errors import IllegalSchedule
from polysched.model.affine import from_function, from_set, to_map
from polysched.model.expressions import Element, Expression, where
from polysched.model.index import all_of, index, negation
from polysched.model.rewrite import Origin
from polysched.model.state import State
from polysched.model.statements import Assign, Statement, read_of, substituted, with_elements
from polysched.model.tree import NOTHING, Leaf, Loop, Mark, Node, Place, replaced, sequence, statement_names, transform
from polysched.passes.declaration import Outcome, declare
from polysched.passes.rewrites.shared.builder import Builder
from polysched.passes.site import Offers, Site
from polysched.polyhedra.names import escape, fresh
from polysched.polyhedra.sets import OUT, shifted


def _offers(at: Site) -> Offers:
    if copies_back(at.state, at.loop):
        yield at.offer(at.name)


@declare(_offers, makes={"even": "i", "odd": "i#2"})
def alternate(state: State, loop: str) -> Outcome:
    """Take the iterations of `loop` in pairs: the first leaves its results in a temporary, and the second reads that.

        for t in range(T)                       for t in range((T + 1) // 2)
          for i: s[i] = a[i - 1] + a[i + 1]       for i: s[i] = a[i - 1] + a[i + 1]
          for i: a[i] = s[i]              ->      for i: a[i] = s[i - 1] + s[i + 1], if 2*t + 1 < T
                                                  for i: a[i] = s[i], if 2*t + 1 == T

    After each pair the array is as it was after those iterations, so the loop keeps an exit that it has. Legal if a
    copy is the loop's only write to the array, and each iteration first writes just those cells of the temporary.
    """
    time = state.loop(loop)
    places = state.places_under(time)
    is_plain = time.contents.bindings == {None} and not any(isinstance(node, Mark) for node in time.contents.nodes)
    if not is_plain or len(time.dims) > 1 or any(len(state.places_of(name)) > 1 for name in statement_names(time)):
        raise IllegalSchedule(f"needs a loop with nothing bound, staged or split off in it, unlike {loop}")
    if not (copies := copies_back(state, time)):
        raise IllegalSchedule(f"needs a copy from a temporary that is the only write to its array in {loop}")
    pairs = _Pairs(state, time, copies)
    for place in places:
        pairs.add(place)
    body, builder = sequence(pairs.tree(turn) for turn in ("even", "odd", "copy")), pairs.builder
    tree = replaced(state.tree, time, replace(time, dims=builder.dims(time, body), child=body))
    made = {"even": list(pairs.twins), "odd": list(pairs.twins.values())}
    outer = [around.name for around in places[0].loops_above(time)]
    return Outcome(builder.finish(tree, recomputed={copy.name for copy in copies}, within="".join(outer[-1:])), made)


def copies_back(state: State, time: Loop) -> list[Statement]:
    """The statements `a[cell] = s[cell]` that alone write `a` in the loop, where `s` is a temporary of the loop."""
    inside = [state.statements[name] for name in statement_names(time)]
    if not all(isinstance(statement.body, Assign) for statement in inside):
        return []

    def counters(statement: Statement) -> frozenset[str]:
        return from_function(time.dims[0][statement.name], statement.iterators).variables - {*state.sizes.names}

    found: dict[str, Statement] = {}
    for statement in inside:
        match statement.body:
            case Assign(target, Element() as source) if replace(source, array=target.array) is target:
                array, spare = state.arrays[target.array], state.arrays[source.array]
                is_own = spare.role == "temporary" and all(x.is_under(time) for x in users(state, spare.name))
                writers = [one for one in inside if one.accesses[-1].array == array.name]
                is_plain = not array.overlap and not target.children and all(x.is_affine for x in target.indices)
                is_plain &= not any(counter in at.variables for at in target.indices for counter in counters(statement))
                is_free = spare.name not in found and array.name not in found and spare is not array
                if is_own and is_plain and is_free and writers == [statement] and spare.shape == array.shape:
                    found |= {array.name: statement, spare.name: statement}
    return list(dict.fromkeys(found.values()))


class _Pairs:
    """Each statement has a turn in the even iterations and one in the odd ones. A copy has only a last one."""

    def __init__(self, state: State, time: Loop, copies: list[Statement]) -> None:
        self.state, self.time, self.copies, self.builder = state, time, copies, Builder(state)
        (span,) = loop_spans(state, time)
        self.first, self.order = span.first, statement_names(time)
        self.leaves: dict[tuple[str, Node], Leaf] = {}
        # The name of each loop in the odd iterations.
        self.twins: dict[str, str] = {}
        for name in self.order:
            del self.builder.statements[name]

    def add(self, place: Place) -> None:
        old = self.state.statements[place.leaf.statement]
        counter = from_function(self.time.dims[0][old.name], old.iterators).atom
        if not isinstance(counter, str) or counter not in old.iterators:
            raise IllegalSchedule(f"needs a loop that takes an iterator in steps of one, unlike {self.time.name}")
        if old in self.copies:
            following = shifted(old.domain.reset_tuple_id(), [-(name == counter) for name in old.iterators])
            following = following.set_tuple_name(escape(old.name))
            self._turn("copy", place, replace(old, domain=old.domain.subtract(following)), counter, 0)
            return
        for parity, turn in enumerate(("even", "odd")):
            self._turn(turn, place, replace(old, body=self._redirected(old, parity)), counter, parity)

    def tree(self, turn: str) -> Node:
        """The body of the loop with the statements of one turn."""

        def change(node: Node) -> Node:
            if not isinstance(node, Loop):
                return self.leaves.get((turn, node), NOTHING) if isinstance(node, Leaf) else node
            keeps_name = turn == "even" or (turn == "copy" and not any(("even", x) in self.leaves for x in old(node)))
            name = node.name if keeps_name else self.builder.loop_name(node.name.rpartition("#")[0] or node.name)
            self.twins |= {node.name: name} if turn == "odd" else {}
            return replace(node, name=name, dims=self.builder.dims(node, node.child))

        def old(loop: Loop) -> tuple[Leaf, ...]:
            return self.state.loop(loop.name).contents.leaves

        return transform(self.time.child, change)

    def _turn(self, turn: str, place: Place, old: Statement, counter: str, parity: int) -> None:
        """Add the statement that runs `old` in the iterations of one `parity`. Its `counter` counts the pairs."""
        name = fresh(f"{old.name}_odd", {*self.builder.statements, *self.order}, "_") if parity else old.name
        moved = {counter: self.first + index(counter) * 2 + parity}
        point = tuple(index(iterator).substitute(moved) for iterator in old.iterators)
        origin = to_map(point, name, old.iterators).set_tuple_name(OUT, escape(old.name))
        domain = origin.intersect_range(old.domain).domain().coalesce()
        if self.state.sizes.given(domain).is_empty():
            return
        new, back = replace(old, name=name, domain=domain, body=substituted(old.body, moved)), origin.as_pw_multi_aff()
        values = {loop.name: [dim[old.name].pullback_pw_multi_aff(back) for dim in loop.dims] for loop in place.loops}
        values[self.time.name] = [new.function(index(counter))]
        self.leaves[turn, place.leaf] = self.builder.put(new, values)
        self.builder.origins[name] = [Origin(old.name, point)]

    def _redirected(self, old: Statement, parity: int) -> Assign:
        """The body, on the buffers that hold its values in the iterations of one parity."""
        assert isinstance(old.body, Assign)
        body: Assign = old.body
        for copy in self.copies:
            array, spare = copy.accesses[-1].array, copy.accesses[0].array
            is_after = self.order.index(old.name) > self.order.index(copy.name)
            if is_after != bool(parity):
                body = body.with_reads(array, partial(self._from_spare, old, copy))
                body = _renamed(body, spare, array) if parity else body
                body = _renamed(body, _SPARE, spare)
            elif parity:
                body = _renamed(body, spare, array)
        return body

    def _from_spare(self, reader: Statement, copy: Statement, read: Element) -> Expression:
        """The cells that the copy leaves alone are still in the array."""
        array = self.state.arrays[read.array]
        cells = touch(copy, copy.accesses[-1], array).relation.range()
        reached = self.state.sizes.given(touch(reader, read_of(read), array).relation)
        if reached.subtract_range(cells).is_empty():
            return replace(read, array=_SPARE)
        if read.children or not all(at.is_affine for at in (*read.indices, read.guard)):
            raise IllegalSchedule(f"cannot tell which cells of {array.name} {reader.name} reads", array=array.name)
        if (points := reached.intersect_range(cells).domain()).is_empty():
            return read
        is_copied = from_set(points, reader.iterators, reached.domain())
        copied = replace(read, array=_SPARE, guard=all_of(read.guard, is_copied))
        return where(is_copied, copied, replace(read, guard=all_of(read.guard, negation(is_copied))))


# Stands for the temporary while the two names are exchanged.
_SPARE = "@spare"


def _renamed(body: Assign, old: str, new: str) -> Assign:
    found = with_elements(body, lambda element: replace(element, array=new) if element.array == old else element)
    assert isinstance(found, Assign)
    return found
