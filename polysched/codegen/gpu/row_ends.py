"""One division for a whole vector that may run over the end of a row."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from polysched.analysis.progressions import Lane
from polysched.lower.addresses import Memory
from polysched.lower.ir import Declare, Let, Node, Run
from polysched.lower.walk import branch
from polysched.model.arrays import Array
from polysched.model.expressions import Element, Expression, where
from polysched.model.index import ONE, TRUE, Call, Index, at_least, index, select
from polysched.model.ranges import Ranges
from polysched.model.statements import Assign, Body, accesses_of, elements, rewritten


def row_by_row(
    bodies: Sequence[Body], lane: Lane, ranges: Ranges, memory: Memory, loop: Callable[[Sequence[Body]], Sequence[Node]]
) -> Sequence[Node]:
    """`loop(bodies)`, in which the lanes share the division in an address such as `b[(f + lane) % N]`.

    A vector no longer than a row ends in the row where it starts or in the next, so each lane only has to compare.
    What is constant along a row is loaded twice, for the first lane and for the last.
    """
    addresses = [address for element in elements(bodies) for address in element.indices]
    divisions = (call.operands for address in addresses for call in address.calls() if call.operator in ("div", "mod"))
    by_rows = ((a, b) for a, b in divisions if a.slope(lane.variable) == ONE and lane.variable not in b.variables)
    number, length = next(by_rows, (None, ONE))
    if number is None:
        return loop(bodies)
    start, position = number - index(lane.variable), index(lane.variable)
    row, column = index(memory.variable("row")), index(memory.variable("column"))
    written = {memory.arrays[a.array].storage for body in bodies for a in accesses_of(body) if a.writes}

    ends: dict[Element, Array] = {}
    ahead: list[Node] = []

    def moved(address: Index, rows: Index | int) -> Index:
        """`address` for a lane that lies `rows` further on than the first."""
        parts = {
            Call("div", (number, length)): row + rows,
            Call("mod", (number, length)): column + position - length * rows,
        }
        return address.rewrite(lambda atom: parts.get(atom) if isinstance(atom, Call) else None)

    def change(node: Expression) -> Expression:
        if not isinstance(node, Element) or not isinstance(address := node.subscripts[0], Index):
            return node
        wraps = at_least(column + position, length)
        here, beyond = moved(address, 0), moved(address, 1)
        is_row_constant = lane.variable not in here.variables and here != beyond and node.guard == TRUE
        if not is_row_constant or memory.arrays[node.array].storage in written:
            return Element(node.dtype, node.array, (select(wraps, beyond, here),), node.guard)
        last = select(wraps.substitute({lane.variable: lane.extent - 1}), beyond, here)
        if node not in ends:
            ends[node] = memory.registers(f"{node.array}.ends", node.dtype, [2])
            loads = (Assign(_at(ends[node], n), replace(node, subscripts=(end,))) for n, end in enumerate((here, last)))
            ahead.extend([Declare(ends[node]), Run(tuple(loads))])
        return where(wraps, _at(ends[node], 1), _at(ends[node], 0))

    shared = loop([rewritten(body, change) for body in bodies])
    definitions = [Let(str(row), start // length), Let(str(column), start % length)]
    return branch(ranges.simplify(at_least(length, lane.extent - 1)), [*definitions, *ahead, *shared], loop(bodies))


def _at(registers: Array, position: int) -> Element:
    return Element(registers.dtype, registers.name, (index(position),))
