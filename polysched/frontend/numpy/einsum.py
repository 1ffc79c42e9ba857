"""Sums of products: `@`, `dot`, `einsum` and their kin, all as one labelled contraction."""

import re
from collections.abc import Hashable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from polysched.errors import ArgumentError, Unsupported
from polysched.frontend.numpy.reducing import BLOCKED_RUN, PAIRWISE_RUN, as_dtype, fold
from polysched.frontend.numpy.result_orders import laid_out, restricted
from polysched.frontend.numpy.shaping import as_array, normal_axes, reshape
from polysched.frontend.numpy.ufuncs import call_ufunc, compute_dtype, resolve
from polysched.frontend.numpy.writes import write_out
from polysched.frontend.tracing.builders import cast
from polysched.frontend.tracing.conversions import tensor
from polysched.frontend.tracing.dtype_rules import common_type, element_type
from polysched.frontend.tracing.handlers import handles
from polysched.frontend.tracing.memory_order import Order, UncertainOrder, derived_order, iterator_order, order_like
from polysched.frontend.tracing.recorder import Recorder, axes
from polysched.frontend.tracing.shape_rules import aligned, broadcast
from polysched.frontend.tracing.tracers import Tensor, whole
from polysched.model.dtypes import FLOAT32, FLOAT64, DType, is_complex, part_type
from polysched.model.expressions import apply
from polysched.model.index import ONE, ZERO, Index, equal

# A label names an axis. Negative integers count broadcast axes from the right.
Labels = Sequence[Hashable]
Factor = tuple[Tensor, Labels]

# All orders of so many operands are compared. An extent with no example counts as this one.
_MOST_SEARCHED, _UNKNOWN_EXTENT = 5, 1024


def _contract(
    recorder: Recorder, factors: Sequence[Factor], result: Labels, dtype: DType, stretch: bool = False
) -> Tensor:
    """Multiply the factors and sum over the labels that `result` lacks. With `stretch`, an extent of 1 fits any."""
    facts = recorder.facts
    batch = broadcast(facts, *(_broadcast_part(a, labels) for a, labels in factors))
    extents: dict[Hashable, Index] = dict(enumerate(batch, -len(batch)))
    for a, labels in factors:
        for label, extent in zip(labels, a.extents, strict=True):
            known = extents.setdefault(label, extent)
            broadcasts = isinstance(label, int) or (stretch and extent == ONE)
            if stretch and known == ONE:
                extents[label] = extent
            elif not broadcasts and not facts.require("a product", equal(known, extent)):
                shapes = " and ".join(str(facts.shown(a.extents)) for a, _ in factors)
                raise ArgumentError(f"the shapes {shapes} differ along an axis that they share, at {facts.place}")
    loops = [*result, *(label for label in extents if label not in result)]
    at = dict(zip(loops, axes(len(loops)), strict=True))
    terms = []
    for a, labels in factors:
        point = aligned(facts, a.extents, tuple(extents[label] for label in labels), [at[label] for label in labels])
        terms.append(cast(cast(a.at(point), dtype), compute_dtype(dtype)))
        if len(loops) > len(result) and any(extents[label] != ONE for label in loops if label not in labels):
            a.storage.reused = True
    term, shape = reduce(partial(apply, "multiply"), terms), tuple(extents[label] for label in loops)
    if len(loops) == len(result):
        return whole(recorder, recorder.define(cast(term, dtype), shape), scalar=not shape)
    run = BLOCKED_RUN if len(result) > 1 else PAIRWISE_RUN
    return as_dtype(fold(recorder, "add", term, shape[: len(result)], shape[len(result) :], run=run), dtype)


def _layout(factors: Sequence[Factor], result: Labels, walked: Labels) -> Order:
    """The order in which NumPy lays out `result`, from the steps that the factors take along the labels `walked`."""
    views = [_by_labels(factor, walked) for factor in factors]
    order = restricted(iterator_order(len(walked), views), range(min(len(walked), len(result))))
    completed = (*order, *range(len(order), len(result)))
    return derived_order(views, completed, isinstance(order, UncertainOrder))


def _by_labels(factor: Factor, wanted: Labels) -> Tensor:
    """The view of a factor with an axis for each label in `wanted`. A label that it repeats gives a diagonal."""
    a, labels = factor
    own = dict(zip(labels, a.extents, strict=True))
    point = [axes(len(wanted))[wanted.index(label)] if label in wanted else ZERO for label in labels]
    return a.view([own.get(label, ONE) for label in wanted], point)


