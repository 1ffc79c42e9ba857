"""The checks that a call makes on its scalar arguments, such as that of `1.0 / alpha`, in Python and in C.

Each node of a check gets a variable. Python spells them all, as `model.evaluation` computes them. C spells those that
its operators and <math.h> have with NumPy's meaning.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from polysched.codegen.c.float_operations import C_FUNCTIONS
from polysched.model.arithmetic.wide import WIDE_OPERATIONS
from polysched.model.dtypes import BOOL, FLOAT32, FLOAT64, HALVES, DType, is_complex, is_float, is_inexact
from polysched.model.expressions import Apply, Checked, Constant, Expression, IndexValue, Scalar, postorder

# Spells a `Scalar` or an `IndexValue`.
Leaf = Callable[[Scalar | IndexValue], str]

_NOT_UFUNCS = {
    "cast": "{0}",
    "where": "{1} if {0} else {2}",
    "erf": "math.erf({0})",
    "erfc": "math.erfc({0})",
    "modf_fraction": "np.modf({0})[0]",
    "frexp_mantissa": "np.frexp({0})[0]",
    "frexp_exponent": "np.frexp({0})[1]",
    "complex": "complex({0}, {1})",
    "scalar_multiply": "{0} * {1}",
}
_ON_ANY = {
    "less": "{0} < {1}", "less_equal": "{0} <= {1}", "greater": "{0} > {1}", "greater_equal": "{0} >= {1}",
    "equal": "{0} == {1}", "not_equal": "{0} != {1}", "logical_and": "{0} && {1}", "logical_or": "{0} || {1}",
    "logical_not": "!{0}", "logical_xor": "!{0} != !{1}", "where": "{0} ? {1} : {2}", "positive": "{0}",
    "bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}", "bitwise_xor": "{0} ^ {1}",
}  # fmt: skip
# Unsigned arithmetic wraps.
_ON_INTEGERS = {
    "add": "(uint64_t){0} + (uint64_t){1}", "subtract": "(uint64_t){0} - (uint64_t){1}",
    "multiply": "(uint64_t){0} * (uint64_t){1}", "absolute": "{0} > 0 ? (uint64_t){0} : 0 - (uint64_t){0}",
    "maximum": "{0} > {1} ? {0} : {1}", "minimum": "{0} < {1} ? {0} : {1}", "negative": "0 - (uint64_t){0}",
}  # fmt: skip
_ON_FLOATS = {
    "add": "{0} + {1}", "subtract": "{0} - {1}", "multiply": "{0} * {1}", "divide": "{0} / {1}", "negative": "-{0}",
    "square": "{0} * {0}", "reciprocal": "1 / {0}", "isnan": "isnan({0})", "isinf": "isinf({0})",
    "isfinite": "isfinite({0})", "maximum": "isnan({0}) || {0} > {1} ? {0} : {1}",
    "minimum": "isnan({0}) || {0} < {1} ? {0} : {1}", "degrees": f"{{0}} * {math.degrees(1)}",
    "radians": f"{{0}} * {math.radians(1)}",
}  # fmt: skip
# A check is computed in double, where `nextafter` would take too small a step. `ldexp` takes an integer.
_LIBRARY = {name: function for name, function in C_FUNCTIONS.items() if name not in ("ldexp", "nextafter")}
_LIBRARY |= {name: name for name in ("cbrt", "hypot", "log10")}  # Kernels have helpers for these.
# The names from <math.h> that a check may use.
C_NAMES = (*_LIBRARY.values(), "isnan", "isinf", "isfinite", "NAN", "INFINITY")


def in_python(checks: Sequence[Checked], leaf: Leaf) -> Iterator[str]:
    variables = _variables(checks)
    for node, variable in variables.items():
        operands = [variables[child] for child in node.children]
        match node:
            case Checked():
                yield f"_require({variables[node.valid]}, {node.message!a})"
                continue
            case Constant():
                number = float(node.value) if is_float(node.dtype) else node.value.item()
                value = f"{type(number).__name__}('{number}')" if is_inexact(node.dtype) else repr(number)
            case Scalar() | IndexValue():
                value = leaf(node)
            case Apply(_, name) if name in WIDE_OPERATIONS:
                value = f"evaluate_wide({name!r}, [{', '.join(f'int({word})' for word in operands)}])"
            case Apply(dtype, "view"):
                value = f"{operands[0]}.view({dtype.name!r})"
            case Apply(dtype, "cast", (source,)) if is_complex(source.dtype) and dtype.kind not in "cb":
                value = f"{operands[0]}.real"
            case Apply(_, name):
                value = _NOT_UFUNCS.get(name, f"np.{name}({', '.join(operands)})").format(*operands)
        yield f"{variable} = _as({value}, {node.dtype.name!r})"


def in_c(checks: Sequence[Checked], leaf: Leaf, require: Callable[[str, str], str]) -> Iterator[str]:
    """For checks that pass `is_spelled_in_c`. The variables are volatile, so that no multiply fuses with an add."""
    variables = _variables(checks)
    for node, variable in variables.items():
        if isinstance(node, Checked):
            yield require(variables[node.valid], node.message)
            continue
        if isinstance(node, Scalar | IndexValue):
            value = leaf(node)
        else:
            form = _c_form(node)
            assert form is not None
            value = form.format(*(variables[child] for child in node.children))
        converted = f"({value}) != 0" if node.dtype == BOOL else f"({c_type(node.dtype)})({value})"
        yield f"const volatile {c_type(node.dtype)} {variable} = {converted};"


def is_spelled_in_c(check: Checked) -> bool:
    nodes = postorder([check.valid])
    inner = (node for node in nodes if not isinstance(node, Scalar | IndexValue))
    return not any(node.dtype in HALVES or is_complex(node.dtype) for node in nodes) and all(map(_c_form, inner))


def c_type(dtype: DType) -> str:
    special = {BOOL: "uint8_t", FLOAT32: "float", FLOAT64: "double", **dict.fromkeys(HALVES, "uint16_t")}
    return special.get(dtype, f"polysched_{dtype.name}" if is_complex(dtype) else f"{dtype.name}_t")


def _variables(checks: Sequence[Checked]) -> Mapping[Expression, str]:
    """Each check follows what it needs. No name of a user's starts with an underscore."""
    nodes = dict.fromkeys(node for check in checks for node in (*postorder([check.valid]), check))
    return {node: f"_v{number}" for number, node in enumerate(nodes)}


def _c_form(node: Expression) -> str | None:
    if isinstance(node, Constant):
        if not is_float(node.dtype):
            return f"{int(node.value) % 2**64}ULL"
        return repr(float(node.value)).replace("inf", "INFINITY").replace("nan", "NAN")
    assert isinstance(node, Apply)
    name, source = node.operation, node.operands[-1].dtype
    if name == "cast":  # C leaves open what becomes of a float that no integer holds.
        return None if is_float(source) and node.dtype.kind in "iu" else "{0}"
    if name in _ON_ANY:  # C would make a negative operand unsigned.
        return _ON_ANY[name] if name == "where" or node.operands[0].dtype == source else None
    if not is_float(source):
        return _ON_INTEGERS.get(name)
    if name in _LIBRARY:
        return f"{_LIBRARY[name]}({', '.join(['(double){}'] * len(node.operands))})"
    return _ON_FLOATS.get(name)
