"""Views of an array's memory as another dtype: `.real`, `.imag` and `.view(dtype)`. See `lenses`."""

import inspect
from dataclasses import replace
from typing import Any

import numpy as np

from polysched.errors import ArgumentError, Unsupported
from polysched.frontend.numpy.result_orders import contiguous_order, has_fixed_layout, merges
from polysched.frontend.numpy.writes import writable
from polysched.frontend.tracing import lenses, queries
from polysched.frontend.tracing.conversions import converted, copied, operand
from polysched.frontend.tracing.dtype_rules import dtype_of, element_type
from polysched.frontend.tracing.handlers import handles
from polysched.frontend.tracing.lenses import Lens
from polysched.frontend.tracing.recorder import Recorder, axes
from polysched.frontend.tracing.tracers import Tensor, assume_type, new_array, scalar, without_cases
from polysched.model.arithmetic.complexes import part
from polysched.model.dtypes import BOOL, INT64, DType, is_complex
from polysched.model.expressions import Element, Expression, constant
from polysched.model.index import ONE, ZERO, Index, equal


def of_one_type(recorder: Recorder, value: Any) -> Any:
    """`value` as an operand. A number of a union type has the handler called for each of its cases."""
    if queries.is_union_number(value):
        assume_type(value)
        return without_cases(value)
    return operand(recorder, value)


def _through(view: Tensor, value: Expression, offset: Index = ZERO) -> Tensor:
    """The view whose elements are `value`, and start `offset` bytes past those of `view`."""
    if isinstance(value, Element):
        return replace(view, subscripts=value.subscripts, lens=None)
    start = ZERO if view.lens is None else view.lens.bytes
    start = start + offset if isinstance(start, Index) else start  # Where data decides, no one needs the address.
    return replace(view, lens=Lens(value, start))


@handles(".real", bind="real", attribute=True)
@handles(".imag", bind="imag", attribute=True)
@handles(np.real, bind="real")
@handles(np.imag, bind="imag")
def part_of(name: str, recorder: Recorder, val: Any) -> Any:
    z = of_one_type(recorder, val)
    if not queries.is_traced(z):
        return getattr(z, name)
    if not is_complex(dtype_of(z)):
        return _part_of_real(name, recorder, z)
    value = part(name, z.at())
    if z.scalar:
        return scalar(recorder, value, z.weak)
    return _through(z, value, ZERO if name == "real" else ZERO + value.dtype.itemsize)


@handles(".real =", bind="real")
@handles(".imag =", bind="imag")
def _assign_part(name: str, recorder: Recorder, a: Tensor, value: Any) -> None:
    part_of(name, recorder, writable(recorder, a))[...] = value


def _part_of_real(name: str, recorder: Recorder, x: Any) -> Any:
    dtype = dtype_of(x)
    if not queries.is_python_number(x):
        if name == "real":
            return x
        if x.scalar:
            return dtype.type(0)
        return replace(new_array(recorder, constant(0, dtype), x.extents, contiguous_order(x)), writeable=False)
    if name == "imag":
        return dtype.type(0).item() + 0
    return converted(recorder, x, INT64, weak=True) if dtype == BOOL else x


@handles(".view")
def _view(recorder: Recorder, a: Any, dtype: Any = None, type: Any = np.ndarray) -> Any:
    a = of_one_type(recorder, a)
    if queries.is_python_number(a):
        raise AttributeError("A Python number has no attribute 'view'.")
    is_class = inspect.isclass(dtype) and issubclass(dtype, np.ndarray)
    if (dtype if is_class else type) is not np.ndarray:
        raise Unsupported("a view as a subclass of ndarray")
    dtype = a.dtype if dtype is None or is_class else element_type(dtype)
    if not queries.is_traced(a):
        return a.view(dtype)
    if dtype.itemsize != a.dtype.itemsize:
        _check_last_axis(recorder, a, dtype)
    view: Tensor = a
    while view.dtype.itemsize > dtype.itemsize:
        view = _halved(view)
    while view.dtype.itemsize < dtype.itemsize:
        is_last_step = 2 * view.dtype.itemsize == dtype.itemsize
        view = _doubled(view, dtype if is_last_step else lenses.twice_as_wide(view.dtype))
    view = _through(view, lenses.seen_as(view.at(), dtype))
    if a.storage.dtype == BOOL and dtype != BOOL:  # A bool holds no byte but 0 and 1.
        view = replace(view, writeable=False)
    return copied(view) if a.scalar else view


def _check_last_axis(recorder: Recorder, a: Tensor, dtype: DType) -> None:
    facts, problem = recorder.facts, f"a view of {a.dtype} as {dtype}, at {recorder.facts.place}, needs a last axis"
    if not a.ndim:
        raise ArgumentError(problem)
    if ZERO not in a.extents and a.extents[-1] != ONE and not merges(a, [[a.ndim - 1]], dense=True):
        if has_fixed_layout(a):
            raise ArgumentError(f"{problem} that is contiguous")
        raise Unsupported("a view as another size, of an array that may not be contiguous,", hint="Add .copy().")
    ratio = max(dtype.itemsize // a.dtype.itemsize, 1)
    if not facts.require(f"a view as {dtype}", equal(facts.length(a.extents[-1]) % ratio, 0)):
        raise ArgumentError(f"{problem} whose length is a multiple of {ratio}")


def _halved(a: Tensor) -> Tensor:
    """Each element as two along the last axis."""
    *others, last = axes(a.ndim)
    view = a.view([*a.extents[:-1], a.extents[-1] * 2], [*others, last // 2])
    return _through(view, lenses.half_at(last, view.at()), last % 2 * (a.dtype.itemsize // 2))


def _doubled(a: Tensor, dtype: DType) -> Tensor:
    """Each two neighbours along the last axis as one element."""
    *others, last = axes(a.ndim)
    view = a.view([*a.extents[:-1], a.extents[-1] // 2], [*others, last * 2])
    return _through(view, lenses.joined(view.at(), a.at([*others, last * 2 + 1]), dtype))
