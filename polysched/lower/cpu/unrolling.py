"""Write short unrolled loops out, so that the loop around them may run in vectors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from polysched.lower.cpu.nodes import bodies_in, with_indices
from polysched.lower.ir import For, If, Node
from polysched.lower.walk import branch, operands_of
from polysched.model.index import Index, all_of, at_least, index
from polysched.model.ranges import Ranges

# The statements that one loop may become. GCC is only asked to unroll a longer one.
MOST_COPIES = 64


def written_out(nodes: Iterable[Node], is_unrolled: Callable[[str], bool], ranges: Ranges) -> tuple[Node, ...]:
    found: list[Node] = []
    for node in nodes:
        if isinstance(node, If):
            found.append(
                If(node.condition, *(written_out(x, is_unrolled, ranges) for x in (node.then, node.otherwise)))
            )
        elif isinstance(node, For):
            loop = replace(node, body=written_out(node.body, is_unrolled, ranges))
            found += _copies(loop, ranges) if is_unrolled(loop.variable) else [loop]
        else:
            found.append(node)
    return tuple(found)


def _copies(loop: For, ranges: Ranges) -> Sequence[Node]:
    """One for each value between the two closest bounds that lie a constant apart. The other bounds are tested."""
    starts, ends = operands_of(loop.first, "max") if loop.step == 1 else [loop.first], operands_of(loop.last, "min")
    spans = [((end - start).constant, start) for start in starts for end in ends if (end - start).is_constant]
    span, first = min(spans, key=lambda pair: pair[0], default=(0, loop.first))
    offsets, variable = range(0, span + 1, loop.step), index(loop.variable)
    if not spans or len(offsets) * len(bodies_in(loop.body)) > MOST_COPIES:
        return [replace(loop, unroll=True)]
    tests = [*(at_least(variable, start) for start in starts), *(at_least(end, variable) for end in ends)]
    body = branch(all_of(*tests), loop.body)
    return [node for offset in offsets for node in _at(body, {loop.variable: first + offset}, ranges)]


def _at(nodes: Iterable[Node], values: Mapping[str, Index], ranges: Ranges) -> tuple[Node, ...]:
    return with_indices(nodes, lambda value: ranges.simplify(value.substitute(values)))
