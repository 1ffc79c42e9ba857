"""Closed forms: values that NumPy computes, but that follow from sizes and positions alone.

`np.minimum(i + 1, n - 1)`, `np.arange(n) % 5` and `int(np.ceil(n / 4))` each have one, and so are affine subscripts.
"""

from collections.abc import Callable
from typing import NamedTuple

from polysched.model.dtypes import FLOAT64, INT64
from polysched.model.expressions import Apply, Constant, Element, Expression, IndexValue
from polysched.model.index import Index, at_least, index, maximum, minimum, select

# Far below 2**53, so that float64 holds every quotient closely enough to round it the right way.
_LARGEST_CONSTANT = 2**20
_MOST_CALLS = 8

_WHOLE: dict[str, Callable[..., Index]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "floor_divide": lambda a, b: a // b,
    "remainder": lambda a, b: a % b,
    "negative": lambda a: -a,
    "absolute": lambda a: maximum(a, -a),
    "minimum": minimum,
    "maximum": maximum,
}


class ClosedForm(NamedTuple):
    """`numerator / denominator`, where the numerator is affine."""

    numerator: Index
    denominator: int = 1


def closed_form(value: Expression, load: Callable[[Element], ClosedForm | None]) -> ClosedForm | None:
    """The closed form of `value`, if it has a small one. `load` gives those of the elements that it reads."""
    if value.dtype not in (INT64, FLOAT64):
        return None
    found = None
    match value:
        case Element():
            return load(value)
        case IndexValue():
            found = ClosedForm(value.value)
        case Constant() if abs(float(value.value)) <= _LARGEST_CONSTANT and value.value == int(value.value):
            found = ClosedForm(index(int(value.value)))
        case Apply() if value.operation != "where":
            operands = []
            for operand in value.operands:
                if (known := closed_form(operand, load)) is None:
                    return None
                operands.append(known)
            found = _applied(value, operands)
    return found if found is not None and _is_small(found) else None


def _applied(node: Apply, operands: list[ClosedForm]) -> ClosedForm | None:
    top, bottom = operands[0].numerator, operands[0].denominator
    if node.operation == "cast" and node.dtype == FLOAT64:
        return operands[0]
    if node.operation in ("floor", "ceil", "trunc", "cast"):
        down, up = top // bottom, -(-top // bottom)
        return ClosedForm({"floor": down, "ceil": up}.get(node.operation) or select(at_least(top, 0), down, up))
    if any(operand.denominator != 1 for operand in operands):
        return None
    divisor = operands[-1].numerator
    if node.operation in ("divide", "floor_divide", "remainder") and not (divisor.is_constant and divisor.constant > 0):
        return None
    if node.operation == "divide":
        return ClosedForm(top, divisor.constant)
    return ClosedForm(_WHOLE[node.operation](*(x.numerator for x in operands))) if node.operation in _WHOLE else None


def _is_small(found: ClosedForm) -> bool:
    value = found.numerator
    numbers = (value.constant, *(factor for _, factor in value.terms))
    return value.is_affine and max(map(abs, numbers)) < 2**31 and len(list(value.calls())) <= _MOST_CALLS
