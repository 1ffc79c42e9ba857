"""Arithmetic on Python's ints, which never wraps.

A result is an index if it follows from sizes and iterators, one int64 if its bound shows that it fits, and otherwise
two limbs, with a check that 128 bits are enough.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from polysched.analysis.intervals import Interval
from polysched.frontend.numpy.ufuncs import call_ufunc
from polysched.frontend.python.numbers.demanded_bits import low_bits
from polysched.frontend.tracing import int_bounds, python_ints
from polysched.frontend.tracing.conversions import converted, read
from polysched.frontend.tracing.dtype_rules import dtype_of
from polysched.frontend.tracing.intervals import interval
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import Size, Tensor, exact_index, scalar, size
from polysched.model.arithmetic.wide import INT64_MAX, WIDE_MAX, WORD, words
from polysched.model.dtypes import BOOL, FLOAT64, INT64
from polysched.model.expressions import COMPARISONS, Apply, Expression, apply, constant, test, where
from polysched.model.index import ONE, Index, all_of, any_of, at_least, equal, index, less, negation, product

_CONDITIONS: dict[str, Callable[[Index, Index], Index]] = {
    "less": less,
    "less_equal": lambda a, b: at_least(b, a),
    "greater": lambda a, b: less(b, a),
    "greater_equal": at_least,
    "equal": equal,
    "not_equal": lambda a, b: negation(equal(a, b)),
}
_LOGIC: dict[str, Callable[[Index, Index], Index]] = {
    "bitwise_and": all_of,
    "bitwise_or": any_of,
    "bitwise_xor": _CONDITIONS["not_equal"],
}
# A polynomial is multiplied out, so only small powers are indices.
_MOST_FACTORS = 8
_WIDE_BITS = 128
_BEYOND = index(WIDE_MAX + 1)


def on_ints(recorder: Recorder, ufunc: np.ufunc, operands: tuple[Any, ...]) -> Any:
    """An operator on Python ints and bools, of which at least one is traced."""
    name = ufunc.__name__
    logical = name in _LOGIC and all(dtype_of(value) == BOOL for value in operands)
    if all(isinstance(value, Size | int) for value in operands):
        indices = [recorder.facts.polynomial(exact_index(value)) for value in operands]
        is_test = name in COMPARISONS or logical
        exact = (_CONDITIONS | _LOGIC)[name](*indices) if is_test else _as_index(recorder, name, *indices)
        if exact is not None and stays_index(recorder, exact):
            return size(recorder, exact, boolean=is_test)
        if is_test and exact is not None and (settled := recorder.facts.settled("a condition", exact)) is not None:
            return settled
    if not logical:
        operands = tuple(converted(recorder, x, INT64, weak=True) if dtype_of(x) == BOOL else x for x in operands)
    if logical or name in COMPARISONS:
        return replace(call_ufunc(recorder, ufunc, *operands), weak=True)
    if name == "divide":
        return _true_quotient(recorder, *operands)
    if len(operands) == 1:
        return _unary(recorder, ufunc, python_ints.legalised(recorder, operands[0]))
    return _binary(recorder, ufunc, *operands)


def stays_index(recorder: Recorder, value: Index) -> bool:
    """The host computes with sizes, in any number of bits. What an iterator goes into must fit a kernel's int64."""
    if int_bounds.is_too_long(value):
        return False
    if not recorder.facts.varies(value):
        return True
    ends = [end for loop in recorder.facts.scope.loops for end in loop.span or ()]
    # Most are subscripts. Whoever reads one as a number asks again.
    is_plain = all(int_bounds.is_small_affine(part, 1) for part in (value, *ends))
    return is_plain or python_ints.is_computable(recorder, value)


def _as_index(recorder: Recorder, name: str, a: Index, b: Index | None = None) -> Index | None:
    """An operation on Python ints as an index expression, if there is one."""
    facts = recorder.facts
    if b is None:
        return facts.greatest(a, -a) if name == "absolute" else {"negative": -a, "positive": a, "invert": -a - 1}[name]
    count = b.constant if b.is_constant and 0 <= b.constant < _WIDE_BITS else None
    match name:
        case "add" | "subtract":
            return a + b if name == "add" else a - b
        case "multiply":
            return _multiplied([a, b])
        case "floor_divide" | "remainder":
            if facts.require("a division", negation(equal(b, 0))):
                return a // b if name == "floor_divide" else a % b
        case "power" if count is not None and count <= _MOST_FACTORS:
            return _multiplied([a] * count)
        case "power" if a.is_constant and a.constant == -1:
            return 1 - 2 * (b % 2)
        case "left_shift" | "right_shift" if count is not None:
            return a * (1 << count) if name == "left_shift" else a // (1 << count)
        case "bitwise_and" if b.is_constant and b.constant >= 0 and not b.constant & (b.constant + 1):
            return a % (b.constant + 1)
    return None


