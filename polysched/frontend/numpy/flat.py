"""`a.flat`: the elements in C order, as an iterator that can be indexed and assigned to. And `np.resize`."""

from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import numpy as np

from polysched.errors import Unsupported
from polysched.frontend.numpy.shaping import given_extents, reshape
from polysched.frontend.tracing.conversions import copied, operand, tensor
from polysched.frontend.tracing.handlers import handles
from polysched.frontend.tracing.iteration_spaces import Elements
from polysched.frontend.tracing.queries import is_array
from polysched.frontend.tracing.recorder import Recorder, Shape, axes
from polysched.frontend.tracing.shape_rules import shape_of
from polysched.frontend.tracing.tracers import Tensor, size
from polysched.model.arrays import dense_strides
from polysched.model.dtypes import BOOL
from polysched.model.index import ZERO, Index, at_least, product, total


@dataclass(frozen=True, eq=False)
class Flat(Elements):
    def __getitem__(self, key: Any) -> Any:
        picked = self.line[key]
        return copied(picked) if is_array(picked) and picked.storage is self.line.storage else picked

    def __setitem__(self, key: Any, value: Any) -> None:
        """NumPy takes the values in turn, whatever their shape, and starts again if there are too few."""
        recorder, line = self.recorder, self.line
        if shape_of(value := operand(recorder, value)):
            if value.storage is line.storage:
                raise Unsupported("assigning an array to its own .flat", hint="Add .copy().")
            if isinstance(key, Tensor) and key.dtype == BOOL:
                raise Unsupported("assigning an array through a mask on .flat", hint="Use a mask on the array itself.")
            value = _repeated(value, places) if (places := shape_of(line[key])) else value
        line[key] = value


def _compared(flat: Flat, other: Any, name: str) -> Any:
    return getattr(flat.line, name)(other)


for _name in "__lt__", "__le__", "__gt__", "__ge__", "__eq__", "__ne__":
    setattr(Flat, _name, partialmethod(_compared, name=_name))


@handles(".flat", attribute=True)
def _flat(recorder: Recorder, a: Tensor) -> Flat:
    count = _count(a)
    line = a.view([count], _unravelled(a, axes(1)[0]))
    return Flat(recorder, ZERO, count, 1, lambda at: line[size(recorder, at)], once=True, line=line)


@handles(np.resize)
def _resize(recorder: Recorder, a: Any, new_shape: Any) -> Tensor:
    return _repeated(tensor(recorder, a), given_extents(recorder, new_shape))


def _lengths(recorder: Recorder, extents: Shape) -> list[Index]:
    return [recorder.facts.polynomial(recorder.facts.length(extent)) for extent in extents]


def _count(a: Tensor) -> Index:
    return a.recorder.facts.bound(product(_lengths(a.recorder, a.extents)), "an extent")


def _unravelled(a: Tensor, position: Index) -> list[Index]:
    """The point of `a` that has this position in C order."""
    lengths, point = _lengths(a.recorder, a.extents), [ZERO] * a.ndim
    for axis in reversed(range(a.ndim)) if ZERO not in lengths else ():
        point[axis], position = (position % lengths[axis], position // lengths[axis]) if axis else (position, ZERO)
    return point


def _repeated(a: Tensor, extents: Shape) -> Tensor:
    """A new array of these extents, filled with the elements of `a`, again and again."""
    recorder, count, lengths = a.recorder, _count(a), _lengths(a.recorder, extents)
    if recorder.facts.same(count, recorder.facts.affine(product(lengths))):
        return copied(reshape(recorder, a, [size(recorder, length) for length in lengths]))
    if not recorder.facts.require("repeating an array", at_least(count, 1)):
        raise Unsupported("repeating an array that has no elements", hint="Test for it with `if`.")
    position = total(at * step for at, step in zip(axes(len(extents)), dense_strides(lengths), strict=True))
    return copied(a.view(extents, _unravelled(a, position % count)))


@handles(".flat =")
def _assign_flat(recorder: Recorder, a: Tensor, value: Any) -> None:
    a.flat[:] = value
