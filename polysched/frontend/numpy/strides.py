"""`.strides` and `as_strided`, which is how windows over a signal or an image are often spelled."""

import operator
from dataclasses import replace
from typing import Any

import numpy as np

from polysched.errors import Unsupported
from polysched.frontend.numpy.result_orders import has_fixed_layout, is_dense
from polysched.frontend.numpy.shaping import given_extents
from polysched.frontend.tracing.handlers import handles
from polysched.frontend.tracing.memory_order import placement
from polysched.frontend.tracing.recorder import Recorder, axes
from polysched.frontend.tracing.tracers import Tensor
from polysched.model.index import ZERO, total


@handles(".strides", attribute=True)
def _strides(recorder: Recorder, a: Tensor) -> tuple[int, ...]:
    if not has_fixed_layout(a) or (placed := placement(a)) is None:
        hint = "Use np.lib.stride_tricks.sliding_window_view."
        raise Unsupported("the strides of an array whose layout is not fixed", hint=hint)
    steps = [stride.constant for stride in placed[0]]
    if any(extent.constant < 2 for extent in a.extents):
        raise Unsupported("the strides of an array with an axis shorter than 2", hint="Compute them from its shape.")
    return tuple(step * a.dtype.itemsize for step in steps)


@handles(np.lib.stride_tricks.as_strided)
def _as_strided(
    recorder: Recorder, x: Tensor, shape: Any = None, strides: Any = None, writeable: bool = True
) -> Tensor:
    """The view cannot be written to, since its elements may share memory."""
    hint = "Use np.lib.stride_tricks.sliding_window_view, with slices."
    extents = x.extents if shape is None else given_extents(recorder, shape)
    own = _strides(recorder, x)
    given = own if strides is None else tuple(map(operator.index, strides))
    if not all(extent.is_constant for extent in extents) or len(given) != len(extents):
        raise Unsupported("as_strided to a shape that is not fixed, or that its strides do not fit,", hint=hint)
    # Each new axis goes along one of the old, if that keeps it inside. Otherwise it may go on into the next row.
    point, last = [ZERO] * x.ndim, [0] * x.ndim
    for at, extent, step in zip(axes(len(extents)), extents, given, strict=True):
        fitting = [n for n in range(x.ndim) if own[n] and step % own[n] == 0 and step * own[n] >= 0]
        if (axis := max(fitting, key=lambda n: abs(own[n]), default=None)) is None:
            raise Unsupported("as_strided with a stride that is no multiple of one of the array's", hint=hint)
        point[axis] += at * (step // own[axis])
        last[axis] += max(extent.constant - 1, 0) * (step // own[axis])
    if all(end < extent.constant for end, extent in zip(last, x.extents, strict=True)):
        return replace(x.view(extents, point), writeable=False)
    steps = [step // x.dtype.itemsize for step in own]
    if not is_dense(x, range(x.ndim)) or sum(map(operator.mul, last, steps)) >= x.size:
        raise Unsupported("as_strided to elements that lie outside the array", hint=hint)
    line: Tensor = x.flat.line
    return replace(line.view(extents, [total(map(operator.mul, point, steps))]), writeable=False)
