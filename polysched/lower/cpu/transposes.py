"""Fill a panel from a transposed operand in whole vectors, which the compiler then shuffles in registers.

    for j in range(min(32, N))              if N >= 32:
      for k                         ->        vector for k: panel[k, 0] = B[0, k]; ...; panel[k, 31] = B[31, k]
        panel[k, j] = B[j, k]               else: the loops as they were

All the rows are then read at once too, so their cache misses overlap. No order of a panel's filling can show: it
writes each element once, and reads none of them. isl proves that the copies are the iterations of `j`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from polysched.lower.cpu.loop_nest import LoopNest
from polysched.lower.cpu.nodes import Vectors, bodies_in, map_indices, map_loops, recast
from polysched.lower.cpu.proofs import prove, within
from polysched.lower.ir import For, Node, Run
from polysched.lower.walk import branch
from polysched.model.expressions import Apply, Element
from polysched.model.index import ONE, TRUE, ZERO, Index, all_of, at_least, index
from polysched.model.statements import Assign

# GCC interleaves a group of stores whose number is a power of two. Past 32, the registers run out.
TRANSPOSED_WIDTHS = 8, 16, 32


def transpose_in_vectors(nodes: Iterable[Node], nest: LoopNest) -> tuple[Node, ...]:
    def visit(loop: For) -> Sequence[Node]:
        terms: list[For] = []
        body = loop.body
        while len(body) == 1 and type(body[0]) is For:
            terms.append(body[0])
            body = body[0].body
        if terms and (width := _width_of_panel(loop, terms, nest)):
            return _versions(loop, terms, width)
        return [replace(loop, body=map_loops(loop.body, visit))]

    return map_loops(nodes, visit)


def _width_of_panel(columns: For, terms: Sequence[For], nest: LoopNest) -> int | None:
    """None unless these loops copy into a panel what lies along the last of the `terms`."""
    match terms[-1].body:
        case (Run((Assign() as fill,)),) if fill.target.array in nest.buffers:
            panel, load = nest.buffers[fill.target.array], fill.value
        case _:
            return None
    if isinstance(load, Apply) and load.operation == "cast":
        load = load.operands[0]
    if panel.side != columns.variable or not isinstance(load, Element) or load.array == fill.target.array:
        return None
    address, width = load.subscripts[0], panel.width
    if _slope(fill.target, columns.variable) != ONE:
        return None
    if load.guard != TRUE or not isinstance(address, Index) or address.slope(terms[-1].variable) != ONE:
        return None
    is_a_box = all(columns.variable not in term.first.variables | term.last.variables for term in terms)
    is_whole_row = columns.first == ZERO and columns.step == 1 and width in TRANSPOSED_WIDTHS
    return width if is_a_box and is_whole_row and load.dtype.kind != "c" else None


def _slope(element: Element, variable: str) -> Index | None:
    (address,) = element.subscripts
    return address.slope(variable) if isinstance(address, Index) else None


def _versions(columns: For, terms: Sequence[For], width: int) -> Sequence[Node]:
    is_full = all_of(*(at_least(end, width - 1) for end in columns.ends), at_least(width - 1, columns.last))
    copied = within(replace(columns, first=ZERO, last=index(width - 1)))
    prove(all_of(is_full, within(columns)), copied, f"the copies of loop {columns.variable} lose iterations")
    prove(all_of(is_full, copied), within(columns), f"the copies of loop {columns.variable} add iterations")

    def column(number: int) -> tuple[Node, ...]:
        return map_indices(terms[-1].body, lambda value: value.substitute({columns.variable: index(number)}))

    row = Run(tuple(body for number in range(width) for body in bodies_in(column(number))))
    full: For = recast(replace(terms[-1], body=(row,)), Vectors)
    for term in reversed(terms[:-1]):
        full = replace(term, body=(full,))
    return branch(is_full, [full], [columns])
