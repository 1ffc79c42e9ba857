"""Short ways to build the expressions that operations are made of."""

from __future__ import annotations

from functools import partial, reduce

import numpy as np

from polysched.model.dtypes import BOOL, DType
from polysched.model.expressions import (
    Apply,
    Checked,
    Constant,
    Element,
    Expression,
    IndexValue,
    Reported,
    constant,
    rewrite,
    where,
)
from polysched.model.index import TRUE, Index, all_of


def cast(value: Expression, dtype: DType) -> Expression:
    if value.dtype == dtype:
        return value
    if isinstance(value, Constant):
        return constant(np.asarray(value.value).astype(dtype), dtype)
    return Apply(dtype, "cast", (value,))


def apply(operation: str, *operands: Expression) -> Expression:
    """An operation whose result has the type of its operands."""
    return Apply(operands[0].dtype, operation, operands)


def test(operation: str, *operands: Expression) -> Expression:
    return Apply(BOOL, operation, operands)


def both(*conditions: Expression | None) -> Expression | None:
    """The conjunction of the conditions that are not None, if there are any."""
    given = [condition for condition in conditions if condition is not None]
    return reduce(partial(test, "logical_and"), given) if given else None


def masked_check(check: Checked, active: Expression | None) -> Checked:
    """`check`, reporting no fault where `active` is false. Its value there is still safe."""
    if active is None:
        return check
    safe = check.value if isinstance(check, Reported) else where(check.valid, check.value, constant(0, check.dtype))
    return type(check)(check.dtype, safe, any_holds(check.valid, negate(active)), check.message)


def guarded(value: Expression, guard: Index) -> Expression:
    """`value`, touching no memory and reporting no fault where `guard` is false. What it is worth there is open."""

    def change(node: Expression) -> Expression:
        if isinstance(node, Element):
            return Element(node.dtype, node.array, node.subscripts, all_of(node.guard, guard))
        return masked_check(node, IndexValue(BOOL, guard)) if isinstance(node, Checked) else node

    return value if guard == TRUE else rewrite(value, change)


def negate(condition: Expression) -> Expression:
    return test("logical_not", condition)


def any_holds(*conditions: Expression) -> Expression:
    return reduce(partial(test, "logical_or"), conditions)
