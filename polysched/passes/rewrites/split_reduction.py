"""Cut a reduction or a scan into chunks that do not wait for one another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import islpy as isl

from polysched.analysis.accumulation import (
    accumulation,
    accumulators,
    marked,
    scatters,
    subscripts_in_loops,
    target_variables,
    unmarked,
)
from polysched.analysis.dependences import edges, occurs
from polysched.analysis.folds import Update, converted, update_of
from polysched.analysis.liveness import users
from polysched.analysis.spans import outer_names
from polysched.errors import IllegalSchedule
from polysched.model.affine import to_set
from polysched.model.arithmetic.accumulators import unbounded
from polysched.model.arrays import Array, dense_strides
from polysched.model.dtypes import DType
from polysched.model.expressions import Element, Expression, rewrite
from polysched.model.index import Index, index
from polysched.model.marks import Reduce
from polysched.model.rewrite import Algebra, AnySizes, Associative, Origin, Rewrite, Wider
from polysched.model.state import State
from polysched.model.statements import Assign, Statement
from polysched.model.tree import (
    Loop,
    Mark,
    Node,
    Place,
    loops,
    nest,
    replaced,
    sequence,
    statement_names,
    transform,
)
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.loops.split import cut
from polysched.passes.rewrites.shared.derived import (
    Frame,
    copied_values,
    copy_of,
    in_bounds,
    leaf_of,
    loops_along,
    origin_of,
    with_iterator,
    with_leading,
    with_values,
)
from polysched.passes.site import Site
from polysched.passes.step import Step
from polysched.polyhedra.names import fresh
from polysched.polyhedra.sets import IN, OUT, SET, coordinate, graph, plus


def _offers(at: Site) -> Iterator[Step]:
    yield Step("split_reduction", at.name, at.factor(256))


@declare(_offers, per_loop="size", makes={"chunk": "j.chunk", "terms": "j", "fold": "j.chunk#2"})
def split_reduction(state: State, loop: str, size: int) -> Outcome:
    """Give each `size` iterations of `loop` an accumulator of their own, and fold those afterwards.

        for j                   for j.chunk
          s += x[j]     ->        s_partial[j.chunk] = 0
                                  for j: s_partial[j.chunk] += x[size*j.chunk + j]
                                for j.chunk#2: s += s_partial[j.chunk#2]

    The chunks may then go to different blocks. A scan computes its terms twice: once for the chunks' totals, and
    again after a scan of those. Where data chooses the element, as in a histogram, each chunk has a whole array of
    partial results. Always legal where there is an accumulator, but floating-point sums round differently.

    The partial results of a product of floats have no limit to their range. Those of a running sum have twice its
    precision, so that it does not fall where one chunk ends and the next begins. With `fastmath` both are plain.
    """
    old = state.loop(loop)
    if any(inner.binding or inner.vector for inner in loops(old)):
        raise IllegalSchedule(f"needs a nest with no bound loop, unlike {loop}")
    if not (arrays := accumulators(state, old)) and not scatters(state, old):
        raise IllegalSchedule(f"needs an element that every iteration of {loop} updates, and there is none")
    around = [
        node for node, _ in state.places_under(old)[0].path if isinstance(node, Mark) and old in node.contents.nodes
    ]
    if any(mark.label == Reduce(array) and unmarked(mark)[1] is not old for mark in around for array in arrays):
        raise IllegalSchedule(f"needs the outermost loop of the reduction, unlike {loop}")
    chunk = arguments.new_name(state, None, f"{loop}.chunk")
    state = cut(state, loop, arguments.whole(size, "size", 1), chunk, loop, from_first=True)
    if any(len(state.places_of(name)) > 1 for name in statement_names(state.loop(chunk))):
        raise IllegalSchedule(f"needs each statement of {loop} in one place", detail="Split off tails afterwards.")
    state = with_iterator(state, state.loop(chunk))
    splitter = _Splitter(state, state.loop(chunk))
    for place, update in scatters(state, splitter.chunk).items():
        with splitter.regrouping(place, update):
            splitter.add_scatter(place, update)
    # Scans come last, since they redirect their readers, and the update of another accumulator may be one.
    for found in sorted(
        (accumulation(state, splitter.chunk, array) for array in arrays), key=lambda a: bool(a.readers)
    ):
        for place, update in found.updates.items():
            with splitter.regrouping(place, update):
                if found.readers:
                    splitter.add_scan(place, update, found.readers)
                else:
                    splitter.add_reduction(place, update)
    after = splitter.result()
    added = [name for name in after.loops if name not in state.loops]
    return Outcome(after, {"chunk": [chunk], "terms": [loop], "fold": added})


class _Splitter:
    """Gathers the nodes that go `ahead` of the chunks' loop, at the `start` of its body, and `behind` it."""

    def __init__(self, state: State, chunk: Loop) -> None:
        self.state, self.chunk = state, chunk
        self.outer = state.places_under(chunk)[0].loops_above(chunk)
        self.position = len(outer_names(self.outer))
        self.arrays, self.statements, self.names = dict(state.arrays), dict(state.statements), set(state.loops)
        self.values: dict[str, dict[str, list[isl.PwAff]]] = {}
        self.ahead, self.start, self.behind = list[Node](), list[Node](), list[Node]()
        self.successors: dict[str, dict[str, str]] = {}
        self.products: dict[str, list[tuple[Sequence[Loop], list[Index | None], Array]]] = {}
        self.origins: dict[str, list[Origin]] = {}
        self.assumes: list[Algebra] = [AnySizes()]

    @contextmanager
    def regrouping(self, place: Place, update: Update) -> Iterator[None]:
        """Tell the verifier that the statements and the arrays made in the block take part in the update's fold."""
        statements, arrays = set(self.statements), dict(self.arrays)
        yield
        folding = {place.leaf.statement, *(self.statements.keys() - statements)}
        holding = {name for name, array in self.arrays.items() if array != arrays.get(name)}
        self.assumes += [Associative(update.operator.name, folding), Wider(update.target.dtype, holding)]

    def add_reduction(self, place: Place, update: Update) -> None:
        update = self._for_chunks(update)
        moving = target_variables(self.state, place, update)
        kept = [loop for loop in place.loops[len(self.outer) + 2 :] if not moving.isdisjoint(outer_names([loop]))]
        frame = self._frame(place, update, kept)
        partial = self._array(frame.array(f"{update.target.array}_partial", update.operator.dtype, self.position))
        own = frame.element(self._in_order(frame, update, partial), place)
        self._redirect(place, update, update.operator.into(own, update.term))
        self.start.append(
            self._nest(kept, self._new(frame, "start", Assign(frame.element(partial), update.operator.neutral)))
        )
        total = unbounded(frame.element(partial)) if update.is_out_of_order else frame.element(partial)
        fold = update.operator.into(_element(frame, update.target), total)
        self.behind.append(self._nest([*kept, self.chunk], self._new(frame, "finish", fold)))

    def add_scatter(self, place: Place, update: Update) -> None:
        update = self._for_chunks(update)
        frame, target = self._frame(place, update, []), update.target
        array, operator = self.state.arrays[target.array], update.operator
        # Along the other axes, the loops around choose the element.
        steady, subscripts = {*outer_names(self.outer), *self.state.sizes.names}, _element(frame, target).subscripts
        found = subscripts_in_loops(self.state, place, target.subscripts)
        free = [n for n, at in enumerate(found) if at is None or not at.variables <= steady]
        shape, strides = (tuple(values[n] for n in free) for values in (array.shape, array.strides))
        bins = replace(array, dtype=operator.dtype, shape=shape, strides=strides)
        chunks, axes = frame.array(f"{array.name}_partial", operator.dtype), frame.axes(bins)
        partial = self._array(with_leading(self.state, bins, chunks.name, chunks.shape))
        points = frame.points.flat_product(to_set(in_bounds(bins, [*map(index, axes)]), None, axes))
        along = dict(zip(free, map(index, axes), strict=True))
        each = Element(array.dtype, array.name, tuple(along.get(n, at) for n, at in enumerate(subscripts)))

        def part(element: Element, at: Place | None = None) -> Element:
            chosen = (element.subscripts[n] for n in free)
            return Element(partial.dtype, partial.name, (*frame.element(chunks, at).subscripts, *chosen))

        own = replace(part(target, place), array=self._in_order(frame, update, partial).name)
        self._redirect(place, update, operator.into(own, update.term))
        start = self._new(frame, "start", Assign(part(each), operator.neutral), points, axes)
        self.start.append(self._nest(loops_along(bins, axes), start))
        finish = self._new(frame, "finish", operator.into(each, part(each)), points, axes)
        self.behind.append(self._nest([*loops_along(bins, axes), self.chunk], finish))

    def add_scan(self, place: Place, update: Update, readers: list[Place]) -> None:
        plain, update = update.operator, update if self.state.fastmath else update.widened()
        state, name, operator, target = self.state, place.leaf.statement, update.operator, update.target
        dtype = target.dtype if operator == plain else operator.dtype
        read = {state.arrays[a.array].storage for a in state.statements[name].accesses} - {target.array}
        inside = place.loops[len(self.outer) :]
        if len(loops(self.chunk)) > 2 or any(self._feeds(storage, place) for storage in sorted(read)):
            raise IllegalSchedule(f"needs a scan whose terms can be computed ahead of its loop, unlike {name}")
        frame = Frame(state, place, [*self.outer, self.chunk])
        if not state.sizes.given(_later(frame.points)).is_subset(_moved(frame.points, frame.spans[-1].stride)):
            raise IllegalSchedule(f"needs a scan with a term in each chunk, unlike {name}", detail="Use larger chunks.")
        partial = self._array(frame.array(f"{target.array}_partial", operator.dtype, self.position))
        shape = (*partial.shape[:-1], partial.shape[-1] + 1)
        starts = self._array(Array(f"{target.array}_starts", dtype, shape, dense_strides(shape), "temporary"))

        total = copy_of(state.statements[name], fresh(f"{name}_total", self.statements, "_"))
        total = replace(total, body=operator.into(frame.element(partial, place), update.term))
        self.statements[total.name], self.values[total.name] = total, copied_values(place, total.name)
        self.origins[total.name] = [origin_of(state.statements[name])]
        start = self._new(frame, "start", Assign(frame.element(partial), operator.neutral))
        terms = marked([partial.name], self._nest(inside[1:], leaf_of(total)))
        self.ahead.append(self._nest([self.chunk], sequence([start, terms])))

        in_place = dtype == target.dtype or self._may_retype(target.array)
        self._scan_totals(frame, update, partial, starts, in_place)
        self._redirect(place, update, operator.into(frame.element(starts, place), update.term))
        for reader in readers:
            old = self.statements[reader.leaf.statement]
            self.statements[old.name] = _reading(old, target.array, frame.element(starts, reader))
        if in_place and dtype != target.dtype:
            self._retype(target.array, dtype)

    def result(self) -> State:
        """The marks over the old loop go inside the chunks, and speak of the chunks' accumulators."""
        above = [node for node, _ in self.state.places_under(self.chunk)[0].path if unmarked(node)[1] is self.chunk]
        marks = unmarked(above[0])[0]

        def renamed(node: Node) -> Node:
            if not (isinstance(node, Mark) and isinstance(node.label, Reduce) and node.label.array in self.successors):
                return node
            new = self.successors[node.label.array]
            return marked([*dict.fromkeys(new[name] for name in statement_names(node) if name in new)], node.child)

        body = self.chunk.child
        for mark in reversed(marks):
            body = Mark(mark.label, body)
        chunks = replace(self.chunk, child=sequence([*self.start, transform(body, renamed)]))
        tree = replaced(self.state.tree, above[0], sequence([*self.ahead, chunks, *self.behind]))
        tree, rewrite = with_values(tree, self.values), Rewrite(self.origins, assumes=self.assumes)
        return self.state.rewritten(rewrite, arrays=self.arrays, statements=self.statements, tree=tree)

    def _for_chunks(self, update: Update) -> Update:
        return update.widened() if update.operator.keeps_order(self.state.fastmath) else update

    def _keeps_order(self, update: Update) -> bool:
        return update.keeps_order(self.state.fastmath)

    def _frame(self, place: Place, update: Update, kept: list[Loop]) -> Frame:
        """The iterations that have a partial result. A product has one wherever any of its statements has a factor."""
        loops, others = [*self.outer, self.chunk, *kept], []
        for other in self.state.places_under(loops[-1]) if self._keeps_order(update) else ():
            body = self.state.statements[other.leaf.statement].body
            if isinstance(body, Assign) and body.target.array == update.target.array and other is not place:
                is_same = self._element_at(other, body.target) == self._element_at(place, update.target)
                others += [other] if is_same and all(loop in other.loops for loop in loops) else []
        return Frame(self.state, place, loops, others)

    def _element_at(self, place: Place, target: Element) -> list[Index | None]:
        return subscripts_in_loops(self.state, place, target.subscripts)

    def _in_order(self, frame: Frame, update: Update, partial: Array) -> Array:
        """The statements of one product share the first one's partial results, so that their factors stay in order."""
        if not self._keeps_order(update):
            return partial
        array, element = update.target.array, self._element_at(frame.place, update.target)
        for around, known, first in self.products.setdefault(array, []):
            if (around, known) == (frame.loops, element):
                return first
            gaps = (a - b for a, b in zip(element, known, strict=True) if a is not None and b is not None)
            if not any(gap.is_constant and gap.constant for gap in gaps):
                raise IllegalSchedule(f"needs the same loops for all the factors of {array}", array=array)
        self.products[array].append((frame.loops, element, partial))
        return partial

    def _scan_totals(self, frame: Frame, update: Update, partial: Array, starts: Array, in_place: bool) -> None:
        """Find where each chunk `starts`. The totals add up in the accumulator if `in_place`, and else beside it."""
        operator, own, here = update.operator, _element(frame, update.target), frame.element(starts)
        *others, last = here.subscripts
        assert isinstance(last, Index)
        before, after = list[Node](), list[Node]()
        if in_place:
            running = replace(own, dtype=starts.dtype)
            first: Expression = running
            reached: Expression = running
        else:
            around = Frame(self.state, frame.place, self.outer)
            running = around.element(self._array(around.array(f"{own.array}_running", starts.dtype)))
            first = converted(own, starts.dtype)
            reached = operator(first, running)
            before.append(self._new(around, "clear", Assign(running, operator.neutral)))
            after.append(self._new(around, "store", Assign(own, converted(reached, own.dtype))))
        seed = self._new(frame, "seed", Assign(here, first), frame.points.subtract(_later(frame.points)))
        fold = self._new(frame, "finish", operator.into(running, frame.element(partial)))
        note = self._new(frame, "note", Assign(replace(here, subscripts=(*others, last + 1)), reached))
        self.ahead += [*before, seed, self._nest([self.chunk], sequence([fold, note])), *after]

    def _may_retype(self, array: str) -> bool:
        """Whether it is a temporary that no other loop folds into, and that no C code uses."""
        inside = statement_names(self.chunk)
        names = (place.leaf.statement for place in users(self.state, array))
        bodies = [self.statements[name].body for name in names if name not in inside]
        is_plain = all(isinstance(body, Assign) and not _updates(body, array) for body in bodies)
        return is_plain and self.arrays[array].role == "temporary"

    def _retype(self, array: str, dtype: DType) -> None:
        """The other statements convert what they read of `array`, and what they write to it."""

        def change(node: Expression) -> Expression:
            is_own = isinstance(node, Element) and node.array == array
            return converted(replace(node, dtype=dtype), node.dtype) if is_own else node

        self.arrays[array] = replace(self.arrays[array], dtype=dtype)
        for place in users(self.state, array):
            old = self.statements[place.leaf.statement]
            assert isinstance(old.body, Assign)
            target = old.body.target.rebuilt(lambda child: rewrite(child, change), lambda same: same)
            assert isinstance(target, Element)
            target = replace(target, dtype=dtype) if target.array == array else target
            value = converted(rewrite(old.body.value, change), target.dtype)
            self.statements[old.name] = replace(old, body=Assign(target, value))

    def _feeds(self, storage: str, update: Place) -> bool:
        """Whether the loop may write a term before the update reads it."""
        links = edges(self.state, self.state.places_under(self.chunk), storage)
        flows = (edge for edge in links if edge.dependence.kind == "flow" and edge.sink is update)
        return any(occurs(self.state, edge.within(self.outer)) for edge in flows)

    def _array(self, array: Array) -> Array:
        array = replace(array, name=fresh(array.name, self.arrays, "_"))
        self.arrays[array.name] = array
        return array

    def _redirect(self, place: Place, update: Update, body: Assign) -> None:
        name = place.leaf.statement
        self.statements[name] = replace(self.statements[name], body=body)
        self.successors.setdefault(update.target.array, {})[name] = body.target.array

    def _new(
        self, frame: Frame, purpose: str, body: Assign, points: isl.Set | None = None, axes: Sequence[str] = ()
    ) -> Node:
        name = fresh(f"{frame.place.leaf.statement}_{purpose}", self.statements, "_")
        statement: Statement = frame.statement(name, body, points, axes)
        if purpose == "finish":
            statement = replace(statement, run=self.statements[frame.place.leaf.statement].run)
        self.statements[name], self.values[name] = statement, frame.values(statement)
        return leaf_of(statement)

    def _nest(self, models: Sequence[Loop], body: Node) -> Node:
        """Loops like `models`, under new names, around new statements."""
        fresh_loops = []
        for model in models:
            self.names.add(name := fresh(model.name.partition("#")[0], self.names))
            fresh_loops.append(Loop(name, model.dims, body))
            for statement in statement_names(body):
                self.values[statement][name] = self.values[statement][model.name]
        return nest(fresh_loops, body)


def _element(frame: Frame, target: Element) -> Element:
    moved = frame.moved(target)
    assert isinstance(moved, Element)
    return moved


def _reading(statement: Statement, array: str, new: Element) -> Statement:
    return statement.with_elements(lambda old: converted(new, old.dtype) if old.array == array else old)


def _updates(body: Assign, array: str) -> bool:
    return body.target.array == array and update_of(body) is not None


def _moved(points: isl.Set, distance: int) -> isl.Set:
    """The points, further along the last coordinate."""
    last = points.dim(SET) - 1
    values = [plus(coordinate(points.get_space(), n), distance * (n == last)) for n in range(last + 1)]
    return graph(points, values).range()


def _later(points: isl.Set) -> isl.Set:
    """The points that follow another along the last coordinate."""
    last = points.dim(SET) - 1
    pairs = isl.Map.from_domain_and_range(points, points).order_lt(IN, last, OUT, last)
    for n in range(last):
        pairs = pairs.equate(IN, n, OUT, n)
    return pairs.range()
