"""Running a region: PyTorch allocates its results, as the graph lays them out, and a module fills them."""

import hashlib
import linecache
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch

import polysched as ps
from polysched.interop.pytorch.lowering import NAMESPACE, device_of, is_computed, operands_of, rule_of, source, value_of
from polysched.interop.pytorch.partition import Subgraph
from polysched.interop.pytorch.sizes import allocator, has_loose_stride, is_symbolic, symbols_of
from polysched.interop.pytorch.spellings import Rule

# What says that a program is not for polysched. A missing tool or a fault of our own is raised.
_REFUSALS = ps.Unsupported, ps.ArgumentError, ps.BudgetExceeded, ps.DeviceLimit


class CompiledRegion:
    """`refused` is told the error if polysched turns out not to compile it. PyTorch then runs it for those sizes."""

    def __init__(self, part: Subgraph, options: Mapping[str, Any], refused: Callable[[ps.Error], None]) -> None:
        self._refused = refused
        self._device = device_of(part.nodes[0])
        target = "cuda" if self._device.type == "cuda" else options.get("target", "cpu")
        read = {operand for node in part.nodes for operand in operands_of(node)}
        inputs, outputs = [x for x in part.inputs if x in read], list(filter(is_computed, part.outputs))
        self.source = source(part.nodes, inputs, outputs, on_host=target == "cpu")
        self.symbols = symbols_of((*inputs, *part.outputs))

        # The function's parameters, by their positions among the inputs and then the outputs.
        self._passed = [(*part.inputs, *part.outputs).index(node) for node in (*inputs, *outputs)]
        names = [f"in{n}" for n in range(len(inputs))] + [f"out{n}" for n in range(len(outputs))]
        shapes = tuple((name, _shape(value_of(node))) for name, node in zip(names, (*inputs, *outputs), strict=True))
        self._jitted = _jitted(self.source, shapes, **{**options, "target": target})
        self._waits = target == "cuda" and any(rule_of(node) is Rule.INDEXED for node in part.nodes)
        self._makers = allocator(list(map(value_of, part.outputs)), self.symbols, self._device)
        self._loose = [n for n, node in enumerate(inputs) if has_loose_stride(value_of(node))]
        self._module: ps.Module | None = None
        self._refused_sizes: set[tuple[int, ...]] = set()
        self.eager = _subgraph(part)

    def run(self, sizes: tuple[int, ...], *inputs: Any) -> Any:
        """`sizes` has the value of each of the `symbols`."""
        if sizes in self._refused_sizes:
            return self.eager(*inputs)
        outputs = [make() for make in self._makers(sizes)]
        every = (*inputs, *outputs)
        arguments = [every[position] for position in self._passed]
        for position in self._loose:  # `jit` would compile for each value of that stride.
            arguments[position] = arguments[position].contiguous()
        try:
            self._fill(arguments)
        except ps.DataError:
            if self._device.type == "cpu":
                self.eager(*inputs)  # It raises what eager PyTorch does. No input has been written.
            raise
        except _REFUSALS as error:
            self._refused_sizes.add(sizes)
            self._refused(error)
            return self.eager(*inputs)
        return outputs

    def _fill(self, arguments: Sequence[Any]) -> None:
        """The last module is called directly, which spares `jit` checking again all that the function has read."""
        try:
            if self._module is not None:
                self._module(*arguments)
        except ps.DataError:
            raise
        except ps.ArgumentError:  # Another alignment, say, or two inputs that are no longer one.
            self._module = None
        if self._module is None:
            self._module = self._jitted.module(*arguments)
            self._module(*arguments)
        if self._waits and not torch.cuda.is_current_stream_capturing():
            ps.synchronize()  # Or nobody would ever hear of a bad index.


def _shape(value: Any) -> Any:
    """A tensor's, with None for each extent that varies. For a number, whether it is an integer that does."""
    if isinstance(value, torch.Tensor):
        return tuple(None if is_symbolic(extent) else int(extent) for extent in value.shape)
    return is_symbolic(value)


@lru_cache(1024)
def _jitted(text: str, shapes: tuple[tuple[str, Any], ...], **options: Any) -> Any:
    """Equal layers share one. Other `shapes` get their own, since `jit` would make the extents that differ symbolic."""
    file = f"<region {hashlib.sha256(text.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file  # Where Python looks for sources.
    namespace: dict[str, Any] = {**NAMESPACE, "__name__": __name__}
    exec(compile(text, file, "exec"), namespace)
    varying: dict[str, list[int] | None] = {name: None for name, shape in shapes if shape is True}
    for name, shape in shapes:
        if isinstance(shape, tuple):
            varying[name] = [axis for axis, extent in enumerate(shape) if extent is None]
    return ps.jit(namespace["region"], varying=varying, **options)


def _subgraph(part: Subgraph) -> Any:
    graph = torch.fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in part.inputs}
    for node in part.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in part.outputs])
    return torch.fx.GraphModule({}, graph).forward
