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
from polysched.analysis.spans import keeping, outer_names
from polysched.errors import IllegalSchedule
from polysched.lower.exits import refuse_if_endless
from polysched.model.affine import from_function, set_space, to_set
from polysched.model.arithmetic.accumulators import unbounded
from polysched.model.arrays import Array
from polysched.model.dtypes import DType
from polysched.model.expressions import Element, Expression
from polysched.model.index import Index, equal, index, minimum
from polysched.model.marks import Reduce
from polysched.model.rewrite import Algebra, AnySizes, Associative, Wider
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import (
    Leaf,
    Loop,
    Mark,
    Node,
    Place,
    loops,
    path_to,
    replaced,
    sequence,
    statement_names,
    transform,
)
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.loops.split import cut
from polysched.passes.rewrites.shared.builder import Builder, Iterations, in_bounds
from polysched.passes.site import Offers, Site
from polysched.polyhedra.names import escape
from polysched.polyhedra.sets import constant_bounds, following, shifted


def _offers(at: Site) -> Offers:
    yield at.offer(at.name, at.factor(256))


@declare(_offers, per_loop="size", makes={"chunk": "j.chunk", "terms": "j", "fold": "j.chunk#2"})
def split_reduction(state: State, loop: str, size: int, *, in_order: bool = False) -> Outcome:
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
    A scan `in_order` takes a chunk's terms in turn and from zero both times, and adds the chunk's start to each result.
    A chunk then ends with the very bits from which the next one starts.
    """
    old = state.loop(loop)
    arguments.check_unbound(old)
    if not (arrays := accumulators(state, old)) and not scatters(state, old):
        raise IllegalSchedule(f"needs an element that every iteration of {loop} updates, and there is none")
    refuse_if_endless(state, old, "its chunks cannot be counted")
    around = [node for node, _ in path_to(state.tree, old) if isinstance(node, Mark)]
    if any(mark.label == Reduce(array) and unmarked(mark)[1] is not old for mark in around for array in arrays):
        raise IllegalSchedule(f"needs the outermost loop of the reduction, unlike {loop}")
    chunk = arguments.new_name(state, None, f"{loop}.chunk")
    state = cut(state, loop, arguments.whole(size, "size", 1), chunk, loop, from_first=True)
    if any(len(state.places_of(name)) > 1 for name in statement_names(state.loop(chunk))):
        raise IllegalSchedule(f"needs each statement of {loop} in one place", detail="Split off tails afterwards.")
    state = _with_iterator(state, state.loop(chunk))
    splitter = _Splitter(state, state.loop(chunk), size)
    for place, update in scatters(state, splitter.chunk).items():
        with splitter.regrouping(place, update):
            splitter.add_scatter(place, update)
    # Scans come last, since they redirect their readers, and the update of another accumulator may be one.
    accumulations = [accumulation(state, splitter.chunk, array) for array in arrays]
    for found in sorted(accumulations, key=lambda found: bool(found.readers)):
        for place, update in found.updates.items():
            with splitter.regrouping(place, update):
                if found.readers:
                    splitter.add_scan(place, update, found.readers, bool(in_order))
                else:
                    splitter.add_reduction(place, update)
    after = splitter.result()
    added = [name for name in after.loops if name not in state.loops]
    return Outcome(after, {"chunk": [chunk], "terms": [loop], "fold": added})


def _with_iterator(state: State, loop: Loop) -> State:
    """The state with a last iterator in each statement under `loop`, which is that loop's value.

    A subscript can then name the loop itself, and need not divide to find it.
    """
    builder, leaves = Builder(state), dict[Node, Node]()
    for place in state.places_under(loop):
        old = state.statements[place.leaf.statement]
        iterators = (*old.iterators, *builder.iterators([loop], old.iterators))
        points = isl.Map.from_pw_aff(loop.dims[0][old.name]).intersect_domain(old.domain).wrap().flatten()
        domain = isl.Set.universe(set_space(old.name, iterators)).intersect(points.set_tuple_name(escape(old.name)))
        new = replace(old, iterators=iterators, domain=domain)
        values = {loop.name: [new.function(index(iterators[-1]))]}
        for other in (other for other in place.loops if other is not loop):
            values[other.name] = [new.function(from_function(dim, old.iterators)) for dim in place.values([other])]
        leaves[place.leaf] = builder.put(new, values)
    return builder.finish(transform(state.tree, lambda node: leaves.get(node, node)))


class _Splitter:
    """Gathers the nodes that go `ahead` of the chunks' loop, at the `start` of its body, and `behind` it."""

    def __init__(self, state: State, chunk: Loop, size: int) -> None:
        self.state, self.chunk, self.builder = state, chunk, Builder(state)
        self.outer = state.places_under(chunk)[0].loops_above(chunk)
        self.position = len(outer_names(self.outer))
        self.ahead, self.start, self.behind = list[Node](), list[Node](), list[Node]()
        # What runs right after an old statement.
        self.following: dict[str, Leaf] = {}
        # For each old accumulator, the array that each of its statements updates now.
        self.successors: dict[str, dict[str, str]] = {}
        # For each array of ordered products: the loops, the element and the partial results of each product.
        self.products: dict[str, list[tuple[Sequence[Loop], list[Index | None], Array]]] = {}
        self.assumes: list[Algebra] = [AnySizes(least=2 * size + 1)]

    @contextmanager
    def regrouping(self, place: Place, update: Update) -> Iterator[None]:
        """Tell the verifier that the statements and the arrays made in the block take part in the update's fold."""
        statements, arrays = set(self.builder.statements), dict(self.builder.arrays)
        yield
        folding = {place.leaf.statement, *(self.builder.statements.keys() - statements)}
        holding = {name for name, array in self.builder.arrays.items() if array != arrays.get(name)}
        self.assumes += [Associative(update.operator.name, folding), Wider(update.target.dtype, holding)]

    def add_reduction(self, place: Place, update: Update) -> None:
        """Each chunk has a partial result for each iteration of the inner loops that choose the element."""
        update = self._for_chunks(update)
        moving = target_variables(self.state, place, update)
        kept = [loop for loop in place.loops[len(self.outer) + 2 :] if not moving.isdisjoint(outer_names([loop]))]
        chunks = self._chunks(place, update, kept)
        partial = chunks.array(f"{update.target.array}_partial", update.operator.dtype, self.position)
        own = chunks.element(self._in_order(chunks, update, partial), place)
        self._redirect(place, update, update.operator.into(own, update.term))
        start = chunks.statement("start", Assign(chunks.element(partial), update.operator.neutral))
        self.start.append(self.builder.nest_like(kept, start))
        total = unbounded(chunks.element(partial)) if update.is_out_of_order else chunks.element(partial)
        fold = update.operator.into(chunks.moved(update.target), total)
        self.behind.append(self.builder.nest_like([*kept, self.chunk], self._finish(chunks, fold)))

    def add_scatter(self, place: Place, update: Update) -> None:
        """Each chunk has its own `bins`: the axes of the array along which data, or an inner loop, chooses."""
        update = self._for_chunks(update)
        chunks, target = self._chunks(place, update, []), update.target
        array, operator = self.state.arrays[target.array], update.operator
        steady, subscripts = {*outer_names(self.outer), *self.state.sizes.names}, chunks.moved(target).subscripts
        found = subscripts_in_loops(self.state, place, target.subscripts)
        free = [n for n, at in enumerate(found) if at is None or not at.variables <= steady]
        shape, strides = (tuple(values[n] for n in free) for values in (array.shape, array.strides))
        bins = replace(array, dtype=operator.dtype, shape=shape, strides=strides)
        axes = self.builder.axes(bins, chunks.iterators)
        room = replace(bins, shape=tuple(self._where_run(chunks, extent) for extent in shape))
        partial = self.builder.array_like(f"{array.name}_partial", room, chunks.shape)
        points = chunks.points.flat_product(to_set(in_bounds(bins, [*map(index, axes)]), None, axes))
        along = dict(zip(free, map(index, axes), strict=True))
        each = Element(array.dtype, array.name, tuple(along.get(n, at) for n, at in enumerate(subscripts)))

        def part(element: Element, at: Place | None = None) -> Element:
            chosen = (element.subscripts[n] for n in free)
            return Element(partial.dtype, partial.name, (*chunks.element(partial, at).subscripts, *chosen))

        own = replace(part(target, place), array=self._in_order(chunks, update, partial).name)
        self._redirect(place, update, operator.into(own, update.term))
        order = [axes[n] for n in bins.memory_order]
        start = chunks.statement("start", Assign(part(each), operator.neutral), points, axes)
        self.start.append(self.builder.nest_over(order, start))
        finish = self._finish(chunks, operator.into(each, part(each)), points, axes)
        self.behind.append(self.builder.nest_over(order, self.builder.nest_like([self.chunk], finish)))

    def add_scan(self, place: Place, update: Update, readers: list[Place], in_order: bool) -> None:
        """First each chunk's total, then a scan of those, and then the old loop from where each chunk `starts`."""
        plain, update = update.operator, update if self.state.fastmath else update.widened()
        state, name, operator, target = self.state, place.leaf.statement, update.operator, update.target
        dtype = target.dtype if operator == plain else operator.dtype
        read = {state.arrays[a.array].storage for a in state.statements[name].accesses} - {target.array}
        inside = place.loops[len(self.outer) :]
        if len(loops(self.chunk)) > 2 or any(self._feeds(storage, place) for storage in sorted(read)):
            raise IllegalSchedule(f"needs a scan whose terms can be computed ahead of its loop, unlike {name}")
        chunks = Iterations(self.builder, place, [*self.outer, self.chunk])
        to_next = [0] * self.position + [chunks.spans[-1].stride]
        if not state.sizes.given(_all_but_first(chunks.points)).is_subset(shifted(chunks.points, to_next)):
            raise IllegalSchedule(f"needs a scan with a term in each chunk, unlike {name}", detail="Use larger chunks.")
        partial = chunks.array(f"{target.array}_partial", operator.dtype, self.position)
        starts = self.builder.array(f"{target.array}_starts", dtype, [*partial.shape[:-1], partial.shape[-1] + 1])

        total = self.builder.beside(place, f"{name}_total", operator.into(chunks.element(partial, place), update.term))
        self.builder.stands_for(total, state.statements[name])
        start = chunks.statement("start", Assign(chunks.element(partial), operator.neutral))
        terms = marked([] if in_order else [partial.name], self.builder.nest_like(inside[1:], total))
        self.ahead.append(self.builder.nest_like([self.chunk], sequence([start, terms])))

        in_place = dtype == target.dtype or self._may_retype(target.array)
        self._scan_totals(chunks, update, partial, starts, in_place)
        running = reached = starts
        if in_order:
            running, reached = (chunks.array(f"{target.array}_{x}", dtype, self.position) for x in ("within", "now"))
            self.start.append(chunks.statement("clear", Assign(chunks.element(running), operator.neutral)))
            whole = operator(chunks.element(starts, place), chunks.element(running, place))
            self.following[name] = self.builder.beside(
                place, f"{name}_now", Assign(chunks.element(reached, place), whole)
            )
        self._redirect(place, update, operator.into(chunks.element(running, place), update.term))
        for reader in readers:
            self._read_instead(reader.leaf.statement, target.array, chunks.element(reached, reader))
        if in_place and dtype != target.dtype:
            self._retype(target.array, dtype)

    def result(self) -> State:
        """The marks over the old loop go inside the chunks, and speak of the chunks' accumulators."""
        top = next(node for node, _ in self.state.places_under(self.chunk)[0].path if unmarked(node)[1] is self.chunk)

        def renamed(node: Node) -> Node:
            if isinstance(node, Leaf) and node.statement in self.following:
                return sequence([node, self.following[node.statement]])
            if not (isinstance(node, Mark) and isinstance(node.label, Reduce) and node.label.array in self.successors):
                return node
            new = self.successors[node.label.array]
            return marked([*dict.fromkeys(new[name] for name in statement_names(node) if name in new)], node.child)

        body = replaced(top, self.chunk, self.chunk.child)
        loop = replace(self.chunk, child=sequence([*self.start, transform(body, renamed)]))
        tree = replaced(self.state.tree, top, sequence([*self.ahead, loop, *self.behind]))
        return self.builder.finish(tree, assumes=self.assumes)

    def _where_run(self, chunks: Iterations, extent: Index) -> Index:
        """`extent`, but no more than it is at any sizes for which the chunks run, as after a `branch`."""
        if extent.is_constant or not extent.is_affine:
            return extent
        values = to_set(equal(index("@"), extent), None, ["@"])
        _, most = constant_bounds(keeping(values.intersect_params(chunks.points.params()), ()))
        _, always = constant_bounds(keeping(self.state.sizes.given(values), ()))
        return extent if most is None or (always is not None and always <= most) else minimum(extent, most)

    def _for_chunks(self, update: Update) -> Update:
        return update.widened() if update.operator.keeps_order(self.state.fastmath) else update

    def _chunks(self, place: Place, update: Update, kept: list[Loop]) -> Iterations:
        """The iterations that have a partial result. A product has one wherever any of its statements has a factor."""
        loops, others = [*self.outer, self.chunk, *kept], []
        for other in self.state.places_under(loops[-1]) if update.keeps_order(self.state.fastmath) else ():
            body = self.state.statements[other.leaf.statement].body
            if isinstance(body, Assign) and body.target.array == update.target.array and other is not place:
                is_same = self._element_at(other, body.target) == self._element_at(place, update.target)
                if is_same and all(loop in other.loops for loop in loops):
                    others.append(other)
        return Iterations(self.builder, place, loops, others)

    def _element_at(self, place: Place, target: Element) -> list[Index | None]:
        return subscripts_in_loops(self.state, place, target.subscripts)

    def _in_order(self, chunks: Iterations, update: Update, partial: Array) -> Array:
        """The statements of one product share the first one's partial results, so that their factors stay in order."""
        if not update.keeps_order(self.state.fastmath):
            return partial
        array, element = update.target.array, self._element_at(chunks.place, update.target)
        for around, known, first in self.products.setdefault(array, []):
            if (around, known) == (chunks.loops, element):
                return first
            gaps = (a - b for a, b in zip(element, known, strict=True) if a is not None and b is not None)
            if not any(gap.is_constant and gap.constant for gap in gaps):
                raise IllegalSchedule(f"needs the same loops for all the factors of {array}", array=array)
        self.products[array].append((chunks.loops, element, partial))
        return partial

    def _scan_totals(self, chunks: Iterations, update: Update, partial: Array, starts: Array, in_place: bool) -> None:
        """Find where each chunk `starts`. The totals add up in the accumulator if `in_place`, and else beside it."""
        operator, own, here = update.operator, chunks.moved(update.target), chunks.element(starts)
        *others, last = here.subscripts
        assert isinstance(last, Index)
        before, after = list[Node](), list[Node]()
        if in_place:
            running = replace(own, dtype=starts.dtype)
            first: Expression = running
            reached: Expression = running
        else:
            around = Iterations(self.builder, chunks.place, self.outer)
            running = around.element(around.array(f"{own.array}_running", starts.dtype))
            first = converted(own, starts.dtype)
            reached = operator(first, running)
            before.append(around.statement("clear", Assign(running, operator.neutral)))
            after.append(around.statement("store", Assign(own, converted(reached, own.dtype))))
        seed = chunks.statement("seed", Assign(here, first), chunks.points.subtract(_all_but_first(chunks.points)))
        fold = self._finish(chunks, operator.into(running, chunks.element(partial)))
        note = chunks.statement("note", Assign(replace(here, subscripts=(*others, last + 1)), reached))
        self.ahead += [*before, seed, self.builder.nest_like([self.chunk], sequence([fold, note])), *after]

    def _may_retype(self, array: str) -> bool:
        """Whether it is a temporary that no other loop folds into, and that no C code uses."""
        inside = statement_names(self.chunk)
        names = (place.leaf.statement for place in users(self.state, array))
        bodies = [self.builder.statements[name].body for name in names if name not in inside]
        is_plain = all(isinstance(body, Assign) and not _updates(body, array) for body in bodies)
        return is_plain and self.builder.arrays[array].role == "temporary"

    def _retype(self, array: str, dtype: DType) -> None:
        """The other statements convert what they read of `array`, and what they write to it."""

        def as_before(read: Element) -> Expression:
            return converted(replace(read, dtype=dtype), read.dtype)

        self.builder.arrays[array] = replace(self.builder.arrays[array], dtype=dtype)
        for place in users(self.state, array):
            body = self.builder.statements[place.leaf.statement].body
            assert isinstance(body, Assign)
            body = body.with_reads(array, as_before)
            target = replace(body.target, dtype=dtype) if body.target.array == array else body.target
            self.builder.change(place.leaf.statement, body=Assign(target, converted(body.value, target.dtype)))

    def _feeds(self, storage: str, update: Place) -> bool:
        """Whether the loop may write a term before the update reads it."""
        links = edges(self.state, self.state.places_under(self.chunk), storage)
        flows = (edge for edge in links if edge.dependence.kind == "flow" and edge.sink is update)
        return any(occurs(self.state, edge.within(self.outer)) for edge in flows)

    def _redirect(self, place: Place, update: Update, body: Assign) -> None:
        name = place.leaf.statement
        self.builder.change(name, body=body)
        self.successors.setdefault(update.target.array, {})[name] = body.target.array

    def _read_instead(self, reader: str, array: str, new: Element) -> None:
        body = self.builder.statements[reader].body
        assert isinstance(body, Assign)
        self.builder.change(reader, body=body.with_reads(array, lambda old: converted(new, old.dtype)))

    def _finish(
        self, chunks: Iterations, body: Assign, points: isl.Set | None = None, axes: Sequence[str] = ()
    ) -> Leaf:
        """The statement that folds the partial results. It is as much a sum of NumPy's as the old one."""
        finish = chunks.statement("finish", body, points, axes)
        return self.builder.change(finish.statement, run=self.state.statements[chunks.place.leaf.statement].run)


def _updates(body: Assign, array: str) -> bool:
    return body.target.array == array and update_of(body) is not None


def _all_but_first(points: isl.Set) -> isl.Set:
    return following(points, points).range()
