"""The symbols of a graph with dynamic shapes: which node has the value of each, and the sizes that follow from them."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch
from torch.fx import Graph, Node

from polysched.interop.pytorch.lowering import value_of

# Each symbol, with its value in one call.
Values = tuple[tuple[Any, int], ...]


def expressions_of(value: Any) -> list[Any]:
    """Those in SymPy of a symbolic integer, or of a tensor's symbolic extents and strides."""
    numbers = (*value.shape, *value.stride()) if isinstance(value, torch.Tensor) else (value,)
    return [number.node.expr for number in numbers if isinstance(number, torch.SymInt)]


def symbols_of(nodes: Iterable[Node]) -> list[Any]:
    expressions = (expression for node in nodes for expression in expressions_of(value_of(node)))
    return sorted({symbol for expression in expressions for symbol in expression.free_symbols}, key=str)


def is_symbolic(number: Any) -> bool:
    return isinstance(number, torch.SymInt) and bool(number.node.expr.free_symbols)


def evaluated(number: Any, values: Values) -> Any:
    return _evaluated(number.node.expr, values) if isinstance(number, torch.SymInt) else number


@lru_cache(1024)
def _evaluated(expression: Any, values: Values) -> int:
    """Equal layers ask the same."""
    return int(expression.xreplace(dict(values)))


class Sources:
    """Finds symbols in those nodes of a new graph that `note` was given, each with the value that it stands for."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes: dict[Any, Node] = {}
        self._in_tensors: dict[Any, tuple[str, Node, int]] = {}

    def note(self, node: Node, value: Any) -> None:
        if is_symbolic(value):
            self._nodes.setdefault(value.node.expr, node)
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
            for method, numbers in ("size", value.shape), ("stride", value.stride()):
                for axis, number in enumerate(numbers):
                    if is_symbolic(number):
                        self._in_tensors.setdefault(number.node.expr, (method, node, axis))

    def node_for(self, symbol: Any) -> Node | None:
        if symbol not in self._nodes and symbol in self._in_tensors:
            method, tensor, axis = self._in_tensors[symbol]
            self._nodes[symbol] = self._graph.call_method(method, (tensor, axis))
        return self._nodes.get(symbol)
