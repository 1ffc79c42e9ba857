"""Read the rows and columns that a whole iteration shares from copies, so that the iteration is one parallel sweep."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import islpy as isl

from polysched.analysis.accesses import touch
from polysched.analysis.dependences import last_writers, occurs
from polysched.analysis.spans import loop_spans
from polysched.errors import IllegalSchedule
from polysched.model.affine import from_function, from_set, to_set
from polysched.model.arrays import Array
from polysched.model.expressions import Checked, Element, Expression, loads_of, postorder, substitute, where, with_parts
from polysched.model.index import ONE, TRUE, Index, all_of, equal, index
from polysched.model.state import State
from polysched.model.statements import Assign, Statement, read_of
from polysched.model.tree import Leaf, Loop, Mark, Node, Place, replaced, sequence, statement_names, transform
from polysched.passes.declaration import Outcome, declare
from polysched.passes.rewrites.shared.builder import Builder, in_bounds
from polysched.passes.site import Offers, Site
from polysched.polyhedra.names import escape, unescape
from polysched.polyhedra.sets import IN, OUT, graph, maps_of

# Values that are computed again for each instance.
MOST_CALLS = 32


def _offers(at: Site) -> Offers:
    if not at.around:
        yield at.offer(at.name)


@declare(_offers, makes={"copy": "d_pivot0.0"})
def snapshot(state: State, loop: str) -> Outcome:
    """Let each iteration of `loop` read the slices that the loop's value picks, its pivots, from before the iteration.

        for k                                   column[0, :] = d[:, 0]
          for i                         ->      for k
            for j                                 for i
              d[i, j] += d[i, k]                    for j
                                                      d[i, j] += column[k % 2, i], doubled if j > k
                                                      column[(k + 1) % 2, i] = d[i, j], if j == k + 1

    Where a read saw a write of its own iteration, it computes that value again from the copies. Legal if the loop is
    outermost, one assignment in it writes each such array, and it has written every pivot in the iteration before.
    """
    after = _Snapshots(state, state.loop(loop)).applied()
    return Outcome(after, {"copy": [name for name in after.loops if name not in state.loops]})


def overwrites_pivots(state: State, loop: Loop) -> bool:
    """Whether an iteration's sweep over an array writes elements of a pivot that several of its instances read."""
    try:
        found = _Snapshots(state, loop)
    except IllegalSchedule:
        return False
    for reader, element in found.pivots():
        array = state.arrays[element.array]
        read = touch(reader, read_of(element), array).relation
        if read.apply_range(read.reverse()).equate(IN, 0, OUT, 0).is_single_valued():
            continue
        for writer in (one for one in found.writers[array.name] if not found.slices(one, one.accesses[-1].element)):
            pairs = read.apply_range(touch(writer, writer.accesses[-1], array).relation.reverse())
            if occurs(state, pairs.equate(IN, 0, OUT, 0)):
                return True
    return False


@dataclass(frozen=True)
class _Slice:
    """The elements of an array whose subscript along `axis` is the loop's iterator plus `offset`."""

    array: str
    axis: int
    offset: Index


