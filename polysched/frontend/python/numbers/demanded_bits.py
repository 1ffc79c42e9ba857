"""Demanded bits: the low bits of a Python int, computed without the high limb, whose overflow is a fault.

In `(acc >> 4) & 63` the shift has the high limb of `acc` as an operand, but bits 4 to 9 are all that the mask keeps. So
the shift is made again, on the low limb alone, and `acc` may have any size.
"""

from typing import Any

from polysched.frontend.tracing.intervals import interval
from polysched.frontend.tracing.python_ints import ZERO_LIMB, sign_limb
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import Tensor, scalar
from polysched.model.dtypes import INT64
from polysched.model.expressions import Apply, Constant, Element, Expression, apply, constant

_LIMB_BITS = 64
_DEEPEST = 12
# No bit of the result depends on a higher one of an operand.
_UPWARD = ("add", "subtract", "multiply", "negative", "invert", "bitwise_and", "bitwise_or", "bitwise_xor")


def low_bits(recorder: Recorder, value: Any, bits: int) -> Any:
    """An int whose lowest `bits` bits are those of `value`."""
    if not isinstance(value, Tensor) or value.wide is None:
        return value
    low = value.wide.low.at()
    found = _demanded(recorder, low, bits, _DEEPEST)
    return value if found is low else scalar(recorder, found, weak=True)


def _demanded(recorder: Recorder, node: Expression, bits: int, levels: int) -> Expression:
    """`node` itself, unless there is a shift in it that needs no high limb for these bits."""
    value = _definition(recorder, node)
    if bits >= _LIMB_BITS or not levels or not isinstance(value, Apply):
        return node
    if value.operation in _UPWARD:
        operands = tuple(_demanded(recorder, operand, bits, levels - 1) for operand in value.operands)
        return node if operands == value.operands else apply(value.operation, *operands)
    if value.operation == "left_shift":
        shifted = _demanded(recorder, value.operands[0], bits, levels - 1)
        return node if shifted is value.operands[0] else apply("left_shift", shifted, value.operands[1])
    if (count := _shift_count(value)) is None:
        return node
    span = interval(recorder, count)
    if not span.is_within(0, _LIMB_BITS - max(bits, 1)):
        return node
    return apply("right_shift", _demanded(recorder, value.operands[1], bits + int(span.high), levels - 1), count)


def _definition(recorder: Recorder, node: Expression) -> Expression:
    """What a scalar was computed from, if that means the same here."""
    if not isinstance(node, Element):
        return node
    storage = recorder.storage[node.array]
    is_steady = storage.immutable and not storage.extents and storage.scope.loops == recorder.facts.scope.loops
    return _definition(recorder, storage.value) if is_steady and storage.value is not None else node


def _shift_count(value: Apply) -> Expression | None:
    """By how much `value` shifts two limbs to the right, if it does so."""
    if value.operation not in ("wide_right_shift_low", "wide_floor_divide_low"):
        return None
    high, low = value.operands[2:]
    if high is not ZERO_LIMB and high is not sign_limb(low):
        return None
    if value.operation == "wide_right_shift_low":
        return low
    divisor = int(low.value) if isinstance(low, Constant) else 0
    return constant(divisor.bit_length() - 1, INT64) if divisor > 0 and divisor.bit_count() == 1 else None