def _multiplied(factors: list[Index]) -> Index | None:
    result = ONE
    for factor in factors:
        if int_bounds.is_too_long(result := result * factor):
            return None
    return result


def span_of(recorder: Recorder, value: Any) -> Interval:
    """The least and the greatest value of a Python number."""
    if isinstance(value, int):
        return Interval(value, value)
    value = python_ints.legalised(recorder, value)
    if python_ints.is_wide(value):
        return Interval(-np.inf, np.inf)
    return interval(recorder, read(recorder, value, dtype_of(value)))


def is_natural(recorder: Recorder, value: Any) -> bool:
    if isinstance(value, Size) and recorder.facts.proves(at_least(value.value, 0)):
        return True
    return span_of(recorder, value).low >= 0


def dividing(recorder: Recorder, result: Expression, divisor: Any) -> Expression:
    """`result`, for which Python raises if `divisor` is zero."""
    if isinstance(divisor, Size) and recorder.facts.proves(divisor.truth):
        return result
    if span_of(recorder, divisor).excludes_zero:
        return result
    return recorder.raising(result, read(recorder, divisor, BOOL), "a Python number is divided by zero")


def is_exact_in_float(recorder: Recorder, value: Any) -> bool:
    if isinstance(value, int):
        return abs(value) <= WIDE_MAX and int(float(value)) == value
    if isinstance(value, Tensor) and value.as_float is not None:
        return True
    return int_bounds.assume_within(recorder.facts, python_ints.abs_bound(recorder, value), int_bounds.EXACT_IN_FLOAT)


def _true_quotient(recorder: Recorder, a: Any, b: Any) -> Tensor:
    """Python rounds the exact quotient, and not the operands."""
    if is_exact_in_float(recorder, a) and is_exact_in_float(recorder, b):
        quotient = apply("divide", read(recorder, a, FLOAT64), read(recorder, b, FLOAT64))
    else:
        _specialise_if_huge(recorder, [a, b], python_ints.common_bound(recorder, a, b))
        limbs = (*python_ints.limbs_of(recorder, a), *python_ints.limbs_of(recorder, b))
        quotient = Apply(FLOAT64, "wide_divide", limbs)
    return scalar(recorder, dividing(recorder, quotient, b), weak=True)


def _specialise_if_huge(recorder: Recorder, operands: list[Any], bound: Index) -> None:
    """Fix the sizes if they are all that goes into a number that may pass 128 bits. Python then computes it."""
    facts = recorder.facts
    traced = [value for value in operands if not isinstance(value, int)]
    are_sizes = all(isinstance(value, Size) and not facts.varies(value.value) for value in traced)
    if are_sizes and not int_bounds.assume_within(facts, bound, WIDE_MAX):
        facts.specialise(product(value.value for value in traced), "an integer of more than 128 bits")


def _low(value: Any) -> Any:
    """An int64 that is equal to `value` modulo 2**64."""
    if isinstance(value, int):
        return words(value)[1]
    return value.wide.low if python_ints.is_wide(value) else value


def _on_low_limbs(recorder: Recorder, ufunc: np.ufunc, *operands: Any) -> Expression:
    low: Expression = call_ufunc(recorder, ufunc, *(_low(value) for value in operands)).at()
    return low


def _finished(recorder: Recorder, name: str, a: Any, b: Any, low: Expression, bound: Index) -> Tensor:
    """The result of the operation `name`, given its low limb and its bound."""
    facts = recorder.facts
    if int_bounds.assume_within(facts, bound, INT64_MAX):
        return python_ints.narrow_int(recorder, low, bound)
    operands = (*python_ints.limbs_of(recorder, a), *python_ints.limbs_of(recorder, b))
    high: Expression = Apply(INT64, f"wide_{name}_high", operands)
    if not int_bounds.assume_within(facts, bound, WIDE_MAX):
        fits = Apply(BOOL, f"wide_{name}_fits", operands)
        high, bound = recorder.checked(high, fits, python_ints.TOO_WIDE), _BEYOND
    return python_ints.wide_int(recorder, high, low, bound)


def _unary(recorder: Recorder, ufunc: np.ufunc, a: Any) -> Any:
    name, bound = ufunc.__name__, python_ints.abs_bound(recorder, a)
    if name == "positive":
        return a
    if name == "absolute" and not int_bounds.assume_within(recorder.facts, bound, INT64_MAX):
        high, low = python_ints.limbs_of(recorder, a)
        negated = python_ints.limbs_of(recorder, _unary(recorder, np.negative, a))
        negative = test("less", high, python_ints.ZERO_LIMB)
        high, low = where(negative, negated[0], high), where(negative, negated[1], low)
        return python_ints.wide_int(recorder, high, low, bound)
    first = -1 if name == "invert" else 0
    return _finished(recorder, "subtract", first, a, _on_low_limbs(recorder, ufunc, a), bound - first)


