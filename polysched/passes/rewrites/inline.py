"""Compute a value where it is read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import islpy as isl

from polysched.analysis.accesses import touch
from polysched.analysis.dependences import last_writers
from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.affine import from_function, to_set
from polysched.model.expressions import (
    Checked,
    Element,
    Expression,
    constant,
    postorder,
    rewrite,
    where,
)
from polysched.model.index import TRUE, Index, all_of, index
from polysched.model.state import State
from polysched.model.statements import Access, Assign, Statement
from polysched.model.tree import parts_of, restricted, statement_names
from polysched.passes import arguments
from polysched.passes.declaration import declare
from polysched.passes.site import Site
from polysched.passes.step import Step
from polysched.passes.values import check_read
from polysched.polyhedra.names import escape, unescape
from polysched.polyhedra.sets import OUT, graph, maps_of


@dataclass(frozen=True)
class Call:
    """A statement's value at `point`, an expression for each of its iterators, needed wherever `guard` holds."""

    statement: str
    point: tuple[Index, ...]
    guard: Index = TRUE

    def then(self, inner: Call, iterators: tuple[str, ...]) -> Call:
        """`inner`, which is in terms of this statement's `iterators`, in the terms that this call is in."""
        values = dict(zip(iterators, self.point, strict=True))
        point = tuple(value.substitute(values) for value in inner.point)
        return Call(inner.statement, point, all_of(self.guard, inner.guard.substitute(values)))


def _offers(at: Site) -> Iterator[Step]:
    for array in at.produced:
        yield Step("inline", array)


@declare(_offers)
def inline(state: State, *producers: str) -> State:
    """Replace the reads of the named arrays, or of what the named statements write, by the expression written.

        for i: t[i] = x[i] + 1
        for i: y[i] = t[i]*t[i + 1]     ->      for i: y[i] = (x[i] + 1)*(x[i + 1] + 1)

    A temporary goes, with its statements; an array that the caller sees is still written. Legal if each read gets its
    value from one statement, and nothing that this statement reads has been overwritten by then.
    """
    arrays = {array_named(state, name) for name in arguments.names(producers, "the arrays")}
    inliner = Inliner(state, arrays)
    gone = {name for name in arrays if state.arrays[name].role == "temporary"}
    kept = {
        name: s
        for name, s in state.statements.items()
        if not (isinstance(s.body, Assign) and s.body.target.array in gone)
    }
    statements = {name: inliner.inlined(statement) for name, statement in kept.items()}
    after = state.rewritten(
        arrays={name: array for name, array in state.arrays.items() if name not in gone},
        statements=statements,
        tree=restricted(state.tree, lambda leaf: leaf.instances if leaf.statement in kept else None),
    )
    for name, statement in kept.items():
        for call in inliner.calls(statement):
            inliner.check(statement, call, after, statements[name])
    return after


def array_named(state: State, name: object) -> str:
    """The array of this name, or the one that the statement of this name assigns to."""
    (name,) = arguments.names([name], "the producer")
    if name in state.arrays:
        if name not in state.written:
            raise IllegalSchedule(f"has nothing to do: no statement writes {name}", array=name)
        return name
    body = state.statements[name].body if name in state.statements else None
    if not isinstance(body, Assign):
        raise ArgumentError(f"there is no array or assignment {name!r}; the arrays are {', '.join(state.arrays)}")
    return body.target.array


