"""The back end that Dynamo calls. AOTAutograd makes the forward and backward graphs, and each is compiled alike."""

import logging
import operator
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

import polysched as ps
from polysched.interop.pytorch.autograd import decompositions, split_joint_graph
from polysched.interop.pytorch.epilogues import sink_reshapes
from polysched.interop.pytorch.lowering import is_pick, is_view, obstacle, value_of
from polysched.interop.pytorch.partition import Subgraph, partition
from polysched.interop.pytorch.region import CompiledRegion
from polysched.interop.pytorch.reports import Graph
from polysched.interop.pytorch.sizes import Sources

_OPTIONS = "target", "device", "reassociate", "fastmath", "tensor_cores"
_MOST_REPORTS = 1024


class Backend:
    """A `backend=` for `torch.compile`. `graphs` tells what became of the latest graphs that it was given."""

    __name__ = "polysched"

    def __init__(self) -> None:
        self.graphs: deque[Graph] = deque(maxlen=_MOST_REPORTS)

    def __call__(
        self, module: Any, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
    ) -> Any:
        """`options` are those of `polysched.jit`. Its `target` is for tensors on the host."""
        options = dict(options or {})
        if mode is not None:
            raise ps.ArgumentError(f"the polysched back end has no mode {mode!r}", argument="mode")
        for name in options.keys() - _OPTIONS:
            raise ps.ArgumentError(f"there is no option {name!r}; they are {', '.join(_OPTIONS)}", argument=name)
        ps.jit(**options)  # Refuses a bad value now, and not at the first region.
        compile_both = aot_autograd(
            fw_compiler=partial(self._compile, "forward", options),
            bw_compiler=partial(self._compile, "backward", options),
            inference_compiler=partial(self._compile, "inference", options),
            decompositions=decompositions(),
            partition_fn=split_joint_graph,
        )
        return compile_both(module, examples)

    def __str__(self) -> str:
        return "\n".join(map(str, self.graphs))

    def _compile(self, kind: str, options: Mapping[str, Any], module: Any, examples: Sequence[Any]) -> Any:
        report, graph = Graph(kind), torch.fx.Graph()
        copies: dict[Any, Any] = {}
        sources = Sources(graph)
        sink_reshapes(module.graph)
        for part in partition(module.graph):
            if isinstance(part, Subgraph):
                operators = [str(node.target) for node in part.nodes if not is_view(node) and not is_pick(node)]
                region = CompiledRegion(part, options, refused := _on_refusal(report, operators))
                report.taken += operators
                report.sources.append(region.source)
                sizes, inputs = tuple(map(sources.node_for, region.symbols)), [copies[node] for node in part.inputs]
                if None in sizes:
                    refused(ps.ArgumentError("no input of the graph gives one of its sizes"))
                    results = graph.call_function(region.eager, tuple(inputs))
                else:
                    results = graph.call_function(region.run, (sizes, *inputs))
                for n, one in enumerate(part.outputs):
                    copies[one] = graph.call_function(operator.getitem, (results, n))
            else:
                copies[part] = graph.node_copy(part, copies.__getitem__)
                sources.note(copies[part], value_of(part))
                if _is_work(part):
                    report.leave(str(part.target), str(obstacle(part)))
        self.graphs.append(report)
        return make_boxed_func(torch.fx.GraphModule(module, graph).forward)


def _is_work(node: Any) -> bool:
    """Whether it does more than to view a tensor, to pick one from a list, or to work out or check a size."""
    if node.op != "call_function" or is_view(node) or is_pick(node):
        return False
    return not isinstance(value_of(node), torch.SymInt | torch.SymFloat | torch.SymBool | int | float | None)


def _on_refusal(report: Graph, operators: list[str]) -> Callable[[ps.Error], None]:
    """Moves a region's operators to the other list, once."""

    def refused(error: ps.Error) -> None:
        if operators:
            message = "polysched: PyTorch runs a region of %d operators, because it was refused: %s"
            logging.getLogger("polysched").warning(message, len(operators), error)
        while operators:
            report.taken.remove(name := operators.pop(0))
            report.leave(name, f"its region was refused: {error}")

    return refused
