"""Decide how each plain loop runs: in threads, in vectors, in registers, or written out."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from polysched.codegen.cpu.checks import checked_once
from polysched.codegen.cpu.interiors import pieces
from polysched.codegen.cpu.lanes import in_lanes
from polysched.codegen.cpu.loops import Loops
from polysched.codegen.cpu.nodes import (
    Threads,
    bodies_in,
    descendants,
    in_vectors,
    may_fault,
    with_indices,
)
from polysched.codegen.cpu.registers import held
from polysched.codegen.ir import Declare, For, If, Node
from polysched.codegen.memory import Memory
from polysched.codegen.walk import branch, operands_of
from polysched.model.index import Index, at_least
from polysched.model.ranges import ANY, Ranges
from polysched.model.statements import elements

# The statements that one loop may become. GCC is only asked to unroll a longer one.
MOST_COPIES = 64
# Stands for a size, where the usual case of a condition is looked for.
LARGE = 1 << 16


def written_out(nodes: Iterable[Node], ranges: Ranges) -> tuple[Node, ...]:
    """`nodes` with the body of each short unrolled loop repeated. The loop around those may then run in vectors."""
    found: list[Node] = []
    for node in nodes:
        if isinstance(node, If):
            found.append(If(node.condition, written_out(node.then, ranges), written_out(node.otherwise, ranges)))
        elif isinstance(node, For):
            body, span = written_out(node.body, ranges), node.last - node.first
            offsets = range(0, span.constant + 1, node.step)
            if node.unroll and span.is_constant and len(offsets) * len(bodies_in(body)) <= MOST_COPIES:
                found += (x for offset in offsets for x in _at(body, {node.variable: node.first + offset}, ranges))
            else:
                found.append(replace(node, body=body))
        else:
            found.append(node)
    return tuple(found)


def _at(nodes: Iterable[Node], values: Mapping[str, Index], ranges: Ranges) -> tuple[Node, ...]:
    return with_indices(nodes, lambda value: ranges.simplify(value.substitute(values)))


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
            return [Threads(node.variable, node.first, node.last, node.step, body, uneven=uneven)]
        if not inner:
            return self._innermost(node)
        general = replace(node, body=inside.shaped(node.body))
        serial = self.threaded or loop.contents.bindings == {None}
        plain = serial and all(len(x.digits) == 1 for x in loop.contents.loops.values())
        return held(node, general, self.memory, self.panels, partial(self.loops.may_hold, loop)) if plain else [general]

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
        if node.unroll or may_fault(node.body):
            return [node]
        if (carried := self.loops.accumulators(self.loops.by_variable[node.variable])) is None:
            return [node]
        return (in_lanes(node, carried, self.memory) or [node]) if carried else [in_vectors(node)]


def _is_tile(loop: For) -> bool:
    return loop.first.is_constant and any(end.is_constant for end in operands_of(loop.last, "min"))