class Inliner:
    """Expands the reads of `arrays`. Nothing here recurses, so a chain of producers may be of any length."""

    def __init__(self, state: State, arrays: Collection[str]) -> None:
        self.state, self.arrays = state, arrays
        self.producers: dict[tuple[str, Element], Call] = {}
        self.order = {name: n for n, name in enumerate(statement_names(state.tree))}
        self.nests: dict[str, list[int]] = {}
        for n, nest in enumerate(parts_of(state.tree)):
            for name in statement_names(nest):
                self.nests.setdefault(name, []).append(n)

    def producer(self, reader: Statement, element: Element) -> Call:
        """The instance that wrote what `element` reads, in terms of the reader's iterators."""
        key = reader.name, element
        if key not in self.producers:
            self.producers[key] = self._producer(reader, element)
        return self.producers[key]

    def reads(self, statement: Statement) -> Iterator[Element]:
        """The statement's reads of the arrays being inlined."""
        for access in statement.accesses:
            if access.array in self.arrays and not access.writes:
                if access.element is None or not isinstance(statement.body, Assign):
                    raise IllegalSchedule(f"cannot inline {access.array} into opaque C", array=access.array)
                yield access.element

    def calls(self, statement: Statement) -> list[Call]:
        """Every evaluation of a producer that `statement` comes to make, each after those that it needs."""
        root = Call(statement.name, tuple(map(index, statement.iterators)))
        order: list[Call] = []
        seen: set[Call] = set()
        open_statements = Counter[str]()
        stack = [(root, False)]
        while stack:
            call, finished = stack.pop()
            if finished:
                order.append(call)
                open_statements[call.statement] -= 1
            elif call not in seen:
                if open_statements[call.statement]:
                    raise IllegalSchedule(f"cannot inline {call.statement}, which needs its own earlier values")
                if len(seen) > MOST_CALLS:
                    raise IllegalSchedule(f"would evaluate more than {MOST_CALLS} producers for each {statement.name}")
                seen.add(call)
                open_statements[call.statement] += 1
                stack += [(call, True), *((inner, False) for inner in self._inner(call).values())]
        return order[:-1]

    def inlined(self, statement: Statement) -> Statement:
        values: dict[Call, Expression] = {}
        for call in self.calls(statement):
            body = self.state.statements[call.statement].body
            assert isinstance(body, Assign)
            values[call] = self._evaluated(body.value, call, values)
        if not values:
            return statement
        assert isinstance(statement.body, Assign)
        root = Call(statement.name, tuple(map(index, statement.iterators)))
        target = statement.body.target.rebuilt(lambda child: self._evaluated(child, root, values), lambda i: i)
        assert isinstance(target, Element)
        return replace(statement, body=Assign(target, self._evaluated(statement.body.value, root, values)))

    def check(self, consumer: Statement, call: Call, after: State, reader: Statement) -> None:
        """Raise if the producer's other reads would see other values at the time of `consumer`."""
        producer = self.state.statements[call.statement]
        for access in producer.accesses:
            if access.writes or access.array in self.arrays or not self._may_change(access, producer, consumer):
                continue
            if not all(value.is_affine for value in (*call.point, call.guard)) or access.element is None:
                raise IllegalSchedule(f"cannot prove that {access.array} keeps its values", array=access.array)
            active = consumer.domain.intersect(to_set(call.guard, consumer.name, consumer.iterators))
            origin = graph(active, map(consumer.function, call.point)).set_tuple_name(OUT, escape(producer.name))
            moved = self._moved(access.element, call)
            assert isinstance(moved, Element)
            new = after, reader, Access(access.array, moved, False)
            check_read((self.state, producer, access), new, {consumer.name: origin})

    def _may_change(self, access: Access, producer: Statement, consumer: Statement) -> bool:
        """Whether the array is written by any loop nest from the producer's to the consumer's."""
        first, last = min(self.nests[producer.name]), max(self.nests[consumer.name])
        writes = self.state.writes.get(self.state.arrays[access.array].storage, ())
        return any(first <= n <= last for writer, _ in writes for n in self.nests.get(writer.name, ()))

    def _inner(self, call: Call) -> dict[Element, Call]:
        statement = self.state.statements[call.statement]
        return {e: call.then(self.producer(statement, e), statement.iterators) for e in self.reads(statement)}

    def _evaluated(self, root: Expression, call: Call, values: dict[Call, Expression]) -> Expression:
        """An expression of the called statement at the call's point, with the values of the calls that it makes."""
        point = dict(zip(self.state.statements[call.statement].iterators, call.point, strict=True))
        new: dict[Expression, Expression] = {}
        for element, inner in self._inner(call).items():
            guard = element.guard.substitute(point)
            new[element] = where(guard, values[inner], constant(0, element.dtype))
        for node in postorder([root], new.__contains__):
            if isinstance(node, Checked) and call.guard != TRUE:
                raise IllegalSchedule(f"cannot inline {call.statement}, which checks its data, into a guarded read")
            new[node] = _guarded(node.rebuilt(new.__getitem__, lambda value: value.substitute(point)), call.guard)
        return new[root]

    def _moved(self, element: Element, call: Call) -> Expression:
        point = dict(zip(self.state.statements[call.statement].iterators, call.point, strict=True))
        return rewrite(element, lambda node: _guarded(node, call.guard), lambda value: value.substitute(point))

    def _producer(self, reader: Statement, element: Element) -> Call:
        state, access = self.state, Access(element.array, element, False)
        subscripts = [subscript for subscript in element.subscripts if isinstance(subscript, Index)]
        sources = [m for m in maps_of(last_writers(state, reader, access)[0]) if not _never(state, m.domain())]
        writer = state.statements[unescape(sources[0].get_tuple_name(OUT) or "")] if len(sources) == 1 else None
        if writer is None or not isinstance(writer.body, Assign) or writer.body.target.array != element.array:
            reason = f"needs one assignment that gives {reader.name} all that it reads of {element.array}"
            raise IllegalSchedule(reason, array=element.array)
        array, target = state.arrays[element.array], writer.body.target
        read, write = touch(reader, access, array), touch(writer, writer.accesses[-1], array)
        if len(subscripts) == len(element.subscripts) and write.exact and array.overlap is None:
            if read.exact and _never(state, read.relation.domain().subtract(sources[0].domain())):
                if (point := _solved(writer, target, subscripts)) is None:
                    instance = isl.PwMultiAff.from_map(sources[0])
                    parts = (instance.get_pw_aff(n) for n in range(len(writer.iterators)))
                    point = tuple(from_function(part, reader.iterators) for part in parts)
                return Call(writer.name, point, element.guard)
            # A subscript that isl cannot hold may lead anywhere, so the whole array must have been written before.
            whole = read.relation.apply_range(write.relation.reverse())
            covered = _never(state, read.relation.range().subtract(write.relation.range()))
            point = _solved(writer, target, subscripts)
            if point is not None and covered and _never(state, whole.subtract(sources[0]).domain()):
                return Call(writer.name, point, element.guard)
        raise IllegalSchedule(
            f"cannot tell which instance of {writer.name} gives {reader.name} what it reads of {element.array}",
            array=element.array,
        )


# Stencils of stencils multiply; past this the kernel would take minutes to compile.
MOST_CALLS = 20_000


def _never(state: State, points: isl.Set) -> bool:
    return state.sizes.given(points).is_empty()


def _solved(writer: Statement, target: Element, subscripts: list[Index]) -> tuple[Index, ...] | None:
    """The writer's iterators at an element, if each is one of the target's subscripts."""
    known = {
        mine.atom: theirs for mine, theirs in zip(target.subscripts, subscripts, strict=True) if isinstance(mine, Index)
    }
    return tuple(known[name] for name in writer.iterators) if known.keys() >= set(writer.iterators) else None


def _guarded(node: Expression, guard: Index) -> Expression:
    if not isinstance(node, Element) or guard == TRUE:
        return node
    return Element(node.dtype, node.array, node.subscripts, all_of(guard, node.guard))
