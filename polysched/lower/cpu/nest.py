"""A tree as plain loops, and what its dependences allow the host to do with each."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from polysched.analysis.dependences import comparable, edges, occurs, parallel_loops
from polysched.analysis.folds import update_of
from polysched.analysis.spans import in_variables
from polysched.lower.lowered import Item, SerialLoop, Work
from polysched.model.index import TRUE, Index
from polysched.model.marks import EmptyBand, Foreign, Kernel, Reduce
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import BLOCKS, Leaf, Loop, Mark, Node, Place, chain, children
from polysched.model.tree import loops as loops_of
from polysched.polyhedra.context import if_possible
from polysched.polyhedra.names import fresh
from polysched.polyhedra.sets import differing


def is_native(state: State) -> bool:
    """Whether the tree asks for nothing that only a GPU has: threads of a block, lanes, or memory on chip."""

    def fits(node: Node) -> bool:
        if isinstance(node, Mark) and isinstance(node.label, Reduce):
            return node.contents.bindings <= {None}
        if isinstance(node, Mark):
            return isinstance(node.label, Kernel | EmptyBand | Foreign)
        return not isinstance(node, Loop) or (node.binding in (None, *BLOCKS) and not node.vector)

    in_memory = all(array.scope == "global" for array in state.arrays.values())
    plain = all(isinstance(statement.body, Assign) for statement in state.statements.values())
    return in_memory and plain and all(map(fits, state.tree.contents.nodes))


class Loops:
    """Gives each dimension of each loop a variable, and each leaf its statement in terms of those."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.variables: dict[Loop, list[str]] = {}
        self.by_variable: dict[str, Loop] = {}
        for loop in loops_of(state.tree):
            for _ in loop.dims:
                variable = fresh(loop.name, {*self.by_variable, *state.sizes.names})
                self.by_variable[variable] = loop
                self.variables.setdefault(loop, []).append(variable)
        self.works: dict[Place, Work] = {}
        self.preludes: dict[Loop, list[Item]] = {}  # What runs just before a loop.
        for place in state.places:
            if not state.sizes.given(place.leaf.instances).is_empty():
                values = dict(zip(self.of(place.loops), place.values(place.loops), strict=True))
                where, iterators = in_variables(place, values, state)
                self.works[place] = Work((state.statements[place.leaf.statement].substituted(iterators).body,), where)

    def of(self, loops: Iterable[Loop]) -> list[str]:
        return [variable for loop in loops for variable in self.variables[loop]]

    def items(self, node: Node) -> tuple[Item, ...]:
        if isinstance(node, Leaf):
            return tuple(self.works[place] for place in self.state.places_under(node) if place in self.works)
        body = tuple(item for child in children(node) for item in self.items(child))
        if isinstance(node, Loop) and body:
            for variable in reversed(self.variables[node]):
                body = (SerialLoop(variable, body),)
            return (*self.preludes.get(node, ()), *body)
        return body

    def accumulators(self, loop: Loop) -> set[str] | None:
        """The declared reductions that `loop` carries. None if anything else keeps its iterations out of vectors."""
        state, places = self.state, self.state.places_under(loop)
        statements = [state.statements[place.leaf.statement] for place in places]
        above = (node for node, _ in places[0].path if isinstance(node, Mark) and loop in node.contents.nodes)
        declared = {mark.label.array for mark in above if isinstance(mark.label, Reduce)}
        for statement in statements:  # A scan reads the running value, and lanes would reorder a product.
            update = update_of(statement.body)
            free = update.target.array if update and not update.operator.keeps_order(state.fastmath) else None
            declared -= {access.array for access in statement.accesses} - {free}
        carried = set()
        with if_possible():
            for edge in edges(state, places):
                inside = edge.within(places[0].loops_above(loop))
                if any(occurs(state, pairs) for pairs in differing(inside, edge.values(loop))):
                    if edge.dependence.storage not in declared:
                        return None
                    carried.add(edge.dependence.storage)
            return carried
        return None

    def may_hold(self, loop: Loop, terms: Collection[str]) -> bool:
        """Whether the loops inside `loop`, but for `terms`, write distinct elements, which nothing else reads."""
        state, inner = self.state, [x for x in chain(loop) if self.variables[x][0] not in terms]
        place, *others = state.places_under(loop)
        statement = state.statements[place.leaf.statement]
        *reads, write = statement.accesses
        if others or len(chain(loop)) < len(loop.contents.loops):
            return False
        if write.element is None or write.element.guard != TRUE:
            return False
        if not all(isinstance(subscript, Index) for subscript in write.element.subscripts):
            return False
        runs = place.times(place.loops_above(loop)).reverse()
        for read in reads:
            shares = state.arrays[read.array].storage == state.arrays[write.array].storage
            if shares and read.element is not write.element:
                first, second = map(runs.apply_range, comparable(statement, read, statement, write, state))
                if occurs(state, first.intersect(second)):
                    return False
        return parallel_loops(state, loop, inner) == inner