def _in_pairs(recorder: Recorder, factors: Sequence[Factor], result: Labels, dtype: DType | None, path: Any) -> Tensor:
    """Contract a few factors at a time, along a `path` as `np.einsum_path` gives.

    What lies between has `dtype`, but is not rounded to a half. With none, it has that of its own factors.
    """
    left = [(a if dtype is None else as_dtype(a, dtype), labels) for a, labels in factors]
    for n, positions in enumerate(path, 1):
        taken = [left[position] for position in sorted(positions)]
        left = [factor for position, factor in enumerate(left) if position not in positions]
        kind = common_type(*(a for a, _ in taken)) if dtype is None else compute_dtype(dtype)
        needed = {*result, *(label for _, labels in left for label in labels)}
        letters = (label for _, labels in taken for label in labels if label in needed and not isinstance(label, int))
        batch = _batch(max(len(_broadcast_part(*factor)) for factor in taken))
        kept = result if n == len(path) else [*batch, *dict.fromkeys(letters)]
        left.append((_contract(recorder, taken, kept, kind, True), kept))
    return left[0][0] if dtype is None else as_dtype(left[0][0], dtype)


def _path(recorder: Recorder, factors: Sequence[Factor], result: Labels, optimize: Any) -> Any:
    """The path that `np.einsum_path` finds with this `optimize`, at the example's sizes."""
    if optimize is False or (len(factors) < 3 and not isinstance(optimize, list)):
        return [range(len(factors))]
    extents: dict[Hashable, int] = {}
    for a, labels in factors:
        for label, extent in zip(labels, a.extents, strict=True):
            example = recorder.facts.example(extent)
            extents[label] = max(extents.get(label, 1), _UNKNOWN_EXTENT if example is None else example)
    number = {label: n for n, label in enumerate(extents)}
    # Only their shapes are looked at, so these operands take no memory.
    operands = [(np.broadcast_to(False, [extents[x] for x in own]), [number[x] for x in own]) for _, own in factors]
    arguments: list[Any] = [*(part for operand in operands for part in operand), list(map(number.get, result))]
    try:
        return np.einsum_path(*arguments, optimize=optimize)[0][1:]
    except (IndexError, RuntimeError, ValueError) as error:
        raise ArgumentError(f"the path {optimize} does not fit its operands, at {recorder.facts.place}") from error


def _broadcast_part(a: Tensor, labels: Labels) -> tuple[Index, ...]:
    return tuple(extent for extent, label in zip(a.extents, labels, strict=True) if isinstance(label, int))


def _batch(count: int) -> list[Hashable]:
    return list(range(-count, 0))


@handles(np.matmul)
def _matmul(recorder: Recorder, a: Any, b: Any, dtype: Any = None) -> Tensor:
    a, b = tensor(recorder, a), tensor(recorder, b)
    if not a.ndim or not b.ndim:
        raise ArgumentError(f"a scalar cannot be an operand of @, at {recorder.facts.place}")
    rows, columns = ["i"] * (a.ndim > 1), ["j"] * (b.ndim > 1)
    factors = [(a, [*_batch(a.ndim - 2), *rows, "k"]), (b, [*_batch(b.ndim - 2), "k", *columns])]
    result = [*_batch(max(a.ndim, b.ndim) - 2), *rows, *columns]
    product = _contract(recorder, factors, result, resolve(recorder, np.matmul, [a, b], dtype)[-1])
    return laid_out(product, _layout(factors, result, _batch(max(a.ndim, b.ndim) - 2)), incidental=True)


def conjugated(a: Tensor) -> Any:
    return a.conj() if is_complex(a.dtype) else a


@handles(np.vecdot)
def _vecdot(recorder: Recorder, a: Any, b: Any, dtype: Any = None) -> Tensor:
    a, b = conjugated(tensor(recorder, a)), tensor(recorder, b)
    factors = [(x, [*_batch(x.ndim - 1), "k"]) for x in (a, b)]
    batch = _batch(max(a.ndim, b.ndim) - 1)
    product = _contract(recorder, factors, batch, resolve(recorder, np.vecdot, [a, b], dtype)[-1])
    return laid_out(product, _layout(factors, batch, batch), incidental=True)


@handles(np.tensordot)
def _tensordot(recorder: Recorder, a: Any, b: Any, axes: Any = 2) -> Tensor:
    return as_array(_summed_over(recorder, a, b, axes))


def _summed_over(recorder: Recorder, a: Any, b: Any, axes: Any) -> Tensor:
    a, b = tensor(recorder, a), tensor(recorder, b)
    ours, theirs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    shared = dict(zip(normal_axes(theirs, b.ndim), normal_axes(ours, a.ndim), strict=True))
    left = [f"a{n}" for n in range(a.ndim)]
    right = [left[shared[n]] if n in shared else f"b{n}" for n in range(b.ndim)]
    result = [label for label in left + right if (label in left) != (label in right)]
    return _contract(recorder, [(a, left), (b, right)], result, common_type(a, b))


@handles(np.dot, ".dot")
def _dot(recorder: Recorder, a: Any, b: Any, out: Any = None) -> Any:
    a, b = tensor(recorder, a), tensor(recorder, b)
    product = _summed_over(recorder, a, b, (-1, max(b.ndim - 2, 0))) if a.ndim and b.ndim else _scaled(recorder, a, b)
    return write_out(recorder, product, out, "no")


