"""Short ways to build the expressions that operations are made of."""

from collections.abc import Mapping
from functools import partial, reduce

from polysched.analysis.evaluation import as_dtype
from polysched.model.dtypes import BOOL, INT64, DType
from polysched.model.expressions import (
    Apply,
    Checked,
    Constant,
    Element,
    Expression,
    IndexValue,
    Reported,
    apply,
    constant,
    rewrite,
    subscript_value,
    test,
    where,
)
from polysched.model.index import CONDITIONS, TRUE, Call, Index, all_of, index

Subscript = Index | Expression
_UFUNCS = {"mul": "multiply", "div": "floor_divide", "mod": "remainder", "min": "minimum", "max": "maximum"}


def cast(value: Expression, dtype: DType) -> Expression:
    if value.dtype == dtype:
        return value
    if isinstance(value, Constant):
        return constant(as_dtype(value.value, dtype), dtype)
    return Apply(dtype, "cast", (value,))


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


def substituted(subscript: Subscript, values: Mapping[str, Subscript]) -> Subscript:
    """`subscript` with variables replaced. It becomes an expression if one that depends on data goes in."""
    if isinstance(subscript, Expression):
        return rewrite(subscript, lambda n: as_expression(n.value, values, n.dtype) if isinstance(n, IndexValue) else n)
    if isinstance(name := subscript.atom, str):
        return values.get(name, subscript)
    used = {name: value for name, value in values.items() if name in subscript.variables}
    plain = {name: value for name, value in used.items() if isinstance(value, Index)}
    return subscript.substitute(plain) if len(plain) == len(used) else as_expression(subscript, values)


def as_expression(value: Index, values: Mapping[str, Subscript], dtype: DType = INT64) -> Expression:
    """`value` as a number of `dtype`, with its variables replaced by indices or by int64 expressions."""
    plain = {name: part for name, part in values.items() if isinstance(part, Index)}
    if all(name in plain or name not in values for name in value.variables):
        return IndexValue(dtype, value.substitute(plain))
    if isinstance(value.atom, Call) and value.atom.operator in CONDITIONS:
        return cast(_truth(value.atom, values), dtype)
    parts: list[Expression] = [IndexValue(INT64, index(value.constant))] if value.constant else []
    for atom, factor in value.terms:
        if isinstance(atom, str):
            part = values.get(atom, index(atom))
            part = subscript_value(part)
        elif atom.operator == "select":
            condition, *sides = atom.operands
            part = where(as_expression(condition, values, BOOL), *(as_expression(side, values) for side in sides))
        elif atom.operator in CONDITIONS:
            part = as_expression(index(atom), values)
        else:
            operands = [as_expression(operand, values) for operand in atom.operands]
            part = reduce(partial(apply, _UFUNCS[atom.operator]), operands)
        parts.append(part if factor == 1 else apply("multiply", part, IndexValue(INT64, index(factor))))
    return cast(reduce(partial(apply, "add"), parts), dtype)


def _truth(condition: Call, values: Mapping[str, Subscript]) -> Expression:
    if condition.operator in ("ge", "eq"):
        sides = (as_expression(side, values) for side in condition.operands[0].sides())
        return test("greater_equal" if condition.operator == "ge" else "equal", *sides)
    parts = [as_expression(operand, values, BOOL) for operand in condition.operands]
    if condition.operator == "not":
        return negate(parts[0])
    return reduce(partial(test, f"logical_{condition.operator}"), parts)