def _binary(recorder: Recorder, ufunc: np.ufunc, a: Any, b: Any) -> Tensor:
    name = ufunc.__name__
    if name in ("power", "left_shift"):
        return _power_or_shift(recorder, ufunc, a, b)
    if name == "remainder" and isinstance(b, int) and 0 < b <= WORD and not b & (b - 1):
        # Only the low limb matters, so no overflow does.
        if b > INT64_MAX:
            return _binary(recorder, np.bitwise_and, a, b - 1)
        kept = low_bits(recorder, python_ints.legalised(recorder, a), (b - 1).bit_length())
        low = _on_low_limbs(recorder, ufunc, kept, b)
        return python_ints.narrow_int(recorder, low, index(b - 1))
    _specialise_if_huge(recorder, [a, b], python_ints.common_bound(recorder, a, b))
    x, y = python_ints.abs_bound(recorder, a), python_ints.abs_bound(recorder, b)
    if name in _LOGIC:
        return _bitwise(recorder, ufunc, python_ints.legalised(recorder, a), python_ints.legalised(recorder, b))
    if name in ("add", "subtract", "multiply"):
        a, b = python_ints.legalised(recorder, a), python_ints.legalised(recorder, b)
        if name != "multiply" and (total := _coarse_sum(recorder, ufunc, a, b)) is not None:
            return total
        is_unbounded = int_bounds.is_too_complex(x) or int_bounds.is_too_complex(y)
        bound = _BEYOND if is_unbounded else x * y if name == "multiply" else x + y
        return _finished(recorder, name, a, b, _on_low_limbs(recorder, ufunc, a, b), bound)
    if name not in ("floor_divide", "remainder", "right_shift"):
        raise TypeError(f"Python's ints have no {name}.")
    return _quotient_or_shift(recorder, ufunc, a, b)


def _coarse_sum(recorder: Recorder, ufunc: np.ufunc, a: Any, b: Any) -> Tensor | None:
    """A sum or a difference that keeps the form in which a loop can fold it, if it can."""
    if not (python_ints.coarse_count(a) or python_ints.coarse_count(b)):
        return None
    has_wide_term = any(python_ints.is_wide(side) and python_ints.coarse_count(side) != 1 for side in (a, b))
    count = python_ints.WIDE_SUMS if has_wide_term else 1
    bound = python_ints.coarse_bound(recorder, a, count) + python_ints.coarse_bound(recorder, b, count)
    if not int_bounds.assume_within(recorder.facts, bound, python_ints.coarse_limit(count)):
        return None
    pairs = zip(python_ints.coarse_of(recorder, a, count), python_ints.coarse_of(recorder, b, count), strict=True)
    coarse = [scalar(recorder, apply(ufunc.__name__, *pair), weak=True) for pair in pairs]
    low = scalar(recorder, _on_low_limbs(recorder, ufunc, a, b), weak=True)
    return python_ints.coarse_int(recorder, coarse, low, bound)


def _bitwise(recorder: Recorder, ufunc: np.ufunc, a: Any, b: Any) -> Tensor:
    name = ufunc.__name__
    bound = python_ints.common_bound(recorder, a, b)
    bound = index(1 << bound.constant.bit_length()) if bound.is_constant else bound * 2
    masks = [side for side in (b, a) if name == "bitwise_and" and is_natural(recorder, side)]
    bits = min((int(min(span_of(recorder, mask).high, WORD)).bit_length() for mask in masks), default=_WIDE_BITS)
    low = _on_low_limbs(recorder, ufunc, low_bits(recorder, a, bits), low_bits(recorder, b, bits))
    if masks:
        mask = next((side for side in masks if isinstance(side, int)), masks[0])
        bound = python_ints.abs_bound(recorder, mask)
        if not python_ints.is_wide(mask):
            return python_ints.narrow_int(recorder, low, bound)
        if mask < WORD:
            return python_ints.wide_int(recorder, python_ints.ZERO_LIMB, low, bound)
    if not python_ints.is_wide(a) and not python_ints.is_wide(b):
        return python_ints.narrow_int(recorder, low, bound)
    high = apply(name, python_ints.limbs_of(recorder, a)[0], python_ints.limbs_of(recorder, b)[0])
    return python_ints.wide_int(recorder, high, low, bound)


