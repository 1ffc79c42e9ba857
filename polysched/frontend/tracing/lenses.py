"""Lenses: views that see the bytes of an array as another dtype, as `z.real` and `x.view(np.int64)` do.

An array has one dtype in the model. So an element of such a view is an expression of the array's own elements, made of
three steps: to take a half of a value, to join two halves, and to `view` its bits as another dtype of their size.

    z.imag[i]            imag(z[i])
    x.view(complex)[i]   complex(x[2*i], x[2*i + 1])
    z.view(float)[i]     imag(z[i // 2]) if i % 2 else real(z[i // 2])

Each step can be undone, which turns a write through the view into writes to the array:

    z.imag[i] = v        z[i] = complex(real(z[i]), v)
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from polysched.errors import InternalError
from polysched.frontend.tracing.builders import Subscript, both, cast, negate, substituted
from polysched.model.arithmetic.complexes import part
from polysched.model.dtypes import BOOL, COMPLEX128, INT64, DType, is_complex, part_type
from polysched.model.expressions import (
    Apply,
    Element,
    Expression,
    IndexValue,
    apply,
    constant,
    postorder,
    rewrite,
    substitute,
    variables_of,
    where,
)
from polysched.model.index import Index, index


class Lens(NamedTuple):
    """The `value` of a view's element at the point `axes(rank)`. It starts so many `bytes` into an array's element."""

    value: Expression
    bytes: Subscript

    def moved(self, values: Mapping[str, Subscript]) -> "Lens":
        return Lens(moved(self.value, values), substituted(self.bytes, values))


class Store(NamedTuple):
    target: Element
    value: Expression
    mask: Expression | None


def moved(value: Expression, values: Mapping[str, Subscript]) -> Expression:
    """`value` with variables replaced. Where that decides which half is meant, only that one stays."""

    def change(node: Expression) -> Expression:
        match node:
            case Element():
                subscripts = (substituted(at, values) if isinstance(at, Index) else at for at in node.subscripts)
                return Element(node.dtype, node.array, tuple(subscripts), node.guard)
            case IndexValue():
                found = substituted(node, values)
                assert isinstance(found, Expression)
                return found
            case Apply(_, "where", (Apply(_, "cast", (IndexValue(_, odd),)), upper, lower)) if odd.is_constant:
                return upper if odd.constant else lower
        return node

    return rewrite(value, change)


def seen_as(value: Expression, dtype: DType) -> Expression:
    """The bits of `value` as another dtype of their size."""
    if isinstance(value, Apply) and value.operation == "view":
        value = value.operands[0]
    return value if value.dtype == dtype else Apply(dtype, "view", (value,))


def _unsigned(itemsize: int) -> DType:
    return np.dtype(f"u{itemsize}")


def halves(value: Expression) -> tuple[Expression, Expression]:
    """What lies at the lower addresses, and what at the upper. All targets are little-endian."""
    if is_complex(value.dtype):
        return part("real", value), part("imag", value)
    bits, half = seen_as(value, _unsigned(value.dtype.itemsize)), _unsigned(value.dtype.itemsize // 2)
    return cast(bits, half), cast(apply("right_shift", bits, constant(8 * half.itemsize, bits.dtype)), half)


def half_at(position: Index, value: Expression) -> Expression:
    """The lower half of `value` where `position` is even, and else the upper."""
    lower, upper = halves(value)
    return where(cast(IndexValue(INT64, position % 2), BOOL), upper, lower)


def joined(lower: Expression, upper: Expression, dtype: DType) -> Expression:
    """The value with these halves."""
    if is_complex(dtype):
        return Apply(dtype, "complex", (seen_as(lower, part_type(dtype)), seen_as(upper, part_type(dtype))))
    bits = _unsigned(dtype.itemsize)
    low, high = (cast(seen_as(half, _unsigned(dtype.itemsize // 2)), bits) for half in (lower, upper))
    shifted = apply("left_shift", high, constant(4 * dtype.itemsize, bits))
    return seen_as(apply("bitwise_or", low, shifted), dtype)


def twice_as_wide(dtype: DType) -> DType:
    """A dtype that holds the bits of two of these."""
    return COMPLEX128 if dtype.itemsize == 8 else _unsigned(2 * dtype.itemsize)


def by_position(
    target: Expression, extents: Mapping[str, Index]
) -> Iterator[tuple[tuple[Index, ...], dict[str, Index]]]:
    """Parts of a write over `extents`, by the variable of each axis, in which no axis decides which half is meant.

    Each has its extents, and the values of the variables. The even and the odd positions of an axis go apart, so that
    no two points of a part write to one element.
    """
    parities = [node.operands[0] for node in postorder([target]) if isinstance(node, Apply) and _is_choice(node)]
    for name, extent in extents.items():
        even = {name: index(name) * 2}
        if any(name in variables_of(x) and name not in variables_of(substitute(x, even)) for x in parities):
            for first in 0, 1:
                step = {name: index(name) * 2 + first}
                for own, values in by_position(moved(target, step), {**extents, name: (extent + 1 - first) // 2}):
                    yield own, values | {name: step[name].substitute(values)}
            return
    yield tuple(extents.values()), {}


def _is_choice(node: Apply) -> bool:
    return node.operation == "where" and isinstance(node.operands[0], Apply) and node.operands[0].operation == "cast"


def stores(target: Expression, value: Expression, mask: Expression | None = None) -> Iterator[Store]:
    """The writes to elements, one after another, that give a lens's `target` this value where `mask` holds."""
    match target:
        case Element():
            yield Store(target, value, mask)
        case Apply(_, "view", (inner,)):
            yield from stores(inner, seen_as(value, inner.dtype), mask)
        case Apply(_, "where", (is_odd, upper, lower)):
            yield from stores(lower, value, both(mask, negate(is_odd)))
            yield from stores(upper, value, both(mask, is_odd))
        case Apply(_, "complex", (lower, upper)) | Apply(
            _, "bitwise_or", (Apply(_, "cast", (lower,)), Apply(_, "left_shift", (Apply(_, "cast", (upper,)), _)))
        ):
            for half, new in zip((lower, upper), halves(value), strict=True):
                yield from stores(half, new, mask)
        case Apply(_, "imag", (whole,)) | Apply(_, "cast", (Apply(_, "right_shift", (whole, _)),)):
            yield from stores(whole, joined(halves(whole)[0], value, whole.dtype), mask)
        case Apply(_, "real" | "cast", (whole,)):
            yield from stores(whole, joined(value, halves(whole)[1], whole.dtype), mask)
        case _:
            raise InternalError("a write is to an expression that is no lens")
