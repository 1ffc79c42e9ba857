"""Write short unrolled loops out, so that the loop around them may run in vectors."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from polysched.codegen.cpu.nodes import bodies_in, with_indices
from polysched.codegen.ir import For, If, Node
from polysched.model.index import Index
from polysched.model.ranges import Ranges

# The statements that one loop may become. GCC is only asked to unroll a longer one.
MOST_COPIES = 64


def written_out(nodes: Iterable[Node], ranges: Ranges) -> tuple[Node, ...]:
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