def _shifting(recorder: Recorder, result: Expression, count: Any) -> Expression:
    if is_natural(recorder, count):
        return result
    valid = test("greater_equal", python_ints.limbs_of(recorder, count)[0], python_ints.ZERO_LIMB)
    return recorder.raising(result, valid, "a Python integer is shifted by a negative count")


def _quotient_or_shift(recorder: Recorder, ufunc: np.ufunc, dividend: Any, divisor: Any) -> Tensor:
    """`//`, `%` and `>>`, whose results depend on every bit of the operands."""
    name, a, b = ufunc.__name__, python_ints.legalised(recorder, dividend), python_ints.legalised(recorder, divisor)
    bound = python_ints.abs_bound(recorder, b if name == "remainder" else a)
    if isinstance(b, int) and name != "remainder":
        bound = int_bounds.divided(bound, b if name == "floor_divide" else 1 << min(max(b, 0), _WIDE_BITS))
    narrow = not python_ints.is_wide(a) and not python_ints.is_wide(b)
    if narrow:
        low = _on_low_limbs(recorder, ufunc, a, b)
    else:
        low = Apply(INT64, f"wide_{name}_low", (*python_ints.limbs_of(recorder, a), *python_ints.limbs_of(recorder, b)))
    low = _shifting(recorder, low, divisor) if name == "right_shift" else dividing(recorder, low, divisor)
    # Only the least int64 over -1 has a result that is larger than its operands.
    if name == "remainder":
        fits = not python_ints.is_wide(b)
    else:
        fits = narrow and (name == "right_shift" or is_natural(recorder, divisor))
    return python_ints.narrow_int(recorder, low, bound) if fits else _finished(recorder, name, a, b, low, bound)


def _power_or_shift(recorder: Recorder, ufunc: np.ufunc, base: Any, count: Any) -> Tensor:
    """`**` and `<<`."""
    name, facts = ufunc.__name__, recorder.facts
    bound = _power_bound(recorder, name, base, count)
    is_size = isinstance(count, Size) and not facts.varies(count.value)
    if is_size and not int_bounds.assume_within(facts, bound, WIDE_MAX if is_natural(recorder, count) else -1):
        facts.specialise(count.value, "an exponent")
    _specialise_if_huge(recorder, [base, count], bound)
    a, b = python_ints.legalised(recorder, base), python_ints.legalised(recorder, count)
    if python_ints.is_wide(b):  # So large a count is no use.
        b = converted(recorder, b, INT64, weak=True)
    low = _on_low_limbs(recorder, ufunc, a, b)
    return _finished(recorder, name, a, b, _shifting(recorder, low, count) if name == "left_shift" else low, bound)


def _power_bound(recorder: Recorder, name: str, base: Any, count: Any) -> Index:
    bound, most = python_ints.abs_bound(recorder, base), max(span_of(recorder, count).high, 0)
    if isinstance(count, Size) and most > 62:  # isl knows more than the loops' bounds.
        most = next((n for n in (7, 15, 31, 62) if recorder.facts.proves(at_least(n, count.value))), most)
    if name == "power" and bound.is_constant and bound.constant <= 1:
        return index(1)
    if most >= _WIDE_BITS or int_bounds.is_too_complex(bound):
        return _BEYOND
    if name == "left_shift":
        return bound * (1 << int(most))
    if len(bound.terms) + bool(bound.constant) > 1 and most > _MOST_FACTORS:
        return _BEYOND
    factor = bound if isinstance(count, int) else int_bounds.max_bound(recorder.facts, bound, index(1))
    return product([factor] * int(most))


def truncated(recorder: Recorder, value: Tensor) -> Any:
    """`int(value)` for a float. As a float again it has any size; as an integer it must be an int64."""
    plain = scalar(recorder, Apply(INT64, "cast", (value.at(),)), weak=True)
    if (known := plain.position()) is not None:
        return size(recorder, known)
    span, real = interval(recorder, value.at()), read(recorder, value, FLOAT64)
    bound = index(int(min(span.magnitude, INT64_MAX + 1)))
    if span.magnitude <= INT64_MAX and not span.nan:
        return replace(plain, abs_bound=bound)
    limit = constant(2.0**63, FLOAT64)
    fits = test("logical_and", test("greater_equal", real, apply("negative", limit)), test("less", real, limit))
    # Adding zero takes the sign off -0.0.
    whole = apply("add", apply("trunc", real), constant(0, FLOAT64))
    whole = recorder.raising(whole, test("isfinite", real), "an infinity or a NaN becomes a Python integer")
    narrow = recorder.reported(plain.at(), fits, "an infinity, a NaN or a float past 2**63 becomes a Python integer")
    return replace(python_ints.narrow_int(recorder, narrow, bound), as_float=scalar(recorder, whole, weak=True))
