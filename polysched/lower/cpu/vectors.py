"""Decide how each plain loop runs: in threads, in vectors, or in registers."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from polysched.lower.addresses import Memory
from polysched.lower.cpu.accumulators import in_lanes
from polysched.lower.cpu.checks import checked_after, checked_once
from polysched.lower.cpu.interiors import pieces
from polysched.lower.cpu.nest import Loops
from polysched.lower.cpu.nodes import Threads, Vectors, bodies_in, descendants, in_vectors, may_fault
from polysched.lower.cpu.register_tiles import held
from polysched.lower.cpu.scalar_promotion import with_running_results
from polysched.lower.ir import Declare, For, If, Let, Node
from polysched.lower.walk import branch, operands_of
from polysched.model.expressions import Element
from polysched.model.index import TRUE, Index, at_least, index, minimum, total
from polysched.model.ranges import ANY, Ranges
from polysched.model.statements import Assign, accesses_of, elements
from polysched.model.tree import statement_names

# Stands for a size, where the usual case of a condition is looked for.
LARGE = 1 << 16
# Where sizes leave a loop fewer accesses than this, its threads are not woken.
LEAST_SHARED = 1 << 15


@dataclass(frozen=True)
class Shaper:
    """What is known at one point of the loops. `typical` has a value for each variable there."""

    loops: Loops
    memory: Memory
    panels: Collection[str]
    ranges: Ranges
    typical: Mapping[str, int]
    threaded: bool = False

    @staticmethod
    def outermost(loops: Loops, memory: Memory, panels: Collection[str]) -> Shaper:
        sizes = loops.state.sizes
        bounds = {name: sizes.ranges.bounds.get(name, ANY) for name in sizes.names}
        typical = {name: int(max(low, min(LARGE, high))) for name, (low, high) in bounds.items()}
        return Shaper(loops, memory, panels, sizes.ranges, typical)

    def shaped(self, nodes: Iterable[Node]) -> tuple[Node, ...]:
        """The outermost loop that is bound to blocks goes to threads, and an innermost one to vectors if it may."""
        found: list[Node] = []
        for node in nodes:
            if isinstance(node, If):
                found.append(If(node.condition, self.shaped(node.then), self.shaped(node.otherwise)))
            else:
                found += self._loop(node) if isinstance(node, For) else [node]
        return tuple(found)

    def _loop(self, node: For) -> Sequence[Node]:
        loop = self.loops.by_variable[node.variable]
        inner = [below for below in descendants(node.body) if isinstance(below, For)]
        inside = replace(
            self,
            ranges=self.ranges.between(node.variable, node.first, node.last),
            typical={**self.typical, node.variable: (node.first + node.last).evaluate(self.typical) // 2},
        )
        if loop.binding and not self.threaded:
            uneven = any(node.variable in (x.last - x.first).variables and not _is_tile(x) for x in inner)
            body = replace(inside, threaded=True).shaped(node.body)
            most = _most_accesses([node], set())
            least = 0 if most is None or most.is_constant else LEAST_SHARED
            bounds = node.variable, node.first, node.last, node.step
            return [Threads(*bounds, body, uneven=uneven, accesses=most, least=least)]
        if not inner:
            return self._innermost(node)
        general = replace(node, body=inside.shaped(node.body))
        serial = self.threaded or loop.contents.bindings == {None}
        plain = serial and all(len(x.dims) == 1 for x in loop.contents.loops.values())
        if not plain:
            return [general]
        state = self.loops.state
        in_blocks = state.reassociate and all(state.statements[name].run for name in statement_names(loop))
        return held(node, general, self.memory, self.panels, partial(self.loops.may_hold, loop), in_blocks)

    def _innermost(self, node: For) -> Sequence[Node]:
        checks, node = checked_once(node, self.memory)
        found = list(checks)
        for piece, is_long in pieces(node, self.ranges, self.typical):
            found += self._side_by_side(piece) if is_long else [piece]
        return branch(at_least(node.last, node.first), found) if checks else found

    def _side_by_side(self, node: For) -> Sequence[Node]:
        buffers = {x.array.name for x in descendants(node.body) if isinstance(x, Declare)}
        # GCC keeps a buffer of one iteration in vectors only if its subscripts are constants.
        addresses = [x.subscripts[0] for x in elements(bodies_in(node.body)) if x.array in buffers]
        sizes = [self.memory.arrays[name].size for name in buffers]
        if not all(isinstance(x, Index) and x.is_constant for x in (*addresses, *sizes)):
            return [node]
        if node.unroll:
            return [node]
        if (carried := self.loops.accumulators(self.loops.by_variable[node.variable])) is None:
            return with_running_results(node, self.memory)
        if may_fault(node.body):
            if (deferred := checked_after(node, self.memory)) is None:
                return [node]
            notes, before, unchecked, after = deferred
            if not carried and not needs_fence(unchecked):
                # GCC puts a fold of integers in vectors by itself, and spares a short loop the cost of lanes.
                return [*before, unchecked, *after]
            lanes = in_lanes(unchecked, {*carried, *notes}, self.memory, self.ranges)
            return [node] if lanes is None else [*before, *lanes, *after]
        return (in_lanes(node, carried, self.memory, self.ranges) or [node]) if carried else [in_vectors(node)]


def _most_accesses(nodes: Iterable[Node], inside: set[str]) -> Index | None:
    """A bound that depends on no variable `inside` the threads' loop, if there is a simple one."""
    parts = []
    for node in nodes:
        if isinstance(node, For):
            spans = (end - start for start in operands_of(node.first, "max") for end in operands_of(node.last, "min"))
            trips = [span + 1 for span in spans if inside.isdisjoint(span.variables)]
            if not trips or (each := _most_accesses(node.body, inside | {node.variable})) is None:
                return None
            parts.append(minimum(*trips) * each)
        elif isinstance(node, If):
            if (both := _most_accesses((*node.then, *node.otherwise), inside)) is None:
                return None
            parts.append(both)
        else:
            parts += (index(len(accesses_of(body))) for body in bodies_in([node]))
    return total(parts)


def _is_tile(loop: For) -> bool:
    return loop.first.is_constant and any(end.is_constant for end in operands_of(loop.last, "min"))


def needs_fence(loop: For) -> bool:
    """GCC may unroll an inner loop whole, with its tests, and then put the loop around it in vectors."""
    if any(isinstance(node, For) for node in descendants(loop.body)):
        return True
    addresses = [element.subscripts[0] for element in _under_conditions(loop.body)]
    if not isinstance(loop, Vectors):
        return bool(addresses)
    moving = [loop.variable, *(node.variable for node in descendants(loop.body) if isinstance(node, Let))]
    slopes = (x.slope(name) if isinstance(x, Index) else None for x in addresses for name in moving)
    return any(slope is None or (slope.is_constant and abs(slope.constant * loop.step) > 1) for slope in slopes)


def _under_conditions(nodes: Iterable[Node]) -> Iterator[Element]:
    for node in nodes:
        for body in bodies_in([node]):
            always = not isinstance(node, If) and isinstance(body, Assign) and body.target.guard == TRUE
            yield from (element for element in elements([body]) if not always or element.guard != TRUE)
