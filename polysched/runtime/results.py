"""Putting together what a call returns, from its arrays and its sizes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from polysched.model.arithmetic.wide import from_words
from polysched.model.signature import ArrayResult, ConstantResult, Result, Results, SizeResult

# Takes the arrays of one call, and gives the result or a part of it.
Getter = Callable[[Any], Any]


def result_getter(result: Result, sizes: Mapping[str, int], array_getter: Callable[[ArrayResult], Getter]) -> Getter:
    """The result's structure is walked here, once, so that each call only picks its arrays."""
    match result:
        case ConstantResult(value):
            return lambda _: value
        case SizeResult(size):
            number = size.evaluate(sizes)
            return lambda _: number
        case Results(kind, items, keys):
            parts = [result_getter(item, sizes, array_getter) for item in items]
            if kind == "dict":
                return lambda arrays: {key: part(arrays) for key, part in zip(keys, parts, strict=True)}
            combine = _COMBINERS[kind]
            return lambda arrays: combine([part(arrays) for part in parts])
    array = array_getter(result)
    if not result.scalar:
        return array
    return lambda arrays: found[()] if isinstance(found := array(arrays), np.ndarray) else found


def map_results(function: Callable[[Any], Any], result: Any) -> Any:
    """A call's result, with `function` applied to each value in its tuples, lists and dicts."""
    if type(result) in (tuple, list):
        return type(result)([map_results(function, item) for item in result])
    if type(result) is dict:
        return {key: map_results(function, item) for key, item in result.items()}
    return function(result)


def _integer(piece: Any) -> int:
    """This waits for a piece that is on a GPU."""
    return int(piece.get() if hasattr(piece, "get") else piece)


_COMBINERS: dict[str, Callable[[Sequence[Any]], Any]] = {
    "tuple": tuple,
    "list": list,
    "wide": lambda words: from_words(*map(_integer, words)),
    "choice": lambda pieces: pieces[1] if _integer(pieces[0]) else pieces[2],
}
