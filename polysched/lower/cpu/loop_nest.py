"""A tree as plain loops with named variables, on which the first lowerings work."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from polysched.analysis.exits import idle_from
from polysched.analysis.spans import in_variables
from polysched.lower.addresses import Memory
from polysched.lower.exits import leave, without_repeated_tests
from polysched.lower.ir import Comment, Node, Run
from polysched.lower.lowered import Item, LoweredKernel, Work, serial_nest, works
from polysched.lower.walk import walk
from polysched.model import tree
from polysched.model.affine import size_names
from polysched.model.arrays import Array
from polysched.model.index import Index
from polysched.model.ranges import Ranges
from polysched.model.state import State
from polysched.model.statements import substituted
from polysched.polyhedra.context import budget
from polysched.polyhedra.names import fresh


@dataclass(frozen=True)
class LocalBuffer:
    """No value of `array` outlives an iteration of the loops in its `scope`, which come outermost first.

    The `comments` go before its declaration. A panel has room for so wide a `side` of a tile, which is a variable.
    """

    array: Array
    scope: tuple[str, ...]
    comments: tuple[Comment, ...] = ()
    side: str | None = None
    width: int = 0


@dataclass(frozen=True)
class LoopNest:
    """Each dimension of each loop has a variable, and each leaf its statement in terms of those.

    A loop's `preludes` run just before it, and its `exits` first in each iteration, unless it is bound. `split` pairs
    arrays with the variables of loops that cannot be their scope.
    """

    state: State
    variables: Mapping[tree.Loop, Sequence[str]]
    loops: Mapping[str, tree.Loop]
    works: Mapping[tree.Place, Work]
    preludes: Mapping[tree.Loop, Sequence[Item]]
    exits: Mapping[tree.Loop, Work]
    buffers: Mapping[str, LocalBuffer]
    split: Collection[tuple[str, str]]

    @staticmethod
    def of(state: State, split: Collection[tuple[str, str]]) -> LoopNest:
        variables: dict[tree.Loop, list[str]] = {}
        loops: dict[str, tree.Loop] = {}
        for loop in tree.loops(state.tree):
            for _ in loop.dims:
                variable = fresh(loop.name, {*loops, *state.sizes.names})
                loops[variable] = loop
                variables.setdefault(loop, []).append(variable)
        leaves = {}
        for place in state.places:
            if not state.sizes.given(place.leaf.instances).is_empty():
                names = (variable for loop in place.loops for variable in variables[loop])
                where, iterators = in_variables(place, dict(zip(names, place.values(place.loops), strict=True)), state)
                leaves[place] = Work((substituted(state.statements[place.leaf.statement].body, iterators),), where)
        exits = {}
        for loop, found in ((loop, found) for loop in variables if (found := idle_from(state, loop))):
            outer = [variable for around in found.loops for variable in variables[around]]
            values = {x: dict(zip(outer, x.values(found.loops), strict=True)) for x in state.places_under(loop)}
            where, test = found.in_variables(values)
            exits[loop] = Work((leave(state, found, test, outer[-1]),), where)
        return LoopNest(state, variables, loops, leaves, {}, exits, {}, split)

    def variables_of(self, loops: Iterable[tree.Loop]) -> list[str]:
        return [variable for loop in loops for variable in self.variables[loop]]

    def scope(self, array: str, loops: Iterable[tree.Loop]) -> tuple[str, ...]:
        """The variables of `loops`, up to the first that is `split`."""
        return tuple(takewhile(lambda variable: (array, variable) not in self.split, self.variables_of(loops)))

    def as_ir(self, memory: Memory, purpose: str) -> tuple[Node, ...]:
        """The loops that isl generates. Each outermost one has a budget of its own, for this `purpose`."""

        def expand(work: Work | LoweredKernel, values: Mapping[str, Index], known: Ranges) -> Sequence[Node]:
            assert isinstance(work, Work)
            return [Run(memory.addressed(work.bodies, values, known))]

        sizes, nodes = self.state.sizes, list[Node]()
        for item in without_repeated_tests(self._items(self.state.tree)):
            with budget(purpose):
                named = (name for work, _ in works([item]) for name in size_names(work.where.get_space()))
                context = sizes.about(name for name in named if name not in self.loops)
                nodes += walk([item], context, sizes.ranges, expand, {})
        return tuple(nodes)

    def _items(self, node: tree.Node) -> tuple[Item, ...]:
        if isinstance(node, tree.Leaf):
            return tuple(self.works[place] for place in self.state.places_under(node) if place in self.works)
        body = tuple(item for child in tree.children(node) for item in self._items(child))
        if isinstance(node, tree.Loop) and body:
            body = (self.exits[node], *body) if node in self.exits and node.is_serial else body
            return *self.preludes.get(node, ()), *serial_nest(self.variables[node], body)
        return body
