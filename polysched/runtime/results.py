"""Putting together what a call returns, from its arrays and its sizes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from polysched.arguments.buffers import Buffer
from polysched.arguments.trees import built
from polysched.model.arithmetic.wide import from_words
from polysched.model.arrays import Array
from polysched.model.signature import TUPLE, ArrayResult, ConstantResult, Result, Results, SizeResult
from polysched.runtime.array_libraries import corner_of, view_of
from polysched.runtime.binding import layout_of

# Takes the arrays of one call, and gives the result or a part of it.
Getter = Callable[[Sequence[Any]], Any]
Layouts = dict[ArrayResult, Buffer]


def result_layouts(result: Result, arrays: Mapping[str, Array], sizes: Mapping[str, int]) -> Layouts:
    """Where the elements of each returned array or view lie. An address counts from element zero of its array."""
    layouts: Layouts = {}
    if isinstance(result, Results):
        for item in result.items:
            layouts |= result_layouts(item, arrays, sizes)
    elif isinstance(result, ArrayResult):
        array = arrays[result.array]
        array = array if result.dtype is None else replace(array, dtype=result.dtype)
        view = array if result.shape is None else replace(array, shape=result.shape, strides=result.strides)
        offset = 0 if result.offset is None else result.offset.evaluate(sizes)
        layouts[result] = layout_of(view, sizes, offset * array.dtype.itemsize)
    return layouts


def result_getter(result: Result, sizes: Mapping[str, int], layouts: Layouts, positions: Mapping[str, int]) -> Getter:
    """The result's structure is walked here, once, so that each call only picks its arrays, by their `positions`."""
    match result:
        case ConstantResult(value):
            return lambda _: value
        case SizeResult(size):
            number = size.evaluate(sizes)
            return lambda _: number
        case Results(kind, items):
            parts = [result_getter(item, sizes, layouts, positions) for item in items]
            combine = _COMBINERS.get(kind) or partial(built, kind)  # type: ignore[arg-type]
            return lambda arrays: combine([part(arrays) for part in parts])
    position, layout = positions[result.array], layouts[result]
    array: Getter = itemgetter(position) if result.shape is None else lambda arrays: view_of(arrays[position], layout)
    if not result.scalar:
        return array
    return lambda arrays: found[()] if isinstance(found := array(arrays), np.ndarray) else found


def _number(kind: type, piece: Any) -> Any:
    """This waits for a piece that is on a GPU."""
    return kind(piece.get() if hasattr(piece, "get") else piece)


_integer = partial(_number, int)


def _of_one(kind: type, pieces: Sequence[Any]) -> Any:
    return _number(kind, pieces[0])


def _cut(pieces: Sequence[Any]) -> Any:
    array, *lengths = pieces
    return corner_of(array, tuple(map(_integer, lengths)))


_COMBINERS: dict[object, Callable[[Sequence[Any]], Any]] = {
    TUPLE: tuple,
    "wide": lambda words: from_words(*map(_integer, words)),
    "choice": lambda pieces: pieces[1] if _integer(pieces[0]) else pieces[2],
    "cut": _cut,
    "rows": lambda pieces: [pieces[0][n] for n in range(len(pieces[0]))],
    **{kind.__name__: partial(_of_one, kind) for kind in (bool, int, float, complex)},
}
