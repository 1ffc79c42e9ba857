"""Test a thread's cells against the edges of the grid once, before its tile streams, and keep the answers as bits.

                                                    mask = a bit for each of the thread's cells: 1 <= y < H, 1 <= x < W
    for z                                           for z
      for y, x among the thread's cells      ->       for y, x among the thread's cells
        if 1 <= z < D, 1 <= y < H, 1 <= x < W           if bit(mask if 1 <= z < D else 0, the cell's number)

A thread has seven predicate registers. Left to itself, the compiler hoists a predicate for each cell, and then spends
more instructions on saving and restoring them than the comparisons would take.
"""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from math import prod

from polysched.analysis.progressions import Lane
from polysched.lower.addresses import Memory
from polysched.lower.ir import For, GridLoop, If, Let, Mask, Move, Node, Run
from polysched.model.expressions import Element
from polysched.model.index import FALSE, TRUE, ZERO, Call, Index, Operator, call, delinearize, index, select
from polysched.model.statements import Assign, rewritten

MASK_BITS = 32
# A limit on the code's size: each test of the row may double the masks that a condition chooses from.
MOST_ROW_TESTS = 3


def with_edge_masks(nodes: Sequence[Node], streamed: Set[str], memory: Memory) -> tuple[Node, ...]:
    """`nodes` with masks ahead of each outermost loop over one of the `streamed` variables."""
    found: list[Node] = []
    for node in nodes:
        if isinstance(node, For) and node.variable in streamed:
            stream = _Stream(memory, streamed | set(_defined(node.body)))
            node = replace(node, body=stream.masked(node.body, ()))
            found += stream.masks.values()
        elif isinstance(node, For | GridLoop):
            node = replace(node, body=with_edge_masks(node.body, streamed, memory))
        elif isinstance(node, If):
            node = If(node.condition, *(with_edge_masks(x, streamed, memory) for x in (node.then, node.otherwise)))
        found.append(node)
    return tuple(found)


@dataclass
class _Stream:
    """The `moving` variables change from row to row. Any other is known before the loop, or counts a thread's cells."""

    memory: Memory
    moving: Set[str]
    masks: dict[tuple[Index, int], Mask] = field(default_factory=dict)

    def masked(self, nodes: Sequence[Node], lanes: tuple[Lane, ...]) -> tuple[Node, ...]:
        """`lanes` are the loops over a thread's cells that lie around `nodes`."""
        found: list[Node] = []
        for node in nodes:
            if isinstance(node, For):
                own = () if node.variable in self.moving else (Lane(node.variable, node.last.constant + 1),)
                found.append(replace(node, body=self.masked(node.body, (*lanes, *own))))
            elif isinstance(node, If) and _loads_whole_vector_of_rim(node):
                found += self.masked(node.otherwise, lanes)
            elif isinstance(node, If):
                sides = self.masked(node.then, lanes), self.masked(node.otherwise, lanes)
                found.append(If(self._by_bit(node.condition, lanes), *sides))
            elif isinstance(node, Run):
                bodies = (rewritten(body, change_index=lambda x: self._by_bit(x, lanes)) for body in node.bodies)
                found.append(Run(tuple(bodies)))
            else:
                found.append(node)
        return tuple(found)

    def _by_bit(self, condition: Index, lanes: Sequence[Lane]) -> Index:
        """The condition as one bit, if it is made of some tests of the row alone and some of the cell alone."""
        lanes = [lane for lane in lanes if lane.variable in condition.variables]
        if not _is_compound(condition) or not 1 < prod(lane.extent for lane in lanes) <= MASK_BITS:
            return condition
        of_cell = {lane.variable for lane in lanes}
        if any(test.variables & self.moving and test.variables & of_cell for test in _comparisons(condition)):
            return condition
        row_tests: dict[Index, str] = {}
        in_terms_of_row_tests = self._abbreviated(condition, row_tests)
        if not 0 < len(row_tests) <= MOST_ROW_TESTS:
            return condition
        position = ZERO
        for lane in lanes:
            position = position * lane.extent + index(lane.variable)
        return call("bit", self._chosen_mask(in_terms_of_row_tests, [*row_tests.items()], lanes), position)

    def _abbreviated(self, condition: Index, row_tests: dict[Index, str]) -> Index:
        """`condition` with a variable for each largest part that tests the row alone. `row_tests` gets the names."""
        if condition.variables.isdisjoint(self.moving):
            return condition
        if self._is_of_row(condition):
            return index(row_tests.setdefault(condition, f"@@row_test{len(row_tests)}"))
        operator, parts = _parts(condition)
        if operator != "not" and (of_row := [part for part in parts if self._is_of_row(part)]):
            parts = [call(operator, *of_row), *(part for part in parts if part not in of_row)]
        return call(operator, *(self._abbreviated(part, row_tests) for part in parts))

    def _is_of_row(self, condition: Index) -> bool:
        return all(test.variables & self.moving for test in _comparisons(condition))

    def _chosen_mask(self, condition: Index, row_tests: Sequence[tuple[Index, str]], lanes: Sequence[Lane]) -> Index:
        """A choice by the `row_tests`, among the masks of what each of their outcomes leaves of `condition`."""
        cells = prod(lane.extent for lane in lanes)
        if condition == FALSE:
            return ZERO
        if row_tests:
            (test, name), *later = row_tests
            sides = (self._chosen_mask(condition.substitute({name: x}), later, lanes) for x in (TRUE, FALSE))
            return select(test, *sides)
        coordinates = delinearize(index(Mask.CELL), (lane.extent for lane in lanes[1:]))
        condition = condition.substitute({lane.variable: at for lane, at in zip(lanes, coordinates, strict=True)})
        if (condition, cells) not in self.masks:
            self.masks[condition, cells] = Mask(self.memory.variable("mask"), cells, condition)
        return index(self.masks[condition, cells].variable)


def _defined(nodes: Sequence[Node]) -> Iterator[str]:
    """The variables that `nodes` define, other than those of loops over a thread's cells."""
    for node in nodes:
        if isinstance(node, Let):
            yield node.variable
        elif isinstance(node, If):
            yield from _defined((*node.then, *node.otherwise))
        elif isinstance(node, For):
            counts_cells = node.unroll and node.first == ZERO and node.last.is_constant and node.step == 1
            yield from () if counts_cells else [node.variable]
            yield from _defined(node.body)


def _loads_whole_vector_of_rim(branch: If) -> bool:
    """Whether it is the short cut for a load of the cells that lie outside a box, such as those that no sweep writes.

    Few vectors lie wholly outside, and the other side of the branch loads those rightly too.
    """
    match branch:
        case If(_, (Move(stores=False) as move, *_), (For(body=(Run((Assign(_, Element() as source),)),)),)):
            excludes = any(part.operator == "not" for part in source.guard.calls())
            return excludes and source.array == move.memory.array
    return False


def _is_compound(value: Index) -> bool:
    return isinstance(value.atom, Call) and value.atom.operator in ("and", "or", "not")


def _parts(condition: Index) -> tuple[Operator, list[Index]]:
    """The operator of a compound condition, and its operands. Those of `(a and b) and c` are `a`, `b` and `c`."""
    assert isinstance(condition.atom, Call)
    operator, parts = condition.atom.operator, list[Index]()
    for part in condition.atom.operands:
        is_nested = operator != "not" and isinstance(part.atom, Call) and part.atom.operator == operator
        parts += _parts(part)[1] if is_nested else [part]
    return operator, parts


def _comparisons(condition: Index) -> list[Index]:
    if not _is_compound(condition):
        return [condition]
    return [test for part in _parts(condition)[1] for test in _comparisons(part)]
