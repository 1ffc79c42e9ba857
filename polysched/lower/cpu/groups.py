"""Where a few recurrences run side by side, run apart the iterations in which all of them take part.

    for j in range(N + 7)                                       for j in range(7): as before
      for row in range(max(0, j - N + 1), min(8, j + 1))   ->   for j in range(7, N): for row in range(8)
                                                                for j in range(N, N + 7): as before

The loop over the group then has a constant length: that of a vector, or of as many copies of its body. Its running
values can stay in registers. isl proves that no instance moves.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from polysched.lower.addresses import Memory
from polysched.lower.cpu.interiors import narrowed
from polysched.lower.cpu.nodes import Peeled, bodies_in, expressions_in, loops_in, map_expressions, map_loops, recast
from polysched.lower.cpu.proofs import prove_same_iterations
from polysched.lower.ir import Comment, Declare, For, Node
from polysched.lower.walk import branch, covering
from polysched.model.expressions import COMPARISONS, Apply, Element, replacing
from polysched.model.index import ONE, ZERO, Call, Index, all_of, at_least, index
from polysched.model.ranges import Ranges
from polysched.model.statements import Assign, elements

LARGEST_GROUP, SHORTEST_RUN = 16, 32
# Up to so many quick operations for each gathered element, vectors cost more than they save.
OPERATIONS_A_GATHER = 3
_QUICK = frozenset({"absolute", "add", "cast", "maximum", "minimum", "multiply", "subtract", "where", *COMPARISONS})


def split_full_groups(nodes: Iterable[Node], memory: Memory, ranges: Ranges) -> tuple[Node, ...]:
    def visit(loop: For) -> Sequence[Node]:
        return _pieces(loop, memory, ranges) or [replace(loop, body=map_loops(loop.body, visit))]

    return map_loops(nodes, visit)


def _pieces(loop: For, memory: Memory, ranges: Ranges) -> Sequence[Node] | None:
    group = loop.body[0] if len(loop.body) == 1 else None
    if type(loop) is not For or type(group) is not For or loops_in(group.body) or loop.may_leave:
        return None
    if loop.step != 1 or group.step != 1 or min(ranges.interval(span)[1] for span in loop.spans) < SHORTEST_RUN:
        return None
    whole, gathered = covering(group, Ranges()), _in_own_rows(loop, group)
    if whole is None or not gathered or not 0 < (whole.last - whole.first).constant < LARGEST_GROUP:
        return None
    slacks = [*(whole.first - start for start in group.starts), *(end - whole.last for end in group.ends)]
    slacks = [_without_division(slack) for slack in slacks if slack != ZERO]
    if (middle := narrowed(loop, [slack for slack in slacks if loop.variable in slack.variables])) is None:
        return None
    is_full = all_of(middle.has_iterations, *(at_least(x, 0) for x in slacks if loop.variable not in x.variables))

    unroll = True if _is_better_in_copies(group, gathered) else group.unroll
    whole = replace(whole, body=_with_variables(group.body, memory), unroll=unroll)
    ragged = replace(loop, body=(recast(group, Peeled),))
    head = [] if middle.first == loop.first else [replace(ragged, last=middle.first - 1)]
    tail = [] if middle.last == loop.last else [replace(ragged, first=middle.last + 1)]
    pieces = branch(is_full, [*head, replace(middle, body=(whole,)), *tail], [loop])
    prove_same_iterations([loop, group], pieces)
    return [Comment(f"The full groups of {group.variable} run apart from the others."), *pieces] if slacks else pieces


def _in_own_rows(loop: For, group: For) -> list[Element]:
    """The elements along which `loop` runs, where each member of the group has a row of its own."""
    found = []
    for element in dict.fromkeys(elements(bodies_in(group.body))):
        if isinstance(address := element.subscripts[0], Index):
            along, across = address.slope(loop.variable), address.slope(group.variable)
            found += [element] if along in (ONE, -ONE) and across not in (ZERO, ONE, -ONE) else []
    return found


def _is_better_in_copies(group: For, gathered: Sequence[Element]) -> bool:
    """Whether the running values lie in those rows, so that vectors would scatter and gather them for little work."""
    targets = [body.target for body in bodies_in(group.body) if isinstance(body, Assign)]
    written = {target.array for target in targets}
    operations = [node.operation for node in expressions_in(group.body) if isinstance(node, Apply)]
    is_light = _QUICK.issuperset(operations) and len(operations) <= OPERATIONS_A_GATHER * len(gathered)
    return is_light and any(element.array in written and element not in targets for element in gathered)


def _with_variables(body: Sequence[Node], memory: Memory) -> tuple[Node, ...]:
    """A variable for each element of an iteration's small buffers. With those, GCC would need 16 iterations."""
    found = tuple(body)
    for declared in (node for node in body if isinstance(node, Declare) and node.array.size != ONE):
        name, dtype = declared.array.name, declared.array.dtype
        used = [element for element in dict.fromkeys(elements(bodies_in(found))) if element.array == name]
        addresses = dict.fromkeys(element.subscripts[0] for element in used)
        if all(isinstance(address, Index) and address.is_constant for address in addresses):
            own = {address: memory.registers(name, dtype, [1]) for address in addresses}
            new = {x: replace(x, array=own[x.subscripts[0]].name, subscripts=(ZERO,)) for x in used}
            others = (node for node in found if node != declared)
            found = *map(Declare, own.values()), *map_expressions(others, replacing(new))
    return found


def _without_division(slack: Index) -> Index:
    """One that is negative just where `slack` is: `a // 8 + b` becomes `a + 8*b`."""
    for atom, factor in slack.terms:
        if isinstance(atom, Call) and atom.operator == "div" and abs(factor) == 1:
            (dividend, divisor), rest = atom.operands, slack - factor * index(atom)
            if divisor.is_constant and divisor.constant > 0:
                return rest * divisor + (dividend if factor == 1 else divisor - 1 - dividend)
    return slack
