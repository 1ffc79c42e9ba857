"""Values at the edges of each dtype, and how close to NumPy's a result must be."""

import ml_dtypes
import numpy as np

from polysched.model.dtypes import BOOL, BY_NAME, FLOAT64, HALVES, is_float

REAL_DTYPES = {name: dtype for name, dtype in BY_NAME.items() if dtype.kind != "c"}

# Their results depend on the math library. Every other operation gives NumPy's bits.
INEXACT = frozenset({
    "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "cbrt", "cos", "cosh", "erf", "erfc",
    "exp", "exp2", "expm1", "float_power", "hypot", "log", "log10", "log1p", "log2", "logaddexp", "logaddexp2", "power",
    "sin", "sinh", "tan", "tanh",
})  # fmt: skip


def edge_values(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if not is_float(dtype):
        info = np.iinfo(dtype)
        near = [
            0,
            1,
            2,
            3,
            6,
            7,
            100,
            info.bits - 1,
            info.bits,
            info.bits + 1,
            info.max // 2 + 1,
            info.max - 1,
            info.max,
        ]
        return np.array(sorted({n for m in near for n in (m, -m, -m - 1) if info.min <= n}), dtype)
    info = ml_dtypes.finfo(dtype)
    near = [0, info.smallest_subnormal, info.tiny, 0.1, 0.5, 0.75, 1, 1 + info.eps, 1.5, 2, 2.5, 3, 7, 300.7, info.max]
    return np.array([sign * float(x) for x in (*near, np.inf, np.nan) for sign in (1, -1)]).astype(dtype)


def mismatches(found, expected, *, exact=True, signed_zeros=True):
    """Where two arrays of one dtype differ. Inexact results may be 8 units in the last place apart, and halves 2."""
    assert found.dtype == expected.dtype and found.shape == expected.shape
    if not is_float(found.dtype):
        return found != expected
    with np.errstate(all="ignore"):
        a, b = found.astype(FLOAT64), expected.astype(FLOAT64)
        same = (a == b) & ((np.signbit(a) == np.signbit(b)) | (not signed_zeros))
        if not exact:
            info = ml_dtypes.finfo(found.dtype)
            unit = np.maximum(np.abs(b) * float(info.eps), float(info.smallest_subnormal))
            same |= (a != b) & np.isfinite(b) & (np.abs(a - b) <= unit * (2 if found.dtype in HALVES else 8))
    return ~(same | (np.isnan(a) & np.isnan(b)))
