"""The operators of ATen that have a spelling in NumPy."""

from enum import Enum, auto
from typing import NamedTuple


class Rule(Enum):
    """What an operator's operands are cast to."""

    # The result's dtype, or float32 for a half. NumPy would promote in other ways.
    ARITHMETIC = auto()
    # The dtype that PyTorch promotes them to.
    COMPARISON = auto()
    # The rest take their operands as they are.
    PLAIN = auto()
    PRODUCT = auto()
    # It checks indices that come from data.
    INDEXED = auto()
    # It is told the result's dtype.
    FACTORY = auto()


class Spelling(NamedTuple):
    """`function` is under `np`, or under the name of a module in operators/. It is also given the `keywords`."""

    function: str
    rule: Rule
    keywords: tuple[str, ...] = ()


def _namesakes(module: str, names: str, overloads: str = "default") -> dict[str, str]:
    """Functions that are called as their operators are."""
    return {f"{module}.{name}": " ".join(f"{name}.{one}" for one in overloads.split()) for name in names.split()}


_ATTENTION = {
    "on_host": "flash_attention_for_cpu",
    "flash": "flash_attention",
    "efficient": "efficient_attention",
    "cudnn": "cudnn_attention",
}
# Each has an operator for two axes and one for three.
_POOLING = {
    "max_pool{}d_with_indices": "max_pool",
    "max_pool{}d_with_indices_backward": "max_pool_backward",
    "adaptive_max_pool{}d": "adaptive_max_pool",
    "adaptive_max_pool{}d_backward": "max_pool_backward",
    "avg_pool{}d": "avg_pool",
    "avg_pool{}d_backward": "avg_pool_backward",
    "_adaptive_avg_pool{}d": "adaptive_avg_pool",
    "_adaptive_avg_pool{}d_backward": "adaptive_avg_pool_backward",
}

_TABLE = {
    Rule.ARITHMETIC: {
        **_namesakes("np", "abs exp exp2 expm1 log log2 log10 log1p logaddexp sqrt reciprocal floor ceil trunc round"),
        **_namesakes("np", "sin cos tan sinh cosh tanh asin acos atan atan2 asinh acosh atanh hypot"),
        **_namesakes("np", "maximum fmax fmin bitwise_not"),
        **_namesakes("np", "bitwise_and bitwise_or bitwise_xor remainder fmod copysign", "Tensor Scalar"),
        **_namesakes("aten", "rsqrt erf erfc sigmoid relu sign cumsum cat"),
        **_namesakes("aten", "add sub rsub", "Tensor Scalar"),
        "np.multiply": "mul.Tensor mul.Scalar",
        "np.divide": "div.Tensor div.Scalar true_divide.Tensor true_divide.Scalar",
        "np.floor_divide": "floor_divide.default",
        "np.negative": "neg.default",
        "np.power": "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar",
        "np.where": "where.self",
        "aten.div": "div.Tensor_mode div.Scalar_mode",
        "aten.clamp": "clamp.default clamp.Tensor clamp_min.default clamp_min.Tensor",
        "np.minimum": "minimum.default clamp_max.default clamp_max.Tensor",
        "aten.sum": "sum.default sum.dim_IntList",
        "aten.prod": "prod.default prod.dim_int",
        "aten.mean": "mean.default mean.dim",
        "aten.var": "var.correction",
        "aten.amax": "amax.default max.default",
        "aten.amin": "amin.default min.default",
    },
    Rule.COMPARISON: {
        "np.equal": "eq.Tensor eq.Scalar",
        "np.not_equal": "ne.Tensor ne.Scalar",
        "np.less": "lt.Tensor lt.Scalar",
        "np.less_equal": "le.Tensor le.Scalar",
        "np.greater": "gt.Tensor gt.Scalar",
        "np.greater_equal": "ge.Tensor ge.Scalar",
    },
    Rule.PLAIN: {
        **_namesakes("np", "isnan isinf signbit logical_and logical_or logical_xor logical_not tril triu"),
        **_namesakes("aten", "any all", "default dim dims"),
        **_namesakes("aten", "isneginf argmax argmin flip roll expand constant_pad_nd copy"),
        **_namesakes("aten", "select_scatter slice_scatter select_backward slice_backward"),
        "indexing.nll_loss_backward": "nll_loss_backward.default nll_loss2d_backward.default",
        "np.tile": "repeat.default",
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
        **_namesakes("convolutions", "convolution convolution_backward"),
        **{
            f"attention.{form}{way}": f"_scaled_dot_product_{name}{way}.default"
            for form, name in _ATTENTION.items()
            for way in ("", "_backward")
        },
    },
    Rule.INDEXED: {
        **_namesakes("indexing", "embedding embedding_dense_backward gather index_select index_add index_copy"),
        **_namesakes("indexing", "scatter_add"),
        **_namesakes("indexing", "scatter", "src value"),
        **_namesakes("indexing", "scatter_reduce", "two"),
        **_namesakes("indexing", "index_fill", "int_Scalar int_Tensor"),
        "indexing.index": "index.Tensor _unsafe_index.Tensor",
        "indexing.index_put": "index_put.default _unsafe_index_put.default",
        "indexing.nll_loss_forward": "nll_loss_forward.default nll_loss2d_forward.default",
    },
    Rule.FACTORY: {
        **_namesakes("aten", "full full_like scalar_tensor"),
        "np.arange": "arange.default arange.start arange.start_step",
    },
}

# By the operator's name as it prints, such as "aten.add.Tensor".
SPELLINGS = {
    f"aten.{name}": Spelling(function, rule)
    for rule, functions in _TABLE.items()
    for function, names in functions.items()
    for name in names.split()
} | {
    # Decompositions leave these behind.
    "prims.convert_element_type.default": Spelling("aten.same", Rule.PLAIN),
    "prims.fma.default": Spelling("aten.fma", Rule.ARITHMETIC),
}
SPELLINGS |= {
    f"aten.{name.format(rank)}.default": Spelling(f"pooling.{function}", Rule.PLAIN, (f"rank={rank}",))
    for name, function in _POOLING.items()
    for rank in (2, 3)
}
