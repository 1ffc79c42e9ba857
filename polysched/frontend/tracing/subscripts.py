"""Composing the subscripts of views, where some of them depend on data."""

from collections.abc import Mapping
from functools import reduce

from polysched.errors import Unsupported
from polysched.model.dtypes import INT64, DType
from polysched.model.expressions import Apply, Expression, IndexValue, rewrite, where
from polysched.model.index import Index, index

Subscript = Index | Expression


def substituted(subscript: Subscript, values: Mapping[str, Subscript]) -> Subscript:
    """`subscript` with variables replaced. It becomes an expression if one that depends on data goes in."""
    if isinstance(subscript, Expression):
        return rewrite(subscript, lambda n: _number(n.value, values, n.dtype) if isinstance(n, IndexValue) else n)
    if isinstance(name := subscript.atom, str):
        return values.get(name, subscript)
    used = {name: value for name, value in values.items() if name in subscript.variables}
    plain = {name: value for name, value in used.items() if isinstance(value, Index)}
    return subscript.substitute(plain) if len(plain) == len(used) else _number(subscript, values, INT64)


def _number(value: Index, values: Mapping[str, Subscript], dtype: DType = INT64) -> Expression:
    plain = {name: part for name, part in values.items() if isinstance(part, Index)}
    if value.variables.isdisjoint(values.keys() - plain.keys()):
        return IndexValue(dtype, value.substitute(plain))
    parts: list[Expression] = [IndexValue(INT64, index(value.constant))] if value.constant else []
    for atom, factor in value.terms:
        if isinstance(atom, str):
            part = values.get(atom, index(atom))
            part = IndexValue(INT64, part) if isinstance(part, Index) else part
        elif atom.operator == "select" and atom.operands[0].variables.isdisjoint(values):
            part = where(atom.operands[0], *(_number(operand, values) for operand in atom.operands[1:]))
        elif atom.operator in _UFUNCS:
            part = _folded(_UFUNCS[atom.operator], [_number(operand, values) for operand in atom.operands])
        else:
            raise Unsupported(f"an index array on a view with the subscript {value}")
        parts.append(part if factor == 1 else _folded("multiply", [part, IndexValue(INT64, index(factor))]))
    return _folded("add", parts)


_UFUNCS = {"mul": "multiply", "div": "floor_divide", "mod": "remainder", "min": "minimum", "max": "maximum"}


def _folded(operation: str, operands: list[Expression]) -> Expression:
    return reduce(lambda a, b: Apply(INT64, operation, (a, b)), operands)
