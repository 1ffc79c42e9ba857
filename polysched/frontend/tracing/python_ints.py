"""The forms of a traced Python int: an index, one int64, or the two limbs of 128 bits.

The low limb of a sum or a product is that of the low limbs, and needs no check. Overflow is reported with the high
limb. So `(h * 31 + c) % 2**32` is right however large `h` is, and costs what it would in int64.

A sum that a loop carries would not be a fold in two limbs, for each addition may carry from one into the other. So it
keeps a *coarse* sum instead of the high limb: that of each term's upper 32 bits. This is within 2**32 a term of the
true sum, and the low limb supplies the rest. Both are plain sums of int64. Where the terms have two limbs, their high
limbs are added up in the same way, which takes two more sums.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from polysched.errors import Unsupported
from polysched.frontend.tracing import int_bounds
from polysched.frontend.tracing.builders import cast
from polysched.frontend.tracing.intervals import interval
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import Size, Tensor, Wide, scalar
from polysched.model.arithmetic.wide import INT64_MAX, WIDE_MAX, words
from polysched.model.dtypes import BOOL, FLOAT64, INT64, UINT64, DType
from polysched.model.expressions import Apply, Expression, IndexValue, apply, constant, test
from polysched.model.index import Index, at_least, index

ZERO_LIMB = constant(0, INT64)
_HALF_LIMB = 32
TOO_WIDE = "a Python integer needs more than 128 bits"
WIDE_SUMS = 3
# By the number of coarse sums: how large each term counts as. So the bound shows how many terms there are.
_TERMS = {1: INT64_MAX + 1, WIDE_SUMS: WIDE_MAX + 1}
_MOST_TERMS = 2**31


def is_wide(value: Any) -> bool:
    """Whether an integer that is `legalised` needs two limbs."""
    if isinstance(value, Tensor):
        return value.wide is not None
    return isinstance(value, int) and not -INT64_MAX - 1 <= value <= INT64_MAX


def abs_bound(recorder: Recorder, value: Any) -> Index:
    """A bound on the absolute value of an integer. See `int_bounds`."""
    if isinstance(value, Size):
        return int_bounds.index_bound(recorder.facts, value.value)
    if not isinstance(value, Tensor):
        return index(abs(int(value)))
    if value.abs_bound is None:
        return index(int(interval(recorder, value.at()).magnitude))
    return int_bounds.resolved_bound(recorder.facts, value.abs_bound)


def common_bound(recorder: Recorder, *values: Any) -> Index:
    return int_bounds.max_bound(recorder.facts, *(abs_bound(recorder, value) for value in values))


def is_computable(recorder: Recorder, value: Index) -> bool:
    """Whether a kernel can compute an index in int64. If it depends on the sizes, that is then required."""
    facts = recorder.facts
    if value.atom in facts.sizes.names:
        return True
    peak = int_bounds.peak_bound(facts, value)
    if isinstance(value.atom, str) and not peak.is_constant:  # An iterator between sizes.
        return True
    # An integer argument with no example may well be a seed or a modulus, and the host can spare it any requirement.
    is_known = peak.variables <= {*facts.extents, *facts.examples}
    is_open = not (facts.varies(value) or int_bounds.is_small_affine(value) or is_known)
    is_within = int_bounds.proved_within if is_open else int_bounds.assume_within
    return is_within(facts, peak, INT64_MAX)


def legalised(recorder: Recorder, value: Any) -> Any:
    """`value`, unless it is a `Size` that is too large for a kernel's indices. The host then computes its limbs."""
    if not isinstance(value, Size) or is_computable(recorder, value.value):
        return value
    facts = recorder.facts
    if facts.varies(value.value):
        hint = "Bound it, with min or a remainder."
        raise Unsupported(f"an index that may need more than 64 bits ({value.value})", hint=hint)
    exact = facts.sizes.expand(value.value)

    def derived_size(part: Index) -> Index:
        facts.sizes, name = facts.sizes.derive(part, "bits", frozenset(facts.iterators))
        return name

    if value.boolean:
        return scalar(recorder, IndexValue(BOOL, at_least(derived_size(exact), 1)), weak=True)
    int_bounds.require_wide(facts, exact)

    # A size is never negative, so it takes two of them to carry a limb.
    shifted = list(accumulate([2**_HALF_LIMB] * 3, operator.floordiv, initial=exact))

    def limb(position: int) -> Expression:
        lower, upper = (IndexValue(INT64, derived_size(part % 2**_HALF_LIMB)) for part in shifted[2 * position :][:2])
        return apply("bitwise_or", apply("left_shift", upper, constant(_HALF_LIMB, INT64)), lower)

    bound = abs_bound(recorder, value)
    if int_bounds.proved_within(facts, bound, INT64_MAX):
        return narrow_int(recorder, limb(0), bound)
    return wide_int(recorder, limb(1), limb(0), bound)


def narrow_int(recorder: Recorder, value: Expression, bound: Index) -> Tensor:
    return replace(scalar(recorder, value, weak=True), abs_bound=bound)


