"""The windows that convolutions and pooling slide over the last axes of an array, and their transpose.

    x = [a, b, c, d], Window(kernel=3, stride=2, padding=1, dilation=1)      taps = [[0, a, b], [b, c, d]]

`taps_of` gives [..., *positions, *kernel]. `spread` adds such an array's elements back to where they came from.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


class Window(NamedTuple):
    """Along one axis."""

    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def count(self, length: int, ceil_mode: bool = False) -> int:
        """With `ceil_mode` the last one may pass the padding, if it starts before that."""
        whole = (length + 2 * self.padding - self.span) // self.stride + 1
        if not ceil_mode:
            return whole
        reaching = (length + 2 * self.padding - self.span + self.stride - 1) // self.stride + 1
        return min(reaching, (length + self.padding - 1) // self.stride + 1)


def windows(rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any) -> list[Window]:
    """From ATen's arguments, where one number stands for all axes, and no stride for the kernel's size."""
    fields = [per_axis(rank, field) for field in (kernel, stride or kernel, padding, dilation)]
    return [Window(*[field[axis] for field in fields]) for axis in range(rank)]


def per_axis(rank: int, field: Any) -> Any:
    listed = field if isinstance(field, tuple) else (field,)
    return listed * rank if len(listed) == 1 else listed


def taps_of(x: Any, axes: list[Window], fill: Any = 0, ceil_mode: bool = False) -> Any:
    rank = len(axes)
    counts = [axis.count(length, ceil_mode) for axis, length in zip(axes, x.shape[-rank:], strict=True)]
    widths = [(axis.padding, axis.padding + (axis.stride - 1 if ceil_mode else 0)) for axis in axes]
    if ceil_mode or max([axis.padding for axis in axes]) > 0:
        x = np.pad(x, [(0, 0)] * (x.ndim - rank) + widths, constant_values=fill)
    every: Any = sliding_window_view(x, tuple([axis.span for axis in axes]), tuple(range(-rank, 0)))
    positions = [_progression(0, count, axis.stride) for axis, count in zip(axes, counts, strict=True)]
    return every[(..., *positions, *[slice(None, None, axis.dilation) for axis in axes])]


def spread(taps: Any, axes: list[Window], lengths: Any) -> Any:
    """`lengths` are those of the array that the windows slide over."""
    rank = len(axes)
    counts = taps.shape[-2 * rank : -rank]
    room = [
        max(length + axis.padding, (count - 1) * axis.stride + axis.span)
        for axis, length, count in zip(axes, lengths, counts, strict=True)
    ]
    padded: Any = np.zeros((*taps.shape[: -2 * rank], *room), taps.dtype)
    for tap in np.ndindex(*[axis.kernel for axis in axes]):
        places = [_progression(tap[n] * axes[n].dilation, counts[n], axes[n].stride) for n in range(rank)]
        padded[(..., *places)] += taps[(..., *tap)]
    return padded[(..., *[slice(axes[n].padding, axes[n].padding + lengths[n]) for n in range(rank)])]


def _progression(first: int, count: int, step: int) -> slice:
    return slice(first, first + (count - 1) * step + 1, step)
