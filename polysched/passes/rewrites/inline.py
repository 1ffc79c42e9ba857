"""Compute a value where it is read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import islpy as isl

from polysched.analysis.accesses import touch
from polysched.analysis.dependences import last_writers, occurs
from polysched.analysis.value_flow import GATHERED, gathered_point, solved_point, writer_point
from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.affine import from_set
from polysched.model.expressions import (
    Checked,
    Element,
    Expression,
    constant,
    loads_of,
    postorder,
    rewrite,
    variables_of,
    where,
)
from polysched.model.index import TRUE, Index, all_of, index
from polysched.model.rewrite import Rewrite
from polysched.model.state import State
from polysched.model.statements import Assign, Statement, read_of
from polysched.model.tree import restricted, statement_names
from polysched.passes import arguments
from polysched.passes.declaration import declare
from polysched.passes.site import Offers, Site
from polysched.polyhedra.names import unescape
from polysched.polyhedra.sets import OUT, maps_of, union

# Stencils of stencils multiply; past this the kernel would take minutes to compile.
MOST_CALLS = 20_000


@dataclass(frozen=True)
class Recomputation:
    """A statement's value at `point`, an expression for each of its iterators, needed wherever `guard` holds."""

    statement: str
    point: tuple[Index, ...]
    guard: Index = TRUE

    def then(self, inner: Recomputation, iterators: tuple[str, ...]) -> Recomputation:
        """`inner`, which is in terms of this statement's `iterators`, in the terms that this call is in."""
        values = dict(zip(iterators, self.point, strict=True))
        point = tuple(value.substitute(values) for value in inner.point)
        return Recomputation(inner.statement, point, all_of(self.guard, inner.guard.substitute(values)))


def _offers(at: Site) -> Offers:
    for array in at.produced:
        yield at.offer(array)