def wide_int(recorder: Recorder, high: Expression, low: Expression, bound: Index) -> Tensor:
    return with_limbs(recorder, Wide(scalar(recorder, high, weak=True), scalar(recorder, low, weak=True)), bound)


def with_limbs(recorder: Recorder, wide: Wide, bound: Index) -> Tensor:
    fits = test("equal", wide.high.at(), sign_limb(wide.low.at()))
    narrow = recorder.checked(wide.low.at(), fits, "a Python integer does not fit int64")
    return replace(narrow_int(recorder, narrow, bound), wide=wide)


def coarse_count(value: Any) -> int:
    """How many coarse sums an int has: none, one, or `WIDE_SUMS`."""
    return len(value.wide.coarse) if isinstance(value, Tensor) and value.wide is not None else 0


def coarse_limit(count: int) -> int:
    """The bound up to which `count` coarse sums tell the true one."""
    return _TERMS[count] * _MOST_TERMS - 1


def coarse_bound(recorder: Recorder, value: Any, count: int) -> Index:
    """The bound of an int that has `count` coarse sums, or what any other int counts as when added to one."""
    return abs_bound(recorder, value) if coarse_count(value) == count else index(_TERMS[count])


def coarse_of(recorder: Recorder, value: Any, count: int) -> list[Expression]:
    if coarse_count(value) == count:
        return [part.at() for part in value.wide.coarse]
    high, low = limbs_of(recorder, value)
    if count == 1:
        return [_upper_half(low)]
    unsigned = apply("bitwise_and", _upper_half(low), constant(2**_HALF_LIMB - 1, INT64))
    return [unsigned, high, _upper_half(high)]


def coarse_int(recorder: Recorder, coarse: Sequence[Tensor], low: Tensor, bound: Index) -> Tensor:
    high = _carries(coarse[0].at(), low.at())
    if len(coarse) == WIDE_SUMS:
        highs = (_carries(coarse[2].at(), coarse[1].at()), coarse[1].at())
        beyond = Apply(INT64, "wide_add_high", (*highs, *split(high)))
        high = apply("add", highs[1], high)
        high = recorder.checked(high, test("equal", beyond, sign_limb(high)), TOO_WIDE)
    return with_limbs(recorder, Wide(scalar(recorder, high, weak=True), low, tuple(coarse)), bound)


def _upper_half(limb: Expression) -> Expression:
    return apply("right_shift", limb, constant(_HALF_LIMB, INT64))


def _carries(coarse: Expression, wrapped: Expression) -> Expression:
    """The high limb of a sum of limbs, from the sum of their upper halves and from its low limb."""
    lower = apply("left_shift", coarse, constant(_HALF_LIMB, INT64))
    return Apply(INT64, "wide_add_high", (_upper_half(coarse), lower, *split(apply("subtract", wrapped, lower))))


def sign_limb(low: Expression) -> Expression:
    return apply("right_shift", low, constant(63, INT64))


def limbs_of(recorder: Recorder, value: Any) -> tuple[Expression, Expression]:
    """The high and the low limb of an integer or a bool, Python's or a NumPy scalar."""
    value = legalised(recorder, value)
    if isinstance(value, Size):
        return split(IndexValue(BOOL if value.boolean else INT64, value.value))
    if isinstance(value, Tensor):
        return split(value.at()) if value.wide is None else (value.wide.high.at(), value.wide.low.at())
    if not -WIDE_MAX - 1 <= int(value) <= WIDE_MAX:
        raise Unsupported("an integer of more than 128 bits beside a traced one", hint="Make it a float.")
    high, low = words(int(value))
    return constant(high, INT64), constant(low, INT64)


def split(value: Expression) -> tuple[Expression, Expression]:
    low = cast(value, INT64)
    return sign_limb(low) if value.dtype.kind == "i" else ZERO_LIMB, low


def wide_as(recorder: Recorder, value: Tensor, dtype: DType) -> Expression | None:
    """An int that may be no int64 as a float64, a bool or a uint64. None for other types, which need it to be one."""
    if value.as_float is not None:
        return value.as_float.at() if dtype == FLOAT64 else cast(value.as_float.at(), BOOL) if dtype == BOOL else None
    high, low = limbs_of(recorder, value)
    if dtype == FLOAT64:
        return Apply(FLOAT64, "wide_to_float", (high, low))
    if dtype == UINT64:
        fits = test("equal", high, ZERO_LIMB)
        return recorder.checked(cast(low, UINT64), fits, "a Python integer does not fit uint64")
    return cast(apply("bitwise_or", high, low), BOOL) if dtype == BOOL else None


def compared(operation: str, a: tuple[Expression, Expression], b: tuple[Expression, Expression]) -> Expression:
    """Two integers by their limbs. The low ones decide only between equal high ones."""
    by_low = test(operation, cast(a[1], UINT64), cast(b[1], UINT64))
    return Apply(BOOL, "where", (test("equal", a[0], b[0]), by_low, test(operation, a[0], b[0])))
