"""What AOTAutograd is told: which operators to decompose, and which values to save for the backward graph."""

from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch._decomp import get_decompositions
from torch.utils.checkpoint import CheckpointPolicy

from polysched.interop.pytorch.lowering import is_view

_aten = torch.ops.aten

# Not all that PyTorch could decompose: an operator whose parts are not all taken is faster whole.
_ALONE = """
    _softmax _softmax_backward_data _log_softmax _log_softmax_backward_data _safe_softmax logsumexp
    _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    _batch_norm_with_update_functional _batch_norm_no_update native_batch_norm_backward batch_norm_backward
    native_dropout_backward sigmoid_backward tanh_backward
    celu hardshrink softshrink log_sigmoid_forward log_sigmoid_backward binary_cross_entropy_with_logits
    addcmul addcdiv addmv addr lerp frac sgn xlogy nan_to_num isposinf nansum count_nonzero
    std std_mean linalg_vector_norm norm aminmax
    masked_fill fill zero stack split split_with_sizes unsafe_split unbind pixel_shuffle pixel_unshuffle
    zeros zeros_like ones ones_like new_zeros new_ones new_full eye
"""
_WITH_BACKWARD = """
    native_layer_norm native_group_norm _fused_rms_norm
    gelu silu elu glu mish leaky_relu _prelu_kernel hardtanh hardswish hardsigmoid softplus threshold logit
    mse_loss huber_loss smooth_l1_loss soft_margin_loss
"""


def decompositions() -> dict[Any, Any]:
    """The operators that are to be broken into ones that have a spelling in NumPy."""
    names = _ALONE.split() + [name + suffix for name in _WITH_BACKWARD.split() for suffix in ("", "_backward")]
    return {
        **get_decompositions([getattr(_aten, name) for name in names]),
        _aten.var_mean.correction: _var_mean,
        _aten.max.dim: _max,
        _aten.min.dim: _min,
    }


def _var_mean(x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    """As a normalisation uses it, with the mean worked out once."""
    if correction != 0 or not keepdim or x.dtype not in (torch.float32, torch.float64):
        return torch.var(x, dim, correction=correction, keepdim=keepdim), torch.mean(x, dim, keepdim)
    mean = torch.mean(x, dim, keepdim)
    centred = x - mean
    return torch.mean(centred * centred, dim, keepdim), mean


def _max(x: Any, dim: int, keepdim: bool = False) -> Any:
    """PyTorch has no `argmax` of booleans."""
    return NotImplemented if x.dtype is torch.bool else (x.amax(dim, keepdim), x.argmax(dim, keepdim))


def _min(x: Any, dim: int, keepdim: bool = False) -> Any:
    return NotImplemented if x.dtype is torch.bool else (x.amin(dim, keepdim), x.argmin(dim, keepdim))


def split_joint_graph(joint: Any, *args: Any, **kwargs: Any) -> Any:
    """The forward and backward graphs as PyTorch would cut them, except that no operand of `==` is computed again.

    The gradient of a maximum goes to the elements that equal it. If another kernel rounded them in another way, none
    would, and the gradient would be NaN.
    """
    for node in joint.graph.find_nodes(op="call_function", target=_aten.eq.Tensor):
        for operand in node.all_input_nodes:
            while is_view(operand):
                operand = operand.args[0]
            if operand.op == "call_function" and operand.meta.get("partitioner_tag") == "is_forward":
                operand.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return min_cut_rematerialization_partition(joint, *args, **kwargs)