@handles(np.inner)
def _inner(recorder: Recorder, a: Any, b: Any) -> Tensor:
    a, b = tensor(recorder, a), tensor(recorder, b)
    return _summed_over(recorder, a, b, (-1, -1)) if a.ndim and b.ndim else _scaled(recorder, a, b)


def _scaled(recorder: Recorder, a: Tensor, b: Tensor) -> Tensor:
    """A product with a scalar. NumPy gives what BLAS can take to BLAS, and the rest to `multiply`."""
    product = _summed_over(recorder, a, b, 0)
    if product.ndim <= 2 and part_type(product.dtype) in (FLOAT32, FLOAT64):
        return product
    array = a if a.ndim else b
    is_cast = array.dtype != product.dtype  # Which copies it first.
    return laid_out(product, order_like(array) if is_cast else iterator_order(array.ndim, [array]))


@handles(np.vdot)
def _vdot(recorder: Recorder, a: Any, b: Any) -> Tensor:
    return _summed_over(recorder, conjugated(reshape(recorder, a, -1)), reshape(recorder, b, -1), 1)


@handles(np.outer)
def _outer(recorder: Recorder, a: Any, b: Any, out: Any = None) -> Any:
    return call_ufunc(recorder, np.multiply, reshape(recorder, a, (-1, 1)), reshape(recorder, b, -1), out=out)


_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


@handles(np.einsum)
def _einsum(
    recorder: Recorder, subscripts: Any, *operands: Any, out: Any = None, dtype: Any = None, optimize: Any = None
) -> Any:
    if not isinstance(subscripts, str):
        raise Unsupported("einsum with lists of axes", hint="Give the subscripts as a string.")
    arrays = [tensor(recorder, a) for a in operands]
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    wrong = ArgumentError(f"the subscripts {subscripts!r} do not fit their operands, at {recorder.facts.place}")

    def labels(term: str, rank: int) -> list[Hashable]:
        if (parts := _TERM.fullmatch(term)) is None:
            raise wrong
        found = [*parts[1], *(_batch(rank - len(parts[1] + parts[3])) if parts[2] else []), *parts[3]]
        if len(found) != rank:
            raise wrong
        return found

    if len(terms := inputs.split(",")) != len(arrays):
        raise wrong
    factors = [(a, labels(term, a.ndim)) for a, term in zip(arrays, terms, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    letters = [letter for letter in output if letter.isalpha()]
    if len(set(letters)) < len(letters) or not set(letters) <= set(inputs):
        raise wrong
    result = labels(output, len(letters) + max(len(_broadcast_part(*factor)) for factor in factors))
    if len(arrays) == 1 and set(result) == set(factors[0][1]) and out is None:
        return _rearranged(recorder, factors[0], result)
    return write_out(recorder, _evaluated(recorder, factors, result, dtype, optimize), out, "safe")


def _rearranged(recorder: Recorder, factor: Factor, result: Labels) -> Any:
    """An `einsum` of one operand with no sum, which is a view."""
    a, labels = factor
    extents = dict(zip(labels, a.extents, strict=True))
    for label, extent in zip(labels, a.extents, strict=True):
        if not recorder.facts.require("a diagonal", equal(extent, extents[label])):
            shape = recorder.facts.shown(a.extents)
            raise ArgumentError(f"the shape {shape} has no such diagonal, at {recorder.facts.place}")
    return _by_labels(factor, result) if result else a[()]


def _evaluated(recorder: Recorder, factors: Sequence[Factor], result: Labels, dtype: Any, optimize: Any) -> Tensor:
    """Any other `einsum`. It is contracted in the cheapest pairs, unless `optimize` is a path, or False."""
    kind = common_type(*(a for a, _ in factors)) if dtype is None else element_type(dtype)
    asked = optimize not in (False, None)
    # NumPy's own pairs may wrap or round in a narrower dtype than the result's, so then they are followed.
    is_mixed = asked and dtype is None and any(a.dtype != kind for a, _ in factors)
    if optimize is not False and not is_mixed and not isinstance(optimize, list):
        optimize = ("optimal" if len(factors) <= _MOST_SEARCHED else "greedy", 1 << 62)
    path = _path(recorder, factors, result, optimize)
    if path[1:]:
        value = _in_pairs(recorder, factors, result, None if is_mixed else kind, path)
    else:
        value = _contract(recorder, factors, result, kind, True)
    if asked and len(factors) > 1:  # NumPy's way from the path to matrix products differs between its versions.
        return laid_out(value, derived_order([], tuple(range(value.ndim)), uncertain=True))
    summed = {label for _, labels in factors for label in labels} - set(result)
    return laid_out(value, _layout(factors, result, [*result, *sorted(summed, key=str)]), incidental=True)
