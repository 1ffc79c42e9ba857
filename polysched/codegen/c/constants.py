"""The C form of each dtype and constant, and the conversions between dtypes."""

import numpy as np

from polysched.codegen.c.precedence import Code, Precedence, call, infix, number, prefixed
from polysched.model.dtypes import (
    ALL_NAMES,
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HALVES,
    NAMES,
    DType,
    is_complex,
    is_float,
    part_type,
)
from polysched.model.expressions import Constant

_TYPES = {
    "bool": "bool",
    "i8": "signed char", "i16": "short", "i32": "int", "i64": "long long",
    "u8": "unsigned char", "u16": "unsigned short", "u32": "unsigned", "u64": "unsigned long long",
    "f16": "ps::Half", "bf16": "ps::BFloat16", "f32": "float", "f64": "double",
    "c64": "ps::Complex<float>", "c128": "ps::Complex<double>", "complex_pair": "ps::Complex<ps::Pair>",
    "pair": "ps::Pair", "scaled": "ps::Scaled", "running": "ps::Running",
}  # fmt: skip
_SUFFIXES = {"i32": "", "u32": "u", "i64": "LL", "u64": "ULL"}
HALF_NAMES = {FLOAT16: "half", BFLOAT16: "bfloat16"}


def memory_type(dtype: DType) -> str:
    """The C type of an array's element."""
    return _TYPES[ALL_NAMES[dtype]]


def value_type(dtype: DType) -> str:
    """The C type in which values of `dtype` are computed."""
    return "float" if dtype in HALVES else memory_type(dtype)


def loaded(dtype: DType, code: Code) -> Code:
    """From `memory_type` to `value_type`."""
    if dtype not in HALVES:
        return code
    return Code(f"ps::from_{HALF_NAMES[dtype]}({code})", Precedence.ATOM, (dtype, code))


def stored(dtype: DType, code: Code) -> Code:
    """From `value_type` to `memory_type`, rounding to nearest."""
    if dtype not in HALVES:
        return code
    return code.as_half(dtype) or call(f"ps::to_{HALF_NAMES[dtype]}", code)


def rounded(dtype: DType, code: Code) -> Code:
    """The nearest value of `dtype`, still in its `value_type`."""
    if dtype not in HALVES or code.as_half(dtype):
        return code
    return Code(f"ps::round_to_{HALF_NAMES[dtype]}({code})", Precedence.ATOM, (dtype, stored(dtype, code)))


def literal(constant: Constant) -> Code:
    """Exactly the constant's value, in its `value_type`."""
    dtype, value = constant.dtype, constant.value
    if is_complex(dtype):
        bits = np.frombuffer(constant.bits, part_type(dtype))
        return aggregate(dtype, *(literal(Constant(bits.dtype, each.tobytes())) for each in bits))
    if dtype.names:
        return aggregate(dtype, *(_float_literal(x) if is_float(x.dtype) else number(str(x)) for x in value))
    if dtype == BOOL:
        return Code.atom("true" if value else "false")
    if is_float(dtype):
        return _float_literal(np.float32(value) if dtype in HALVES else value)
    if dtype.itemsize < 4:
        return converted(dtype, number(str(value)))
    suffix = _SUFFIXES[NAMES[dtype]]
    if dtype.kind == "i" and value == np.iinfo(dtype).min:  # Its magnitude does not fit the type.
        return Code(f"{value + 1}{suffix} - 1", Precedence.SUM)
    return number(f"{value}{suffix}")


def aggregate(dtype: DType, *fields: Code) -> Code:
    return Code.atom(f"{memory_type(dtype)}{{{', '.join(map(str, fields))}}}")


def _float_literal(value: np.floating) -> Code:
    kind, single = value_type(value.dtype), value.dtype == FLOAT32
    if np.isnan(value):
        return Code.atom(f"ps::bit_cast<{kind}>({value.view(f'u{value.itemsize}'):#x}{'u' if single else 'ULL'})")
    if np.isinf(value):
        return number(f"{'-' * bool(value < 0)}ps::infinity<{kind}>()")
    plain = value == 0 or 1e-4 <= abs(value) < 1e9
    digits = np.format_float_positional(value, trim="0") if plain else np.format_float_scientific(value, trim="-")
    return number(digits + "f" * single)


def cast(source: DType, target: DType, code: Code) -> Code:
    """`astype`, from one `value_type` to another. It rounds once."""
    if target == BOOL:
        return truth(source, code)
    if is_float(source) and not is_float(target):
        return call(f"ps::to_integer<{value_type(target)}>", code)
    if target not in HALVES or source.itemsize == 1:
        return code if value_type(source) == value_type(target) else converted(target, code)
    # The way to a half leads through float, which must not round first. Integers that it would round overflow float16.
    if source == FLOAT64 or (target == BFLOAT16 and not is_float(source) and source.itemsize >= 4):
        wide = source != FLOAT64 and source.itemsize == 8
        code = call("ps::round_to_odd", call("ps::integer_to_odd", code) if wide else code)
    return rounded(target, code)


def viewed(source: DType, target: DType, code: Code) -> Code:
    """The same bits in another dtype of their size. A bool is 0 or 1."""
    if BOOL in (source, target):
        return cast(source, target, code)
    return loaded(target, call(f"ps::bit_cast<{memory_type(target)}, {memory_type(source)}>", stored(source, code)))


def truth(dtype: DType, code: Code) -> Code:
    return code if dtype == BOOL else infix("!=", code, Code.atom("0"))


def converted(dtype: DType, code: Code) -> Code:
    """C's own conversion to the `value_type`."""
    return prefixed(f"({value_type(dtype)})", code)
