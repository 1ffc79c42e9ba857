"""Keeping elementwise work in the shape of the matrix product that it follows, so that the two can fuse."""

from typing import Any

import torch
from torch.fx import Graph, Node

from polysched.interop.pytorch.lowering import obstacle, value_of

_aten = torch.ops.aten
_PRODUCTS = _aten.mm.default, _aten.addmm.default
_RESHAPES = _aten.view.default, _aten._unsafe_view.default


def sink_reshapes(graph: Graph) -> None:
    """Move the reshape that ends a linear layer past the elementwise operators after it. The graph is changed.

        relu(view(mm(a, b), [B, T, N]) + x)    ->    view(relu(mm(a, b) + view(x, [-1, N])), [B, T, N])

    An operator moves if its result is contiguous, and each operand is too and has its shape, or is one row at most.
    """
    flat = {node for node in graph.nodes if node.target in _PRODUCTS}
    for node in list(graph.nodes):
        reshapes = [one for one in node.all_input_nodes if one.target in _RESHAPES and one.args[0] in flat]
        if not reshapes or not _can_move(node, reshapes[0]):
            continue
        matrix, size = reshapes[0].args
        shape = value_of(matrix).shape
        with graph.inserting_before(node):
            operands = {one: one for one in node.all_input_nodes}
            for one in filter(lambda one: _rank(one) > 1, node.all_input_nodes):
                known = one in reshapes and _same(value_of(one.args[0]).shape, shape)
                operands[one] = one.args[0] if known else _view(graph, one, [-1, shape[1]], shape)
            moved = graph.node_copy(node, operands.__getitem__)
            moved.meta["val"] = value_of(node).new_empty(shape)
            node.replace_all_uses_with(_view(graph, moved, size, value_of(node).shape))
        graph.erase_node(node)
        flat.add(moved)


def _can_move(node: Node, reshape: Node) -> bool:
    elementwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target is _aten._to_copy.default
    if not elementwise or obstacle(node):
        return False
    shape, columns = value_of(reshape).shape, value_of(reshape.args[0]).shape[1]
    if type(columns) is not int or not columns or len(shape) < 3 or not _same(shape[-1:], [columns]):
        return False
    tensors = [value_of(one) for one in (node, *node.all_input_nodes) if _rank(one) > 1]
    return all(_same(x.shape, shape) and _same(x.stride(), x.new_empty(shape).stride()) for x in tensors)


def _view(graph: Graph, node: Node, size: Any, shape: Any) -> Node:
    """Not one that autograd knows of, or it would forbid a write to the graph's result."""
    view = graph.call_function(_aten._unsafe_view.default, (node, size))
    view.meta["val"] = value_of(node).new_empty(shape)
    return view


def _rank(node: Node) -> int:
    return getattr(value_of(node), "ndim", 0)


def _same(a: Any, b: Any) -> bool:
    """By their text, since comparing symbolic sizes would make the graph hold only for the answer."""
    return list(map(str, a)) == list(map(str, b))
