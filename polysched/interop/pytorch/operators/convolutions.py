"""Convolutions of one to three axes, and their gradients, as sums of products over windows.

In the subscripts n is the batch, g the group, c and o the channels in and out, xyz a position and rst a tap.

The host's vectors need one long axis of positions, and a row of 7 pixels is none. With `flat`, an image is one row, in
which a tap is a fixed distance away. The sums that wrap around the end of a line are worked out too, and dropped:

    0 0 0 0
    0 a b 0      ->     0 0 0 0 0 a b 0 0 c d 0 0 0 0 0        taps at 0 1 2, 4 5 6 and 8 9 10
    0 c d 0             A B . . C D
    0 0 0 0
"""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from polysched.interop.pytorch.operators.aten import widened
from polysched.interop.pytorch.operators.windows import Window, per_axis, spread, taps_of, windows


def convolution(
    x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, transposed: bool, output_padding: Any,
    groups: int, flat: bool = False,
) -> Any:  # fmt: skip
    rank = x.ndim - 2
    axes = windows(rank, weight.shape[2:], stride, padding, dilation)
    if transposed:
        sizes = zip(axes, x.shape[2:], per_axis(rank, output_padding), strict=True)
        lengths = [(n - 1) * axis.stride + axis.span - 2 * axis.padding + extra for axis, n, extra in sizes]
        result = _transposed(x, weight, axes, groups, lengths, flat)
    else:
        result = _direct(x, weight, axes, groups, flat)
    return result if bias is None else result + widened(bias).reshape(-1, *[1] * rank)


def convolution_backward(
    gradient: Any, x: Any, weight: Any, bias_sizes: Any, stride: Any, padding: Any, dilation: Any, transposed: bool,
    output_padding: Any, groups: int, wanted: Any, flat: bool = False,
) -> Any:  # fmt: skip
    axes = windows(x.ndim - 2, weight.shape[2:], stride, padding, dilation)
    of_x = of_weight = None
    if wanted[0] and transposed:
        of_x = _direct(gradient, weight, axes, groups, flat)[(..., *[slice(n) for n in x.shape[2:]])]
    elif wanted[0]:
        of_x = _transposed(gradient, weight, axes, groups, x.shape[2:], flat)
    if wanted[1]:
        of_weight = _of_weight(gradient, x, axes, groups) if transposed else _of_weight(x, gradient, axes, groups)
    return of_x, of_weight, widened(gradient).sum(axis=(0, *range(2, x.ndim)))


def _direct(x: Any, weight: Any, axes: list[Window], groups: int, flat: bool) -> Any:
    at, tap = "xyz"[: len(axes)], "rst"[: len(axes)]
    filters = _in_groups(widened(weight), 0, groups)
    if not flat:
        taps = _in_groups(widened(taps_of(x, axes)), 1, groups)
        return _joined(np.einsum(f"ngc{at}{tap},goc{tap}->ngo{at}", taps, filters, optimize=True))
    counts = [axis.count(length) for axis, length in zip(axes, x.shape[2:], strict=True)]
    if max([axis.stride for axis in axes]) == 1:
        taps, steps = _taps_in_a_row(widened(x), axes)
    else:
        taps, steps = _copied_taps(widened(x), axes, counts), _steps(counts)
    sums = np.einsum(f"goc{tap},ngc{tap}p->ngop", filters, _in_groups(taps, 1, groups), optimize=True)
    return _from_a_row(_joined(sums), counts, steps)


def _taps_in_a_row(x: Any, axes: list[Window]) -> Any:
    """[n, c, *kernel, position] as a view of the padded images, and the distance between neighbours along each axis."""
    lengths = [length + 2 * axis.padding for axis, length in zip(axes, x.shape[2:], strict=True)]
    if max([axis.padding for axis in axes]) > 0:
        taps: Any = np.zeros((*x.shape[:2], math.prod(lengths)), x.dtype)
        inside = [slice(axis.padding, length - axis.padding) for axis, length in zip(axes, lengths, strict=True)]
        taps.reshape(*x.shape[:2], *lengths)[(..., *inside)] = x
    else:
        taps = x.reshape(*x.shape[:2], math.prod(lengths))
    steps = _steps(lengths)
    for axis, step in zip(axes, steps, strict=True):
        taps = sliding_window_view(taps, (axis.span - 1) * step + 1, 2)[..., :: axis.dilation * step]
    return np.moveaxis(taps, 2, -1), steps


def _copied_taps(x: Any, axes: list[Window], counts: list[int]) -> Any:
    """The same where a stride would waste most of the sums. The copy is smaller for that stride."""
    rank, kernel = len(axes), [axis.kernel for axis in axes]
    taps = np.zeros((*x.shape[:2], *kernel, math.prod(counts)), x.dtype)
    source = np.moveaxis(taps_of(x, axes), range(2, 2 + rank), range(-rank, 0))
    taps.reshape(*x.shape[:2], *kernel, *counts)[...] = source
    return taps


def _from_a_row(row: Any, counts: list[int], steps: list[int]) -> Any:
    for count, step in zip(counts[:-1], steps[:-1], strict=True):
        row = sliding_window_view(row, row.shape[-1] - (count - 1) * step, -1)[..., ::step, :]
    return row


def _steps(lengths: list[int]) -> list[int]:
    return [math.prod(lengths[axis + 1 :]) for axis in range(len(lengths))]


def _transposed(y: Any, weight: Any, axes: list[Window], groups: int, lengths: Any, flat: bool) -> Any:
    """What `_direct` with these weights would take `y` back to."""
    rank = len(axes)
    at, tap = "xyz"[:rank], "rst"[:rank]
    filters = _in_groups(weight, 0, groups)
    mirrored = [Window(axis.kernel, 1, axis.span - 1 - axis.padding, axis.dilation) for axis in axes]
    fits = [axes[n].stride == 1 and mirrored[n].padding >= 0 for n in range(rank)]
    if all(fits) and [mirrored[n].count(y.shape[2 + n]) for n in range(rank)] == list(lengths):
        flipped = np.flip(filters, tuple(range(3, 3 + rank))).swapaxes(1, 2)
        return _direct(y, flipped.reshape(-1, *flipped.shape[2:]), mirrored, groups, flat)
    grouped = _in_groups(widened(y), 1, groups)
    parts = _joined(np.einsum(f"goc{tap},ngo{at}->ngc{tap}{at}", widened(filters), grouped, optimize=True))
    return spread(np.moveaxis(parts, range(2, 2 + rank), range(-rank, 0)), axes, lengths)


def _of_weight(x: Any, y: Any, axes: list[Window], groups: int) -> Any:
    """The gradient of the weights with which `_direct` takes `x` to an array whose gradient is `y`."""
    at, tap = "xyz"[: len(axes)], "rst"[: len(axes)]
    taps = taps_of(x, axes)[(slice(None), slice(None), *[slice(n) for n in y.shape[2:]])]
    operands = _in_groups(widened(y), 1, groups), _in_groups(widened(taps), 1, groups)
    sums = np.einsum(f"ngo{at},ngc{at}{tap}->goc{tap}", *operands, optimize=True)
    return sums.reshape(y.shape[1], *sums.shape[2:])


def _in_groups(x: Any, axis: int, groups: int) -> Any:
    return x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])


def _joined(x: Any) -> Any:
    """[n, g, c, ...] as [n, channel, ...]."""
    return x.reshape(x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:])
