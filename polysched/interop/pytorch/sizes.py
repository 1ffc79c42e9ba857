"""The symbols of a graph with dynamic shapes: which node has the value of each, and the sizes that follow from them."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from polysched.interop.pytorch.lowering import value_of

_MOST_SIZES = 1024

# Takes the value of each symbol, and gives what makes each result.
_Allocator = Callable[[tuple[int, ...]], list[Callable[[], Any]]]


class _Layout(NamedTuple):
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: Any


def _expressions_of(value: Any) -> list[Any]:
    """Those in SymPy of a symbolic integer, or of a tensor's symbolic extents and strides."""
    numbers = (*value.shape, *value.stride()) if isinstance(value, torch.Tensor) else (value,)
    return [number.node.expr for number in numbers if isinstance(number, torch.SymInt)]


def symbols_of(nodes: Iterable[Node]) -> list[Any]:
    expressions = (expression for node in nodes for expression in _expressions_of(value_of(node)))
    return sorted({symbol for expression in expressions for symbol in expression.free_symbols}, key=str)


def is_symbolic(number: Any) -> bool:
    return isinstance(number, torch.SymInt) and bool(number.node.expr.free_symbols)


def has_loose_stride(value: Any) -> bool:
    """Whether a tensor steps by a symbol over axes whose extents are all fixed, as `x[:, -1]` does."""
    if not isinstance(value, torch.Tensor):
        return False
    axes = [
        (is_symbolic(extent), is_symbolic(stride)) for extent, stride in zip(value.shape, value.stride(), strict=True)
    ]
    is_explained = any(varies and not steps_by_symbol for varies, steps_by_symbol in axes)
    return not is_explained and any(steps_by_symbol for _, steps_by_symbol in axes)


def allocator(results: Iterable[Any], symbols: Iterable[Any], device: Any) -> _Allocator:
    """For results that are like these tensors with no data, or are these numbers."""

    def layout(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return _expression(value)
        return _Layout(tuple(map(_expression, value.shape)), tuple(map(_expression, value.stride())), value.dtype)

    return _allocator(tuple(map(layout, results)), tuple(symbols), device)


@lru_cache(1024)
def _allocator(layouts: tuple[Any, ...], symbols: tuple[Any, ...], device: Any) -> _Allocator:
    """Equal layers share one, so that a new length is worked out once."""

    def maker(layout: Any, values: dict[Any, int]) -> Callable[[], Any]:
        if not isinstance(layout, _Layout):
            number = _evaluated(layout, values)
            return lambda: number
        shape, strides = ([_evaluated(n, values) for n in numbers] for numbers in (layout.shape, layout.strides))
        return partial(torch.empty_strided, shape, strides, dtype=layout.dtype, device=device)

    @lru_cache(_MOST_SIZES)
    def makers(sizes: tuple[int, ...]) -> list[Callable[[], Any]]:
        return [maker(layout, dict(zip(symbols, sizes, strict=True))) for layout in layouts]

    return makers


def _expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, torch.SymInt) else number


def _evaluated(expression: Any, values: dict[Any, int]) -> Any:
    return expression if isinstance(expression, int | None) else int(expression.xreplace(values))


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
