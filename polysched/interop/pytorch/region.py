"""Running a region: PyTorch allocates its results, and a jitted function fills them."""

import hashlib
import linecache
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import polysched as ps
from polysched.interop.pytorch.lowering import NAMESPACE, source, value_of
from polysched.interop.pytorch.partition import Subgraph

# What says that a program is not for polysched. A missing tool or a fault of our own is raised.
_REFUSALS = ps.Unsupported, ps.ArgumentError, ps.BudgetExceeded, ps.DeviceLimit
_MOST_LAYOUTS = 1024

# A shape, strides and a dtype.
_Layout = tuple[Any, Any, Any]


class CompiledRegion:
    """`refused` is told the error if polysched turns out not to compile it. PyTorch then runs it for those shapes."""

    def __init__(self, part: Subgraph, options: Mapping[str, Any], refused: Callable[[ps.Error], None]) -> None:
        self.source, self._device, self._refused = source(*part), value_of(part.outputs[0]).device, refused
        target = "cuda" if self._device.type == "cuda" else options.get("target", "cpu")
        shapes = str([getattr(value_of(node), "shape", None) for node in (*part.inputs, *part.outputs)])
        self._jitted = _jitted(self.source, shapes, **{**options, "target": target})
        self._eager = _subgraph(part)
        self._layouts: dict[object, list[_Layout] | None] = {}

    def run(self, *inputs: Any) -> Any:
        key = tuple([_layout(x) if isinstance(x, torch.Tensor) else float if type(x) is float else x for x in inputs])
        try:
            layouts = self._layouts[key]
        except KeyError:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            layouts = self._layouts[key] = self._prepare(*inputs)
        if layouts is None:
            return self._eager(*inputs)
        outputs = [self._empty(layout) for layout in layouts]
        self._jitted(*inputs, *outputs)
        return outputs

    def _prepare(self, *inputs: Any) -> list[_Layout] | None:
        """The layouts that PyTorch would give the results, which later views count on. None if it has to run."""
        with FakeTensorMode():
            fakes = [self._empty(_layout(x)) if isinstance(x, torch.Tensor) else x for x in inputs]
            layouts = [_layout(x) for x in self._eager(*fakes)]
        try:
            self._jitted.module(*inputs, *map(self._empty, layouts))
        except _REFUSALS as error:
            self._refused(error)
            return None
        return layouts

    def _empty(self, layout: _Layout) -> Any:
        shape, strides, dtype = layout
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._device)


def _layout(tensor: Any) -> _Layout:
    return tensor.shape, tensor.stride(), tensor.dtype


@lru_cache(1024)
def _jitted(text: str, shapes: str, **options: Any) -> Any:
    """Equal layers share one. Other `shapes` get their own, since `jit` would make the extents that differ symbolic."""
    file = f"<region {hashlib.sha256(text.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file  # Where Python looks for sources.
    namespace: dict[str, Any] = {**NAMESPACE, "__name__": __name__}
    exec(compile(text, file, "exec"), namespace)
    return ps.jit(namespace["region"], **options)


def _subgraph(part: Subgraph) -> Any:
    graph = torch.fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in part.inputs}
    for node in part.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in part.outputs])
    return torch.fx.GraphModule({}, graph).forward
