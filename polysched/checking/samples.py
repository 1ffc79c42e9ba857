"""Arguments to try a program on: random ones that fit it, and copies that lie in memory as the originals do."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polysched.arguments.buffers import Buffer, describe
from polysched.arguments.copies import filled, laid_out
from polysched.errors import ArgumentError
from polysched.model.dtypes import BOOL, PARTS, DType, is_complex, is_inexact, part_type
from polysched.model.expressions import Element, Expression, Scalar, postorder
from polysched.model.signature import ArrayParameter, ImplicitParameter, ScalarParameter, SizeParameter
from polysched.model.state import State
from polysched.model.statements import Assign, elements
from polysched.runtime.binding import layout_of

MOST_BYTES = 2**31


def sample_arguments(state: State, sizes: Mapping[str, int], scalars: Mapping[str, Any], seed: int) -> list[Any]:
    """A value for each parameter. `sizes` holds the derived sizes too. A scalar not in `scalars` takes its default."""
    names = [p.name for p in state.signature.parameters if isinstance(p, ScalarParameter)]
    if not isinstance(scalars, Mapping) or not scalars.keys() <= set(names):
        known = ", ".join(names) or "of which this program has none"
        raise ArgumentError(f"scalars must be a dict of run-time scalars, {known}; not {scalars!r}", argument="scalars")
    defaults = {
        name: value for name, value in state.signature.defaults if isinstance(value, float | complex | np.generic)
    }
    random, limits = np.random.default_rng(seed), _position_limits(state, sizes)
    arrays: dict[str, NDArray[Any]] = {}
    values: list[Any] = []
    implicit = iter(copied_arguments(state.signature.implicit()) if state.signature.implicit else ())
    for parameter in state.signature.parameters:
        match parameter:
            case ImplicitParameter(_, name):  # The function would read these very values.
                values.append(arrays.setdefault(name, next(implicit)))
            case ArrayParameter(_, name):
                if name not in arrays:
                    array = state.arrays[name]
                    arrays[name] = _allocate(name, layout_of(array, sizes, array.misalignment))
                    arrays[name][...] = _random(random, array.dtype, arrays[name].shape, limits.get(name))
                values.append(arrays[name])
            case SizeParameter():
                values.append(parameter.value.evaluate(sizes))
            case ScalarParameter(name, dtype, weak):
                drawn = _random(random, dtype, (), limits.get(name))[()]
                number = dtype.type(defaults.get(name, drawn if is_complex(dtype) else abs(drawn)))
                values.append(scalars.get(name, number.item() if weak else number))
            case _:
                values.append(parameter.value)
    return values


def _random(random: np.random.Generator, dtype: DType, shape: tuple[int, ...], limit: int | None) -> NDArray[Any]:
    """Values of both signs and with no zeros, which would hide a term. With a `limit`, positions below it."""
    if dtype == BOOL:
        return np.asarray(random.random(shape) < 0.5)
    if is_complex(dtype):
        real, imag = (_random(random, part_type(dtype), shape, None) for _ in PARTS)
        return np.asarray(real + 1j * imag, dtype)
    if limit is not None and not is_inexact(dtype):
        return np.asarray(random.integers(0, max(min(limit, np.iinfo(dtype).max), 1), shape)).astype(dtype)
    magnitudes = random.uniform(0.5, 2, shape) if is_inexact(dtype) else random.integers(1, 100, shape)
    return np.asarray(magnitudes * (1 if dtype.kind == "u" else random.choice([-1, 1], shape))).astype(dtype)


def _position_limits(state: State, sizes: Mapping[str, int]) -> dict[str, int]:
    """For each array or scalar whose values reach a subscript, the shortest axis that they index."""
    accessed = elements(statement.body for statement in state.statements.values())
    pending = [
        (subscript, extent.evaluate(sizes))
        for element in accessed
        for subscript, extent in zip(element.subscripts, state.arrays[element.array].shape, strict=True)
        if isinstance(subscript, Expression)
    ]
    limits: dict[str, int] = {}
    while pending:
        root, length = pending.pop()
        for node in postorder([root], known=lambda node: node.dtype == BOOL):
            name = node.array if isinstance(node, Element) else node.name if isinstance(node, Scalar) else None
            if name is not None and length < limits.get(name, length + 1):
                limits[name] = length
                writers = (statement.body for statement, _ in state.writes.get(name, ()))
                pending += [(body.value, length) for body in writers if isinstance(body, Assign)]
    # The function may still index with an array that only dead code reads.
    used = {access.array for statement in state.statements.values() for access in statement.accesses}
    shortest = min((n.evaluate(sizes) for array in state.arrays.values() for n in array.shape), default=1)
    return dict.fromkeys(state.arrays.keys() - used, shortest) | limits


def _allocate(name: str, layout: Buffer) -> NDArray[Any]:
    low, high = layout.bounds
    if high - low > MOST_BYTES:
        raise ArgumentError(f"{name} would take {high - low} bytes; the limit is {MOST_BYTES}", argument=name)
    return laid_out([layout])[0]


def copied_arguments(values: Sequence[Any]) -> list[Any]:
    """The values, with a copy of each NumPy array that has its strides, its alignment and its overlap with the rest."""
    arrays = {n: value for n, value in enumerate(values) if isinstance(value, np.ndarray)}
    layouts = list(filter(None, map(describe, arrays.values())))
    copies = dict(zip(arrays, filled(layouts, list(arrays.values())), strict=True))
    return [copies.get(n, value) for n, value in enumerate(values)]
