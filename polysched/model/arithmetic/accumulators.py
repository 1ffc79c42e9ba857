"""The types that hold a partial sum or product, where the terms' own type would spoil more than the last bits.

A `PAIR` is a sum of float64 to twice that precision: `high * 2**32 + low`, where `low` gathers what each addition of
`high` rounds off. The factor leaves room for a run of terms that passes the largest float64. A `COMPLEX_PAIR`
has one for each part.

A `SCALED` is a product as `mantissa * 2**exponent`. So 2 * 2 * ... * 2 in one thread and 0.5 * 0.5 * ... * 0.5 in
another still make 1. But where the source's own order does overflow, it stays infinite. So a run of factors also knows
its effect on any product that comes before it. Its `peak` is the most that it reaches on the way, over the magnitude
that overflows, and its `trough` is the least, over the magnitude that becomes 0. A product before it overflows if that
times the peak is 1 or more, and becomes 0 if that times the trough is less than 1. Neither passes the other, since what
happens first counts. Two runs join into a third of this form, if the earlier one is on the left.

The two are kept as levels: integers that hold a binary exponent, and below it the first 32 bits of a mantissa's
fraction. Levels compare as magnitudes do, that of 1 is 0, and a shift takes one from the bits of a float64.

Their operations are "cast" from and to float64, "where", "add" or "multiply", "bounded" and "unbounded". Only passes
make them.
"""

import ml_dtypes

from polysched.model.dtypes import COMPLEX_PAIR, INT32, PAIR, SCALED, DType
from polysched.model.expressions import Apply, Expression, constant

# A level that no product reaches.
NEVER = 1 << 60
NEUTRALS = {
    PAIR: constant((-0.0, 0.0), PAIR),
    COMPLEX_PAIR: constant(((-0.0, 0.0), (-0.0, 0.0)), COMPLEX_PAIR),
    SCALED: constant((1.0, 0, -NEVER, NEVER), SCALED),
}


def bounded(factor: Expression, dtype: DType) -> Expression:
    """A float64 `factor` as one step of a product that is kept in `dtype`.

    A factor above a half takes nothing to 0, since the least number times it rounds back up.
    """
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    least, most = limits.minexp - limits.nmant - 1, limits.maxexp
    return Apply(SCALED, "bounded", (factor, constant(least, INT32), constant(most, INT32)))


def unbounded(factors: Expression) -> Expression:
    """`factors` for a product out of order, whose values on the way are not the source's and must not count."""
    return factors if is_unbounded(factors) else Apply(SCALED, "unbounded", (factors,))


def is_unbounded(factors: Expression) -> bool:
    return isinstance(factors, Apply) and factors.operation == "unbounded"
