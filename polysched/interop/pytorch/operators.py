"""Which of ATen's operators are taken: those that PyTorch is to decompose, and those that have a spelling in NumPy."""

from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch._decomp import get_decompositions


class Rule(Enum):
    """What an operator's operands are cast to."""

    # The result's dtype, or float32 for a half. NumPy would promote in other ways.
    ARITHMETIC = auto()
    # The dtype that PyTorch promotes them to.
    COMPARISON = auto()
    # The rest take their operands as they are.
    PLAIN = auto()
    PRODUCT = auto()
    # It is told the result's dtype.
    FACTORY = auto()


class Spelling(NamedTuple):
    """`function` is under `np`, or under `aten` for the module of that name beside this one."""

    function: str
    rule: Rule


_TABLE = {
    Rule.ARITHMETIC: {
        **{
            f"np.{name}": f"{name}.default"
            for name in (
                *(
                    "abs",
                    "exp",
                    "exp2",
                    "expm1",
                    "log",
                    "log2",
                    "log10",
                    "log1p",
                    "sqrt",
                    "reciprocal",
                    "floor",
                    "ceil",
                ),
                *("trunc", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "atan2"),
                *("maximum", "minimum", "bitwise_not"),
            )
        },
        **{f"np.bitwise_{name}": f"bitwise_{name}.Tensor bitwise_{name}.Scalar" for name in ("and", "or", "xor")},
        **{f"aten.{name}": f"{name}.default" for name in ("rsqrt", "erf", "sigmoid", "relu", "cumsum", "cat")},
        **{f"aten.{name}": f"{name}.Tensor {name}.Scalar" for name in ("add", "sub", "rsub")},
        "np.multiply": "mul.Tensor mul.Scalar",
        "np.divide": "div.Tensor div.Scalar",
        "np.negative": "neg.default",
        "np.power": "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar",
        "np.where": "where.self",
        "aten.clamp": "clamp.default clamp.Tensor clamp_min.default",
        "aten.sum": "sum.default sum.dim_IntList",
        "aten.mean": "mean.default mean.dim",
        "aten.var": "var.correction",
        "aten.amax": "amax.default max.default",
        "aten.amin": "amin.default min.default",
    },
    Rule.COMPARISON: {
        f"np.{function}": f"{name}.Tensor {name}.Scalar"
        for name, function in {
            "eq": "equal",
            "ne": "not_equal",
            "lt": "less",
            "le": "less_equal",
            "gt": "greater",
            "ge": "greater_equal",
        }.items()
    },
    Rule.PLAIN: {
        **{f"np.{name}": f"{name}.default" for name in ("isnan", "isinf", "isneginf", "tril", "triu")},
        **{f"np.logical_{name}": f"logical_{name}.default" for name in ("and", "or", "xor", "not")},
        **{f"aten.{name}": f"{name}.default {name}.dim" for name in ("any", "all")},
        **{f"aten.{name}": f"{name}.default" for name in ("flip", "expand", "select_backward", "slice_backward")},
        "aten.same": "clone.default _to_copy.default lift_fresh_copy.default alias.default detach.default",
        "np.reshape": "view.default _unsafe_view.default",
        "np.transpose": "permute.default t.default",
        "np.expand_dims": "unsqueeze.default",
        "aten.transpose": "transpose.int",
        "aten.squeeze": "squeeze.default squeeze.dim squeeze.dims",
        "aten.select": "select.int",
        "aten.narrow": "slice.Tensor",
    },
    Rule.PRODUCT: {
        "np.matmul": "mm.default bmm.default mv.default dot.default",
        "aten.addmm": "addmm.default baddbmm.default",
    },
    Rule.FACTORY: {
        **{f"aten.{name}": f"{name}.default" for name in ("full", "full_like", "scalar_tensor")},
        "np.arange": "arange.default arange.start arange.start_step",
    },
}

# By the operator's name as it prints, such as "aten.add.Tensor".
SPELLINGS = {
    f"aten.{name}": Spelling(function, rule)
    for rule, functions in _TABLE.items()
    for function, names in functions.items()
    for name in names.split()
} | {"prims.convert_element_type.default": Spelling("aten.same", Rule.PLAIN)}

# Not all that PyTorch could decompose: an operator whose parts are not all taken is faster whole.
_DECOMPOSED = """
    _softmax _softmax_backward_data _log_softmax _log_softmax_backward_data _safe_softmax
    native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward
    gelu gelu_backward silu silu_backward elu elu_backward leaky_relu leaky_relu_backward hardtanh hardtanh_backward
    softplus softplus_backward sigmoid_backward tanh_backward threshold_backward native_dropout_backward
    mse_loss mse_loss_backward masked_fill stack zeros zeros_like ones ones_like new_zeros new_ones new_full
"""


def decompositions() -> dict[Any, Any]:
    found = get_decompositions([getattr(torch.ops.aten, name) for name in _DECOMPOSED.split()])
    return {**found, torch.ops.aten.var_mean.correction: _var_mean}


def _var_mean(x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    """As a normalisation uses it, with the mean worked out once."""
    if correction != 0 or not keepdim or x.dtype not in (torch.float32, torch.float64):
        return torch.var(x, dim, correction=correction, keepdim=keepdim), torch.mean(x, dim, keepdim)
    mean = torch.mean(x, dim, keepdim)
    centred = x - mean
    return torch.mean(centred * centred, dim, keepdim), mean
