"""Which values of the forward graph are saved for the backward one, and which it computes again."""

from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch.utils.checkpoint import CheckpointPolicy

from polysched.interop.pytorch.lowering import is_view


def split_joint_graph(joint: Any, *args: Any, **kwargs: Any) -> Any:
    """As PyTorch would, except that no operand of `==` is computed again.

    The gradient of a maximum goes to the elements that equal it. If another kernel rounded them in another way, none
    would, and the gradient would be NaN.
    """
    for node in joint.graph.find_nodes(op="call_function", target=torch.ops.aten.eq.Tensor):
        for operand in node.all_input_nodes:
            while is_view(operand):
                operand = operand.args[0]
            if operand.op == "call_function" and operand.meta.get("partitioner_tag") == "is_forward":
                operand.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return min_cut_rematerialization_partition(joint, *args, **kwargs)
