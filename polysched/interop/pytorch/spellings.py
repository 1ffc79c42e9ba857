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
    # It is told the result's dtype.
    FACTORY = auto()


class Spelling(NamedTuple):
    """`function` is under `np`, or under `aten` for the module of that name beside this one."""

    function: str
    rule: Rule


def _namesakes(module: str, names: str, overloads: str = "default") -> dict[str, str]:
    """Functions that are called as their operators are."""
    return {f"{module}.{name}": " ".join(f"{name}.{one}" for one in overloads.split()) for name in names.split()}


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
