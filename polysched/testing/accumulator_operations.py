"""The operations of `model/arithmetic/accumulators.py` in plain Python, for the interpreter."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polysched.model.arithmetic.accumulators import NEVER
from polysched.model.dtypes import PAIR, PARTS, SCALED, DType, is_complex, part_type

_ROOM = 2.0**32
_OCTAVE = 1 << 32


def operate(operation: str, dtype: DType, operands: Sequence[Any]) -> Any:
    """An operation that has an accumulator as its result, or as its first operand."""
    if is_complex(dtype):
        by_part = ([x[name] if x.dtype.names else getattr(x, name) for x in operands] for name in PARTS)
        real, imag = (operate(operation, part_type(dtype), parts) for parts in by_part)
        return np.array((real, imag) if dtype.names else complex(real, imag), dtype)[()]
    if dtype in (PAIR, SCALED):
        return np.array(_MAKERS[dtype, operation](*operands), dtype)[()]
    (held,) = operands
    return np.float64(_pair_value(*held) if held.dtype == PAIR else _scaled_value(*held))


def _pair(x: Any) -> tuple[Any, ...]:
    return x / _ROOM, x - x / _ROOM * _ROOM


def _add(a: Any, b: Any) -> tuple[Any, ...]:
    total = a["high"] + b["high"]
    from_b = total - a["high"]
    lost = (a["high"] - (total - from_b)) + (b["high"] - from_b)
    return total, a["low"] + (b["low"] + lost * _ROOM)


def _pair_value(high: Any, low: Any) -> Any:
    return high * _ROOM + low if np.isfinite(high * _ROOM) and low else high * _ROOM


def _level(x: Any, exponent: Any) -> int:
    mantissa, own = np.frexp(abs(x))
    return (int(own) + int(exponent) - 1) * _OCTAVE + int((2 * mantissa - 1) * _OCTAVE)


def _is_stuck(x: Any) -> bool:
    return not x or not np.isfinite(x)


def _scaled(x: Any) -> tuple[Any, ...]:
    return *np.frexp(x), -NEVER, NEVER


def _bounded(x: Any, least: Any, most: Any) -> tuple[Any, ...]:
    if _is_stuck(x):
        return _scaled(x)
    return *np.frexp(x), _level(x, -most), NEVER if abs(x) > 0.5 else _level(x, -least) - 1


def _unbounded(a: Any) -> tuple[Any, ...]:
    return a["mantissa"], a["exponent"], -NEVER, NEVER


def _multiply(a: Any, b: Any) -> tuple[Any, ...]:
    def moved(extreme: Any) -> int:
        whole, fraction = divmod(int(extreme), _OCTAVE)
        level = _level((1 + fraction / _OCTAVE) * a["mantissa"], whole + a["exponent"])
        return min(max(level, int(a["peak"])), int(a["trough"]))

    mantissa, exponent = np.frexp(a["mantissa"] * b["mantissa"])
    if _is_stuck(a["mantissa"]):
        return mantissa, 0, a["peak"], a["trough"]
    return mantissa, exponent + a["exponent"] + b["exponent"], moved(b["peak"]), moved(b["trough"])


def _scaled_value(mantissa: Any, exponent: Any, peak: Any, trough: Any) -> Any:
    if peak >= 0 or trough < 0:
        return mantissa * (np.inf if peak >= 0 else 0)
    return np.ldexp(mantissa, exponent)


_MAKERS: dict[tuple[DType, str], Callable[..., tuple[Any, ...]]] = {
    (PAIR, "cast"): _pair,
    (PAIR, "add"): _add,
    (SCALED, "cast"): _scaled,
    (SCALED, "bounded"): _bounded,
    (SCALED, "unbounded"): _unbounded,
    (SCALED, "multiply"): _multiply,
}