class _Snapshots:
    """The loop runs through the first iterator of each of its statements, from `first` by `step`."""

    def __init__(self, state: State, loop: Loop) -> None:
        self.state, self.loop = state, loop
        self.statements = {name: state.statements[name] for name in statement_names(loop)}
        places = state.places_under(loop)
        plain = not any(isinstance(node, Mark) for node in loop.contents.nodes)
        if places[0].loops[0] is not loop or loop.contents.bindings != {None} or not plain or len(loop.dims) > 1:
            raise IllegalSchedule(f"needs an outermost loop with nothing bound or staged in it, unlike {loop.name}")
        self.writers: dict[str, list[Statement]] = {}
        values = set()
        for name, statement in self.statements.items():
            if not isinstance(statement.body, Assign) or len(state.places_of(name)) > 1 or not statement.iterators:
                raise IllegalSchedule(f"needs assignments that each lie in one place, unlike {name}")
            if shared := [a.array for a in statement.accesses if state.arrays[a.array].overlap is not None]:
                raise IllegalSchedule(f"cannot follow {shared[0]}, which overlaps another argument", array=shared[0])
            self.writers.setdefault(statement.body.target.array, []).append(statement)
            value = from_function(loop.dims[0][name], statement.iterators)
            values.add(value.substitute({statement.iterators[0]: index("@")}))
        value, (span,) = values.pop(), loop_spans(state, loop)
        slope = value.slope("@")
        if values or slope not in (ONE, -ONE) or span.stride != 1 or value.variables - {"@", *state.sizes.names}:
            raise IllegalSchedule(f"needs a loop that takes the first iterator in steps of one, unlike {loop.name}")
        assert slope is not None
        self.step = slope.constant
        self.first = (span.first - value.substitute({"@": 0})) * self.step
        self.builder, self.buffers, self.calls = Builder(state), dict[_Slice, Array](), 0

    def pivots(self) -> Iterator[tuple[Statement, Element]]:
        """The reads of a slice by statements that do not write only that slice."""
        for statement in self.statements.values():
            for element in (a.element for a in statement.accesses if a.element and not a.writes):
                if self._is_pivot(statement, element):
                    yield statement, element

    def applied(self) -> State:
        builder = self.builder
        for old in self.statements.values():
            new = {}
            for element in (element for reader, element in self.pivots() if reader is old):
                self.calls = 0
                new[element] = self._value_read(old, old.domain, old, tuple(map(index, old.iterators)), element)
            assert isinstance(old.body, Assign)
            builder.change(old.name, body=Assign(old.body.target, with_parts(old.body.value, new)))
        if not self.buffers:
            raise IllegalSchedule(f"has nothing to do: no statement in {self.loop.name} reads a pivot that it changes")
        starts, fills = [], dict[Node, list[Node]]()
        for part in self.buffers:
            (place,) = self.state.places_of(self.writers[part.array][0].name)
            fills.setdefault(place.leaf, []).append(self._fill(place, part))
            starts.append(self._start(part))
        # Each instance of a fill runs right after the same instance of its writer.
        loop = transform(self.loop, lambda node: sequence([node, *fills[node]]) if node in fills else node)
        tree = replaced(self.state.tree, self.loop, sequence([*starts, loop]))
        return builder.finish(tree, recomputed=set(self.statements))

    def _is_pivot(self, statement: Statement, element: Element) -> bool:
        return bool(self.slices(statement, element)) and not self.slices(statement, statement.accesses[-1].element)

    def slices(self, statement: Statement, element: Element | None) -> list[_Slice]:
        """The slices that an element lies in, if the loop writes its array."""
        if element is None or element.array not in self.writers:
            return []
        time = index(statement.iterators[0])
        offsets = (s - time if isinstance(s, Index) else time for s in element.subscripts)
        sizes = set(self.state.sizes.names)
        return [_Slice(element.array, n, offset) for n, offset in enumerate(offsets) if offset.variables <= sizes]

    def _value_read(
        self, consumer: Statement, active: isl.Set, reader: Statement, point: tuple[Index, ...], element: Element
    ) -> Expression:
        """What `reader` gets from `element` at `point`, which is a function of the `active` instances of `consumer`.

        That is what some write of the same iteration has computed, or else what was there when the iteration began.
        """
        state, values = self.state, dict(zip(reader.iterators, point, strict=True))
        moved = substitute(element, values)
        subscripts = [s for s in moved.indices if s.is_affine]
        if len(subscripts) < len(moved.subscripts) or moved.guard != TRUE:
            raise IllegalSchedule(f"cannot tell which part of {element.array} {reader.name} reads", array=element.array)
        self._check_bounds(consumer, moved.array, subscripts)
        if element.array not in self.writers:
            return moved
        sources, exact = last_writers(state, reader, read_of(element))
        origin = graph(active, map(consumer.function, point)).set_tuple_name(OUT, escape(reader.name))
        cases = []
        for relation in maps_of(sources):
            if writer := self.statements.get(unescape(relation.get_tuple_name(OUT) or "")):
                pairs = state.sizes.given(origin.apply_range(relation).equate(IN, 0, OUT, 0))
                if not pairs.is_empty():
                    computed = self._recomputed(consumer, pairs, writer, subscripts, exact)
                    cases.append((pairs.domain().coalesce(), computed))
                    active = active.subtract(pairs.domain())
        value = cases.pop()[1] if cases and not occurs(state, active) else self._from_copy(consumer, active, moved)
        for instances, computed in cases:
            holds = from_set(instances, consumer.iterators, state.sizes.given(origin.domain()))
            value = where(holds, computed, value)
        return value

    def _recomputed(
        self, consumer: Statement, pairs: isl.Map, writer: Statement, subscripts: list[Index], exact: bool
    ) -> Expression:
        """The value that `writer` gives to the element. `pairs` is `{ consumer -> writer }`."""
        assert isinstance(writer.body, Assign)
        target, value = writer.body.target, writer.body.value
        known = {
            mine.atom: at for mine, at in zip(target.subscripts, subscripts, strict=True) if isinstance(mine, Index)
        }
        known[writer.iterators[0]] = index(consumer.iterators[0])
        point = tuple(known.get(iterator, index(0)) for iterator in writer.iterators)
        solved = graph(pairs.domain(), map(consumer.function, point)).set_tuple_name(OUT, escape(writer.name))
        self.calls += 1
        checks = any(isinstance(node, Checked) for node in postorder([value]))
        if not exact or not pairs.is_subset(solved) or checks or self.calls > MOST_CALLS:
            raise IllegalSchedule(f"cannot compute again what {writer.name} gives {consumer.name}", array=target.array)
        reads = {read: self._value_read(consumer, pairs.domain(), writer, point, read) for read in loads_of(value)}
        return with_parts(value, reads, dict(zip(writer.iterators, point, strict=True)))

    def _from_copy(self, consumer: Statement, active: isl.Set, element: Element) -> Element:
        """The element's place in a copy, after checking that the iteration before puts it there."""
        array, slices = self.state.arrays[element.array], self.slices(consumer, element)
        if not slices or len(self.writers[array.name]) > 1:
            raise IllegalSchedule(f"needs pivots of {array.name}, and one statement that writes it", array=array.name)
        part = next((one for one in slices if one in self.buffers), slices[0])
        (writer,), time = self.writers[array.name], index(consumer.iterators[0])
        write = touch(writer, writer.accesses[-1], array)
        later = active.subtract(to_set(equal(time, self.first), consumer.name, consumer.iterators))
        needed = graph(later, map(consumer.function, [time - self.step, *element.indices])).range()
        written = graph(writer.domain, [writer.function(index(writer.iterators[0]))])
        written = written.flat_range_product(write.relation.reset_tuple_id(OUT))
        if not write.exact or not written.is_injective() or occurs(self.state, needed.subtract(written.range())):
            reason = f"needs {writer.name} to write each pivot of {array.name} once in the iteration before it is read"
            raise IllegalSchedule(reason, array=array.name)
        if part not in self.buffers:
            shape = self.builder.shape(extent for n, extent in enumerate(array.shape) if n != part.axis)
            self.buffers[part] = self.builder.array(f"{array.name}_pivot{part.axis}", array.dtype, [index(2), *shape])
        return self._in_buffer(part, time, element.indices)

    def _in_buffer(self, part: _Slice, time: Index, subscripts: list[Index], guard: Index = TRUE) -> Element:
        buffer = self.buffers[part]
        others = (subscript for n, subscript in enumerate(subscripts) if n != part.axis)
        return Element(buffer.dtype, buffer.name, (time % 2, *others), guard)

    def _fill(self, place: Place, part: _Slice) -> Leaf:
        """The statement at `place` writes the next iteration's slice. This one puts each such element in the copy."""
        writer = self.statements[place.leaf.statement]
        assert isinstance(writer.body, Assign)
        target, following = writer.body.target, index(writer.iterators[0]) + self.step
        guard = all_of(target.guard, equal(target.indices[part.axis], following + part.offset))
        body = Assign(self._in_buffer(part, following, target.indices, guard), target)
        return self.builder.beside(place, f"keep_{self.buffers[part].name}", body)

    def _start(self, part: _Slice) -> Node:
        """The nest that makes the copy for the first iteration."""
        array, buffer = self.state.arrays[part.array], self.buffers[part]
        axes = self.builder.axes(buffer)[:-1]
        subscripts = list(map(index, axes))
        subscripts.insert(part.axis, self.first + part.offset)
        body = Assign(self._in_buffer(part, self.first, subscripts), Element(array.dtype, array.name, (*subscripts,)))
        points = to_set(in_bounds(array, subscripts), None, axes)
        return self.builder.nest_over(axes, self.builder.statement(f"start_{buffer.name}", axes, points, body))

    def _check_bounds(self, consumer: Statement, array: str, subscripts: list[Index]) -> None:
        """Both sides of a choice are evaluated, so a read must be safe even where its value is not used."""
        inside = to_set(in_bounds(self.state.arrays[array], subscripts), consumer.name, consumer.iterators)
        if occurs(self.state, consumer.domain.subtract(inside)):
            raise IllegalSchedule(f"would let {consumer.name} read outside {array}", array=array)
