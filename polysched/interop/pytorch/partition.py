"""Cutting a graph into regions for polysched, and the nodes between them that PyTorch runs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch.fx import Graph, Node

from polysched.interop.pytorch.lowering import device_of, is_pick, is_view, obstacle, rule_of
from polysched.interop.pytorch.spellings import Rule

# Scheduling takes more than linear time, and a kernel gains little from fusing more.
MOST_OPERATORS = 32


class Subgraph(NamedTuple):
    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]


def partition(graph: Graph) -> Iterator[Node | Subgraph]:
    """In an order that they can run in. PyTorch's nodes keep their order, and no region moves past a write in place.

    A region stays open until one of PyTorch's nodes needs it. A product starts a new one, so that its operands lie in
    memory and what follows can fuse with it. A view costs PyTorch no kernel, so it joins only its operand's region.
    """
    members: dict[Node, None] = {}
    picked: set[Node] = set()
    for node in graph.nodes:
        if node in picked:
            continue
        needs_region = any(one in members for one in node.all_input_nodes)
        taken = node.op == "call_function" and obstacle(node) is None and (needs_region or not is_view(node))
        if members and (_starts_afresh(node, [*members]) if taken else needs_region or _has_effect(node)):
            yield from _closed([*members])
            members = {}
        if taken:
            picks = list(filter(is_pick, node.users))  # A tuple cannot leave a region.
            members |= dict.fromkeys([node, *picks])
            picked.update(picks)
        else:
            yield node


def _has_effect(node: Node) -> bool:
    return node.op == "output" or getattr(getattr(node.target, "_schema", None), "is_mutable", False)


def _starts_afresh(node: Node, members: Sequence[Node]) -> bool:
    full = sum(not is_view(one) and not is_pick(one) for one in members) >= MOST_OPERATORS
    elsewhere = device_of(node) != device_of(members[0])
    return not is_view(node) and (full or elsewhere or rule_of(node) is Rule.PRODUCT)


def _closed(members: list[Node]) -> Iterator[Node | Subgraph]:
    """The region, and then the views of its results that others need. PyTorch makes those, so they are true aliases."""
    outside: set[Node] = set()
    inside: set[Node] = set()
    for node in reversed(members):
        if any(user not in members or (is_view(user) and user in outside) for user in node.users):
            outside.add(node)
        if not inside.isdisjoint(node.users) or (node in outside and not is_view(node)):
            inside.add(node)
    if nodes := [node for node in members if node in inside]:
        inputs = dict.fromkeys(one for node in nodes for one in node.all_input_nodes if one not in inside)
        yield Subgraph(nodes, [*inputs], [node for node in nodes if node in outside and not is_view(node)])
    yield from (node for node in members if node in outside and is_view(node))
