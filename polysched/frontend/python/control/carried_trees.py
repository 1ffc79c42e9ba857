"""Containers that a loop carries. Each leaf that changes is carried as a variable of its own.

    state = step(state)         state = State(state_u, dt); state = step(state); state_u = state.u
    totals["n"] += x[i]         totals["n"] = totals_n; totals["n"] += x[i]; totals_n = totals["n"]

Which leaves change is found by trial: the body is traced, and again for as long as it changes one that is not carried.
The others stay what they are, so a size in a tree is still a size. A value that may be None or unassigned is a
container too, of that value and a flag.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from polysched.arguments.trees import built, entries, leaf_word, refill
from polysched.errors import Unsupported
from polysched.frontend.limits import MAX_ITERATIONS
from polysched.frontend.python.control.variables import CallFrame, PartlyAssigned, Peel, Retrace, resolved
from polysched.frontend.tracing.conversions import tensor
from polysched.frontend.tracing.iteration_spaces import IterationSpace
from polysched.frontend.tracing.optional import OrNone
from polysched.frontend.tracing.queries import is_same_constant, is_same_value
from polysched.frontend.tracing.tracers import Size, Tensor
from polysched.model.signature import Container
from polysched.polyhedra.names import fresh

# A loop that is no longer is unrolled, as is one of up to `MAX_ITERATIONS` that only carries what Python can compute.
_LONGEST_UNROLLED = 8
_Maybe = OrNone | PartlyAssigned


class MoreLeaves(Retrace):
    """The body has changed leaves that were not carried. They are now."""


@dataclass
class _Node:
    """A part of a tree that changes: a leaf, which is carried as `name`, or a container with parts that do."""

    name: str
    initial: Any
    children: dict[int, "_Node"] = field(default_factory=dict)
    is_leaf: bool = True
    last: Any = None  # The container at the end of the body.

    def nodes(self) -> Iterator["_Node"]:
        yield self
        for child in self.children.values():
            yield from child.nodes()


class CarriedTrees:
    """For one `loop`. Of the `variables`, which it assigns and which may be read, it takes those that are trees."""

    def __init__(self, loop: object, frame: CallFrame, space: IterationSpace, variables: Iterable[str]) -> None:
        self._loop, self._frame, self._count = loop, frame, space.count
        self._owned, self._outer = space.recorder.ownership, space.recorder.facts.scope
        self._recorder = space.recorder
        self._is_long = not space.count.is_constant or space.count.constant > _LONGEST_UNROLLED
        given = {name: frame.variables.get(name) for name in variables}
        self.variables = {name: value for name, value in given.items() if self._is_long and self._opened(value)}
        self._rebound: dict[str, _Node] = {}
        # The containers that change in place, by their `id`, each with its entries that do.
        self._changed: dict[int, tuple[Any, dict[Any, _Node]]] = {}
        self._taken = {*frame.locals, *frame.variables}
        self._has_data = self._has_grown = False

    def _opened(self, value: Any) -> Any:
        if isinstance(value, _Maybe):
            return Container(type(value), ("value", "when")), [value.value, value.when]
        return self._owned.opened(value)

    def _nodes(self) -> list[_Node]:
        roots = [*self._rebound.values(), *(node for _, nodes in self._changed.values() for node in nodes.values())]
        return [node for root in roots for node in root.nodes()]

    @property
    def leaves(self) -> dict[str, Any]:
        """The variables that stand for leaves, with their values before the loop."""
        return {node.name: node.initial for node in self._nodes() if node.is_leaf}

    @property
    def is_used(self) -> bool:
        return bool(self.variables or self._changed)

    @contextmanager
    def peeled(self) -> Iterator[None]:
        """Around an iteration that is traced by itself, and so has nothing to carry."""
        if not self._is_long:
            yield
            return
        with self._owned.lending(self._outer):
            yield

    @contextmanager
    def iteration(self) -> Iterator[None]:
        """Around the body. It gets trees of the variables that stand for leaves, and gives those their values."""
        if not self._is_long:
            yield
            return
        with self._owned.lending(self._outer) as loan:
            for container, _ in self._changed.values():
                self._owned.borrow(container)
            initial = {key: before for key, (_, before) in loan.borrowed.items()}
            self._store()
            starts = {name: self._frame.variables[name] for name in self.variables}
            first = {key: entries(container) or {} for key, (container, _) in loan.borrowed.items()}
            yield
            self._has_grown = False
            for name, value in self.variables.items():
                end = _in_form_of(starts[name], self._frame.variables[name])
                self._follow(self._rebound, name, name, value, starts[name], end)
            for key, (container, before) in loan.borrowed.items():
                self._follow_entries(container, initial.get(key, before), first.get(key, before))
        if self._has_grown:
            raise MoreLeaves

    def _follow_entries(self, container: Any, initial: dict[Any, Any], start: dict[Any, Any]) -> None:
        names = (name for name, value in self._frame.variables.items() if value is container)
        name, end = next(names, type(container).__name__.lower()), entries(container) or {}
        if list(end) != list(start):
            raise Peel(self._loop, name)
        _, nodes = self._changed.setdefault(id(container), (container, {}))
        for position, key in enumerate(start):
            self._follow(nodes, key, f"{name}_{leaf_word(key, position)}", initial[key], start[key], end[key])

    def _follow(self, nodes: dict[Any, _Node], key: Any, name: str, initial: Any, start: Any, end: Any) -> None:
        """Give the leaves under `key` their next values, and add any that has changed without being carried."""
        initial, start, end = map(self._owned.unwrap, (initial, start, end))
        if key not in nodes:
            if _is_unchanged(start, end):
                return
            self._has_grown, is_leaf = True, self._opened(initial) is None
            self._taken.add(name := fresh(name, self._taken, "_") if is_leaf else name)
            nodes[key] = _Node(name, initial, is_leaf=is_leaf)
        if (node := nodes[key]).is_leaf:
            self._has_data |= isinstance(end, Tensor)
            self._frame.assign(node.name, end)
            return
        trees = [found for value in (initial, start, end) if (found := self._opened(value))]
        if len(trees) < 3 or len({(container, len(items)) for container, items in trees}) > 1:
            raise Peel(self._loop, node.name)
        node.last, keys = end, trees[0][0].keys
        for position, items in enumerate(zip(*(items for _, items in trees), strict=True)):
            word = leaf_word(keys[position] if keys else position, position)
            self._follow(node.children, position, f"{node.name}_{word}", *items)

    def _store(self, is_last: bool = False) -> None:
        """Put the present values of the leaves into the trees."""
        for name, value in self.variables.items():
            self._frame.variables[name] = self._value(self._rebound[name], is_last) if name in self._rebound else value
        for container, nodes in self._changed.values():
            self._owned.remember(container)
            values = {key: self._value(node, is_last) for key, node in nodes.items()}
            refill(container, (entries(container) or {}) | values)

    def _value(self, node: _Node, is_last: bool) -> Any:
        if node.is_leaf:
            return resolved(self._frame.variables[node.name])
        container, items = self._opened(node.initial)
        items = [self._value(node.children[n], is_last) if n in node.children else x for n, x in enumerate(items)]
        if isinstance(node.initial, _Maybe):
            return replace(node.initial, value=items[0], when=tensor(self._recorder, items[1]))
        made = built(container, items)
        if is_last and self._is_new(node):
            return self._owned.own(made)
        if is_last and self._owned.owns(node.initial):
            self._owned.seal(node.initial)  # In Python the two may be one object.
        return self._owned.seal(made)

    def _is_new(self, node: _Node) -> bool:
        """Whether the loop is sure to leave a container there that it has made, and that is nowhere else."""
        scope = self._owned.scope_of(node.last)
        is_made_inside = scope is not None and len(scope.loops) > len(self._outer.loops)
        return self._count.is_constant and is_made_inside and sum(each.last is node.last for each in self._nodes()) == 1

    def finish(self) -> None:
        """Give the trees the values that their leaves have after the loop."""
        nodes = self._nodes()
        if any(id(node.initial) in self._changed for node in nodes):
            raise Unsupported("a container that a loop both changes and replaces", hint="Do only one of the two.")
        if nodes and not self._has_data and self._count.is_constant and self._count.constant <= MAX_ITERATIONS:
            raise Unsupported("a container of constants that changes in it")
        self._store(is_last=True)
        for name in self.leaves:
            del self._frame.variables[name]


def _in_form_of(start: Any, end: Any) -> Any:
    """What a variable holds at the end of the body, with a flag if it had one at the start."""
    if not isinstance(start, _Maybe):
        return resolved(end)
    if isinstance(end, type(start)):
        return end
    is_missing = end is None and isinstance(start, OrNone)
    return replace(start, value=start.value if is_missing else resolved(end), when=not is_missing)


def _is_unchanged(start: Any, end: Any) -> bool:
    if isinstance(start, Size) and isinstance(end, Size):
        return (start.value, start.boolean) == (end.value, end.boolean)
    return is_same_value(start, end) or (isinstance(start, int | float | str) and is_same_constant(start, end))
