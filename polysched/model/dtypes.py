"""The element types, and their short names in specifications such as "f32[M,N]"."""

from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

BY_NAME: dict[str, DType] = {
    "bool": np.dtype(np.bool_),
    **{f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}") for kind in "iu" for bits in (8, 16, 32, 64)},
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "c64": np.dtype(np.complex64),
    "c128": np.dtype(np.complex128),
}
# Partial sums and products, which only passes make. See `accumulators.py`.
PAIR: DType = np.dtype([("high", "f8"), ("low", "f8")], align=True)
SCALED: DType = np.dtype([("mantissa", "f8"), ("exponent", "i8"), ("peak", "i8"), ("trough", "i8")], align=True)
RUNNING: DType = np.dtype([("earlier", SCALED), ("latest", "f8"), ("peak", "i8"), ("trough", "i8")], align=True)
COMPLEX_PAIR: DType = np.dtype([("real", PAIR), ("imag", PAIR)], align=True)
ACCUMULATORS = {PAIR: "pair", COMPLEX_PAIR: "complex_pair", SCALED: "scaled", RUNNING: "running"}
NAMES: dict[DType, str] = {dtype: name for name, dtype in BY_NAME.items()}
ALL_NAMES = NAMES | ACCUMULATORS

BOOL, INT32, INT64, UINT64 = BY_NAME["bool"], BY_NAME["i32"], BY_NAME["i64"], BY_NAME["u64"]
FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = BY_NAME["f16"], BY_NAME["bf16"], BY_NAME["f32"], BY_NAME["f64"]
HALVES = (FLOAT16, BFLOAT16)
COMPLEX64, COMPLEX128 = BY_NAME["c64"], BY_NAME["c128"]
# The parts of a complex number, in their order in memory, and the type that they have.
PARTS = ("real", "imag")
_PART_TYPES = {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64, COMPLEX_PAIR: PAIR}


def is_float(dtype: DType) -> bool:
    """bfloat16 has kind "V" in NumPy, so the kind alone does not tell."""
    return dtype.kind == "f" or dtype == BFLOAT16


def is_complex(dtype: DType) -> bool:
    return dtype in _PART_TYPES


def is_inexact(dtype: DType) -> bool:
    """Whether it is a float, or a complex number."""
    return is_float(dtype) or dtype.kind == "c"


def part_type(dtype: DType) -> DType:
    """The type of a complex number's parts. Any other is its own."""
    return _PART_TYPES.get(dtype, dtype)