@declare(_offers)
def inline(state: State, *producers: str) -> State:
    """Replace the reads of the named arrays, or of what the named statements write, by the expression written.

        for i: t[i] = x[i] + 1
        for i: y[i] = t[i]*t[i + 1]     ->      for i: y[i] = (x[i] + 1)*(x[i + 1] + 1)

    A temporary goes, with its statements; an array that the caller sees is still written. Legal if each read gets its
    value from one statement, or from later ones that overwrite a part such as a diagonal, and nothing that they read
    has been overwritten by then. Data may decide one subscript of a read, if the expression only uses that as one too.
    """
    arrays = {array_named(state, name) for name in arguments.names(producers, "the arrays")}
    inliner = Inliner(state, arrays, gathers=True)
    gone = {name for name in arrays if state.arrays[name].role == "temporary"}
    dropped = {writer.name for name in gone for writer, _ in state.writes[name] if isinstance(writer.body, Assign)}
    kept = {name: statement for name, statement in state.statements.items() if name not in dropped}
    statements = {name: inliner.inlined(statement) for name, statement in kept.items()}
    return state.rewritten(
        Rewrite(recomputed={case.statement for cases in inliner.producers.values() for case in cases}),
        arrays={name: array for name, array in state.arrays.items() if name not in gone},
        statements=statements,
        tree=restricted(state.tree, lambda leaf: leaf.instances if leaf.statement in kept else None),
    )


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
    """Expands the reads of `arrays`. Nothing here recurses, so a chain of producers may be of any length.

    With `gathers`, the point of a read such as `t[i, label[i]]` has the variable `GATHERED` for the label.
    """

    def __init__(self, state: State, arrays: Collection[str], gathers: bool = False) -> None:
        self.state, self.arrays, self.gathers = state, arrays, gathers
        self.producers: dict[tuple[str, Element], list[Recomputation]] = {}

    def producer(self, reader: Statement, element: Element) -> Recomputation:
        """The instance that wrote what `element` reads, in terms of the reader's iterators."""
        first, *patches = self.cases(reader, element)
        if patches:
            raise _needs_one_writer(reader, element)
        return first

    def cases(self, reader: Statement, element: Element) -> list[Recomputation]:
        """The same, and after it the instances that have overwritten that one's value where their guards hold."""
        key = reader.name, element
        if key not in self.producers:
            self.producers[key] = self._cases(reader, element)
        return self.producers[key]

    def reads(self, statement: Statement) -> Iterator[Element]:
        """The statement's reads of the arrays being inlined."""
        for access in statement.accesses:
            if access.array in self.arrays and not access.writes:
                if access.element is None or not isinstance(statement.body, Assign):
                    raise IllegalSchedule(f"cannot inline {access.array} into opaque C", array=access.array)
                yield access.element

    def calls(self, statement: Statement) -> list[Recomputation]:
        """Every evaluation of a producer that `statement` comes to make, each after those that it needs."""
        root = Recomputation(statement.name, tuple(map(index, statement.iterators)))
        order: list[Recomputation] = []
        seen: set[Recomputation] = set()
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
                stack += [(call, True), *((inner, False) for cases in self._inner(call).values() for inner in cases)]
        return order[:-1]

    def inlined(self, statement: Statement) -> Statement:
        values: dict[Recomputation, Expression] = {}
        for call in self.calls(statement):
            body = self.state.statements[call.statement].body
            assert isinstance(body, Assign)
            values[call] = self._evaluated(body.value, call, values)
        if not values:
            return statement
        assert isinstance(statement.body, Assign)
        root = Recomputation(statement.name, tuple(map(index, statement.iterators)))
        target = statement.body.target.rebuilt(lambda child: self._evaluated(child, root, values))
        return replace(statement, body=Assign(target, self._evaluated(statement.body.value, root, values)))

    def _inner(self, call: Recomputation) -> dict[Element, list[Recomputation]]:
        statement = self.state.statements[call.statement]
        return {e: [call.then(x, statement.iterators) for x in self.cases(statement, e)] for e in self.reads(statement)}

    def _evaluated(self, root: Expression, call: Recomputation, values: dict[Recomputation, Expression]) -> Expression:
        """An expression of the called statement at the call's point, with the values of the calls that it makes."""
        point = dict(zip(self.state.statements[call.statement].iterators, call.point, strict=True))
        new: dict[Expression, Expression] = {}
        for element, (first, *patches) in self._inner(call).items():
            value = values[first]
            if element.children:
                value = self._gathered(value, element, call)
            if patches and any(isinstance(node, Checked) for node in postorder([value])):
                raise IllegalSchedule(
                    f"cannot inline {first.statement}, which checks its data, where it is overwritten"
                )
            for patch in patches:
                value = where(patch.guard, values[patch], value)
            new[element] = where(element.guard.substitute(point), value, constant(0, element.dtype))
        for node in postorder([root], new.__contains__):
            if isinstance(node, Checked) and call.guard != TRUE:
                raise IllegalSchedule(f"cannot inline {call.statement}, which checks its data, into a guarded read")
            new[node] = _guarded(node.rebuilt(new.__getitem__, lambda value: value.substitute(point)), call.guard)
        return new[root]

    def _gathered(self, value: Expression, read: Element, call: Recomputation) -> Expression:
        """`value` with the subscript that data decides in `read` put in for `GATHERED`."""
        (data,), iterators = read.children, self.state.statements[call.statement].iterators
        is_direct = call.point == tuple(map(index, iterators)) and call.guard == TRUE
        if not is_direct or not takes_data(value) or any(load.array in self.arrays for load in loads_of(data)):
            raise IllegalSchedule(f"cannot compute {read.array} at a subscript from data", array=read.array)

        def put(node: Expression) -> Expression:
            if not isinstance(node, Element):
                return node
            return replace(node, subscripts=tuple(data if at == index(GATHERED) else at for at in node.subscripts))

        return rewrite(value, put)

    def _cases(self, reader: Statement, element: Element) -> list[Recomputation]:
        state, access = self.state, read_of(element)
        sources = [m for m in maps_of(last_writers(state, reader, access)[0]) if occurs(state, m.domain())]
        if len(sources) > 1 and reader.name not in map(_writer_of, sources):
            return self._patched(reader, element, sources)
        return [self._producer(reader, element, sources)]

    def _patched(self, reader: Statement, element: Element, sources: list[isl.Map]) -> list[Recomputation]:
        """The first writer has an instance for every read, so its expression needs no guard, and stays whole."""
        state, array = self.state, self.state.arrays[element.array]
        by_name = {_writer_of(source): source for source in sources}
        first, *others = writers = [state.statements[name] for name in statement_names(state.tree) if name in by_name]
        read = touch(reader, read_of(element), array)
        writes = [touch(writer, writer.accesses[-1], array) for writer in writers]
        is_plain = all(isinstance(x.body, Assign) and x.body.target.array == element.array for x in writers)
        if not is_plain or array.overlap or element.children or not all(found.exact for found in (read, *writes)):
            raise _needs_one_writer(reader, element)
        is_written = not occurs(state, read.relation.domain().subtract(union(x.domain() for x in sources)))
        is_whole = not occurs(state, read.relation.range().subtract(writes[0].relation.range()))
        if not is_written or not is_whole or (point := solved_point(first, element)) is None:
            raise _needs_one_writer(reader, element)

        cases = [Recomputation(first.name, point, element.guard)]
        for writer in others:
            source = by_name[writer.name]
            guard = all_of(element.guard, from_set(source.domain(), reader.iterators, state.sizes.given(reader.domain)))
            cases.append(Recomputation(writer.name, writer_point(reader, element, writer, source), guard))
        return cases

    def _producer(self, reader: Statement, element: Element, sources: list[isl.Map]) -> Recomputation:
        state, access = self.state, read_of(element)
        writer = state.statements[_writer_of(sources[0])] if len(sources) == 1 else None
        if writer is None or not isinstance(writer.body, Assign) or writer.body.target.array != element.array:
            raise _needs_one_writer(reader, element)
        array = state.arrays[element.array]
        read, write = touch(reader, access, array), touch(writer, writer.accesses[-1], array)
        if (self.gathers or not element.children) and write.exact and array.overlap is None:
            if read.exact and not occurs(state, read.relation.domain().subtract(sources[0].domain())):
                return Recomputation(writer.name, writer_point(reader, element, writer, sources[0]), element.guard)
            # A subscript that isl cannot hold may lead anywhere, so the whole array must have been written before.
            whole = read.relation.apply_range(write.relation.reverse())
            covered = not occurs(state, read.relation.range().subtract(write.relation.range()))
            point = (gathered_point if element.children else solved_point)(writer, element)
            if point is not None and covered and not occurs(state, whole.subtract(sources[0]).domain()):
                return Recomputation(writer.name, point, element.guard)
        raise IllegalSchedule(
            f"cannot tell which instance of {writer.name} gives {reader.name} what it reads of {element.array}",
            array=element.array,
        )


def takes_data(value: Expression) -> bool:
    """Whether `GATHERED` is in `value`, and only as a whole subscript of plain elements, where data may stand."""
    using = [node for node in postorder([value]) if not node.children and GATHERED in variables_of(node)]
    within = (at for load in loads_of(value) if load.children for at in (*load.indices, load.guard))
    return bool(using) and all(map(_is_at_gathered, using)) and all(GATHERED not in at.variables for at in within)


def _is_at_gathered(node: Expression) -> bool:
    if not isinstance(node, Element) or node.guard != TRUE:
        return False
    return [at for at in node.indices if GATHERED in at.variables] == [index(GATHERED)]


def _writer_of(source: isl.Map) -> str:
    return unescape(source.get_tuple_name(OUT) or "")


def _needs_one_writer(reader: Statement, element: Element) -> IllegalSchedule:
    reason = f"needs one assignment that gives {reader.name} all that it reads of {element.array}"
    return IllegalSchedule(reason, array=element.array)


def _guarded(node: Expression, guard: Index) -> Expression:
    if not isinstance(node, Element) or guard == TRUE:
        return node
    return Element(node.dtype, node.array, node.subscripts, all_of(guard, node.guard))
