"""From the record of a trace to named arrays and statements under a tree in source order."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import groupby
from typing import NamedTuple

import islpy as isl

from polysched.frontend.hoisting import hoisted
from polysched.frontend.inlining import expand, inlined_definitions, live_operations
from polysched.frontend.limits import check_limit
from polysched.frontend.sharing import overlap_refusals
from polysched.frontend.static_domains import StaticDomains
from polysched.frontend.tracing.facts import Scope, SourceLoop
from polysched.frontend.tracing.recorder import Operation, Recorder, Shape, TensorStorage, axes, by_axis
from polysched.model import tree
from polysched.model.affine import to_set
from polysched.model.arrays import Array, dense_strides
from polysched.model.expressions import Element, Expression, loads_of, substitute, where
from polysched.model.index import ZERO, Atom, Call, Index, all_of, at_least, equal, index, less, negation
from polysched.model.statements import Assign, Statement
from polysched.polyhedra.names import escape, fresh


@dataclass(frozen=True, eq=False)
class _Level:
    """A loop before it has its unique name. Statements that share the loop share this."""

    name: str
    step: int = 1


class _Placed(NamedTuple):
    statement: Statement
    levels: tuple[_Level, ...]


class _Names:
    """Hands out `name`, then `name#2`, `name#3` and so on."""

    def __init__(self, *taken: str) -> None:
        self.counts = Counter(taken)

    def __call__(self, name: str) -> str:
        self.counts[name] += 1
        return name if self.counts[name] == 1 else f"{name}#{self.counts[name]}"


class Assembly:
    def __init__(
        self, recorder: Recorder, arguments: Mapping[str, Array], returned: list[str], taken: list[str]
    ) -> None:
        self.recorder, self.facts = recorder, recorder.facts
        self.arrays = dict(arguments)
        self.memory = {name: array.storage for name, array in arguments.items()}
        self.names = {name: name for name in arguments}
        self.statements: dict[str, Statement] = {}
        self._array_name = _Names(*taken)
        self._placed: list[_Placed] = []
        self._levels: dict[SourceLoop, _Level] = {}
        self._domains: dict[tuple[Scope, Shape, tuple[str, ...]], isl.Set | None] = {}
        results = [key for key in dict.fromkeys(returned) if key not in arguments]
        operations, live = live_operations(recorder, results, self.memory)
        for refusal in overlap_refusals(recorder, live, self.memory):
            raise refusal
        operations = hoisted(recorder, operations, self.memory)
        self.definitions = inlined_definitions(operations, recorder.storage, results, self.memory)
        check_limit(
            "statements in all", sum(operation.target.array not in self.definitions for operation in operations)
        )
        self.static = StaticDomains(recorder, operations, results, self._declare)
        for number, key in enumerate(results):
            self._declare(recorder.storage[key], "out" if len(results) == 1 else f"out{number}", result=True)
        previous: tuple[_Level, ...] = ()
        for operation in operations:
            if operation.target.array not in self.definitions:
                previous = self._add(operation, previous)
        self.tree = self._subtree(self._placed, 0, _Names())

    def _declare(self, storage: TensorStorage, default: str = "tmp", result: bool = False) -> str:
        if storage.key not in self.names:
            name = self.names[storage.key] = self._array_name(storage.name or default)
            shape = self.static.capacity(storage)
            strides = dense_strides([self.facts.polynomial(extent) for extent in shape], storage.order)
            self.static.storage[name] = storage
            self.arrays[name] = Array(name, storage.dtype, shape, strides, "result" if result else "temporary")
        return self.names[storage.key]

    def _add(self, operation: Operation, previous: tuple[_Level, ...]) -> tuple[_Level, ...]:
        """Make the statement of an operation, and return the loops over its axes."""
        scope, extents = operation.scope, operation.extents
        kept = len(extents) if operation.shared is None else operation.shared
        taken = {*self.facts.sizes.names, *scope.iterators}
        iterators = tuple(fresh(f"i{n}" if n < kept else f"r{n - kept}", taken, "_") for n in range(len(extents)))
        if (domain := self._domain(scope, extents, iterators)) is None:
            return ()
        change = _renamer(iterators, tuple(map(self.facts.polynomial, extents)))
        target, *parts = expand(operation, self.definitions, self._named, change)
        assert isinstance(target, Element)
        if extents and operation.kind in ("store", "rebind"):
            detach = partial(self._through_temporary, operation, domain, iterators, target)
            parts = [detach(part) for part in parts]
            subscripts = tuple(s if isinstance(s, Index) else detach(s) for s in target.subscripts)
            target = Element(target.dtype, target.array, subscripts)
        value = parts[0] if len(parts) == 1 else where(parts[1], parts[0], target)
        names = (f"{target.array}.{n if n < kept else f'r{n - kept}'}" for n in range(len(extents)))
        levels = tuple(map(_Level, names))
        if operation.shared is not None:
            levels = previous[:kept] + levels[kept:]
        self._place(operation, iterators, domain, Assign(target, value), levels)
        return levels

    def _named(self, node: Expression) -> Expression:
        if not isinstance(node, Element):
            return node
        return Element(node.dtype, self._declare(self.recorder.storage[node.array]), node.subscripts, node.guard)

    def _domain(self, scope: Scope, extents: Shape, iterators: tuple[str, ...]) -> isl.Set | None:
        """None if it is empty for all sizes."""
        if (key := (scope, extents, iterators)) not in self._domains:
            inside = all_of(*scope.conditions, *_within(iterators, extents))
            domain = to_set(inside, None, scope.iterators + iterators).coalesce()
            self._domains[key] = None if domain.params().is_disjoint(self.facts.sizes.context) else domain
        return self._domains[key]

    def _through_temporary(
        self, operation: Operation, domain: isl.Set, iterators: tuple[str, ...], target: Element, part: Expression
    ) -> Expression:
        """`part`, or a temporary that holds it if one point of the statement writes what another reads for it."""
        memory = self.arrays[target.array].storage
        loads = [load for load in loads_of(part) if self.arrays[load.array].storage == memory]
        if not any(self._conflicts(operation, iterators, target, load) for load in loads):
            return part
        storage = self.recorder.allocate(part.dtype, operation.extents)
        storage.scope = operation.scope
        held = Element(part.dtype, self._declare(storage), tuple(map(index, iterators)))
        levels = tuple(_Level(f"{held.array}.{n}") for n in range(len(iterators)))
        definition = replace(operation, kind="define", target=storage.whole)
        self._place(definition, iterators, domain, Assign(held, part), levels)
        return held

    def _conflicts(self, operation: Operation, iterators: tuple[str, ...], target: Element, load: Element) -> bool:
        if load.array != target.array:
            return True
        scattered = any(not isinstance(s, Index) and _moves(s, iterators) for s in target.subscripts)
        if load.subscripts == target.subscripts and not scattered:
            return False
        others = tuple(f"{name}'" for name in iterators)
        moved = {name: index(other) for name, other in zip(iterators, others, strict=True)}
        same = []
        for a, b in zip(target.subscripts, load.subscripts, strict=True):
            if isinstance(a, Index) and isinstance(b, Index) and a.is_affine and b.is_affine:
                same.append(equal(a.substitute(moved), b))
        apart = negation(all_of(*(equal(index(name), other) for name, other in moved.items())))
        inside = [*_within(iterators, operation.extents), *_within(others, operation.extents)]
        guards = [load.guard] if load.guard.is_affine else []
        clash = all_of(*operation.scope.conditions, *inside, *guards, *same, apart)
        pairs = to_set(clash, None, operation.scope.iterators + iterators + others)
        return not pairs.params().is_disjoint(self.facts.sizes.context)

    def _place(
        self, source: Operation, iterators: tuple[str, ...], domain: isl.Set, body: Assign, levels: tuple[_Level, ...]
    ) -> None:
        scope, run = source.scope, source.run
        if self.facts.data_sizes or self.static.touches_nothing(body):
            conditions = [*scope.conditions, *_within(iterators, source.extents)]
            conditions, body = self.static.statement(source, iterators, conditions, body)
            domain = to_set(all_of(*conditions), None, scope.iterators + iterators).coalesce()
            changes_nothing = body.value is body.target and not body.target.children
            if changes_nothing or domain.params().is_disjoint(self.facts.sizes.context):
                return
        name = f"S{len(self.statements)}"
        statement = Statement(name, scope.iterators + iterators, domain.set_tuple_name(escape(name)), body, run)
        outer = tuple(self._levels.setdefault(loop, _Level(loop.name, loop.step)) for loop in scope.loops)
        self.statements[name] = statement
        self._placed.append(_Placed(statement, outer + levels))

    def _subtree(self, placed: list[_Placed], depth: int, loop_name: _Names) -> tree.Node:
        nodes: list[tree.Node] = []
        for level, members in groupby(placed, lambda item: item.levels[depth] if depth < len(item.levels) else None):
            group = list(members)
            statements = [item.statement for item in group]
            if level is None:
                nodes += [tree.Leaf(statement.name, statement.domain) for statement in statements]
                continue
            sign = 1 if level.step > 0 else -1
            values = {s.name: s.function(index(s.iterators[depth]) * sign // abs(level.step)) for s in statements}
            nodes.append(tree.Loop(loop_name(level.name), (values,), self._subtree(group, depth + 1, loop_name)))
        return tree.sequence(nodes)


def _within(iterators: tuple[str, ...], extents: Shape) -> list[Index]:
    pairs = zip(map(index, iterators), extents, strict=True)
    return [limit for at, extent in pairs for limit in (at_least(at, 0), less(at, extent))]


def _moves(subscript: Expression, iterators: tuple[str, ...]) -> bool:
    """Whether a subscript that depends on data may differ between the points of its statement."""
    return substitute(subscript, dict.fromkeys(iterators, ZERO)) is not subscript


@lru_cache(maxsize=256)
def _renamer(iterators: tuple[str, ...], extents: Shape) -> Callable[[Index], Index]:
    """Statements of one shape mostly have the same subscripts, so they share what it has worked out."""
    limits = dict(zip(axes(len(extents)), extents, strict=True))
    return lru_cache(maxsize=256)(partial(_in_iterators, by_axis(list(map(index, iterators))), limits))


def _in_iterators(iterators: Mapping[str, Index], limits: Mapping[Index, Index], value: Index) -> Index:
    """`value` in the statement's own iterators. Reshaping there and back leaves `j // n` and `j % n`, where j < n."""

    def simpler(atom: Atom) -> Index | None:
        match atom:
            case Call("div" | "mod", (dividend, divisor)) if limits.get(dividend) == divisor:
                return ZERO if atom.operator == "div" else dividend
        return None

    return (value.rewrite(simpler) if any(value.calls()) else value).substitute(iterators)
