"""Sums of products: `@`, `dot`, `einsum` and their kin, all as one labelled contraction."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from polysched.errors import ArgumentError, Unsupported
from polysched.frontend.operands import apply, cast, common_type, deliver, element_type, tensor
from polysched.frontend.record import Recorder, axes
from polysched.frontend.reductions import fold, narrowed
from polysched.frontend.shapes import aligned, broadcast
from polysched.frontend.shaping import reshape
from polysched.frontend.ufuncs import call_ufunc, resolve, wide
from polysched.frontend.values import Tensor, handles, normal_axes, whole
from polysched.model.dtypes import DType
from polysched.model.index import ONE, Index, equal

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
            if stretch and known == ONE:
                extents[label] = extent
            elif not (
                isinstance(label, int)
                or (stretch and extent == ONE)
                or facts.require("a product", equal(known, extent))
            ):
                shapes = " and ".join(str(facts.shown(a.extents)) for a, _ in factors)
                raise ArgumentError(f"the shapes {shapes} differ along an axis that they share, at {facts.place}")
    loops = [*result, *(label for label in extents if label not in result)]
    at = dict(zip(loops, axes(len(loops)), strict=True))
    terms = []
    for a, labels in factors:
        point = aligned(facts, a.extents, tuple(extents[label] for label in labels), [at[label] for label in labels])
        terms.append(cast(cast(a.at(point), dtype), wide(dtype)))
        if len(loops) > len(result) and any(extents[label] != ONE for label in loops if label not in labels):
            a.storage.reused = True
    term, shape = reduce(partial(apply, "multiply"), terms), tuple(extents[label] for label in loops)
    if len(loops) == len(result):
        return whole(recorder, recorder.define(cast(term, dtype), shape), scalar=not shape)
    return narrowed(fold(recorder, "add", term, shape[: len(result)], shape[len(result) :]), dtype)


def _in_pairs(recorder: Recorder, factors: Sequence[Factor], result: Labels, dtype: DType, path: Any) -> Tensor:
    """Contract a few factors at a time, along a `path` as `np.einsum_path` gives. What lies between is not rounded."""
    left = [(narrowed(a, dtype), labels) for a, labels in factors]
    for n, positions in enumerate(path, 1):
        taken = [left[position] for position in sorted(positions)]
        left = [factor for position, factor in enumerate(left) if position not in positions]
        needed = {*result, *(label for _, labels in left for label in labels)}
        letters = (label for _, labels in taken for label in labels if label in needed and not isinstance(label, int))
        batch = _batch(max(len(_broadcast_part(*factor)) for factor in taken))
        kept = result if n == len(path) else [*batch, *dict.fromkeys(letters)]
        left.append((_contract(recorder, taken, kept, wide(dtype), True), kept))
    return narrowed(left[0][0], dtype)


def _path(recorder: Recorder, factors: Sequence[Factor], result: Labels, optimize: Any) -> Any:
    """The order with the fewest terms at the example's sizes, unless `optimize` is an order, or False."""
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
    given = isinstance(optimize, list) and optimize[:1] == ["einsum_path"]
    search = optimize if given else ("optimal" if len(factors) <= _MOST_SEARCHED else "greedy", 1 << 62)
    arguments: list[Any] = [*(part for operand in operands for part in operand), list(map(number.get, result))]
    try:
        return np.einsum_path(*arguments, optimize=search)[0][1:]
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
    return _contract(recorder, factors, result, resolve(recorder, np.matmul, [a, b], dtype)[-1])


@handles(np.vecdot)
def _vecdot(recorder: Recorder, a: Any, b: Any, dtype: Any = None) -> Tensor:
    a, b = tensor(recorder, a), tensor(recorder, b)
    factors = [(x, [*_batch(x.ndim - 1), "k"]) for x in (a, b)]
    return _contract(
        recorder, factors, _batch(max(a.ndim, b.ndim) - 1), resolve(recorder, np.vecdot, [a, b], dtype)[-1]
    )


@handles(np.tensordot)
def _tensordot(recorder: Recorder, a: Any, b: Any, axes: Any = 2) -> Tensor:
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
    return deliver(
        recorder, _tensordot(recorder, a, b, (-1, max(b.ndim - 2, 0)) if a.ndim and b.ndim else 0), out, "no"
    )


@handles(np.inner)
def _inner(recorder: Recorder, a: Any, b: Any) -> Tensor:
    a, b = tensor(recorder, a), tensor(recorder, b)
    return _tensordot(recorder, a, b, (-1, -1) if a.ndim and b.ndim else 0)


@handles(np.vdot)
def _vdot(recorder: Recorder, a: Any, b: Any) -> Tensor:
    return _tensordot(recorder, reshape(recorder, a, -1), reshape(recorder, b, -1), 1)


@handles(np.outer)
def _outer(recorder: Recorder, a: Any, b: Any, out: Any = None) -> Any:
    return call_ufunc(recorder, np.multiply, reshape(recorder, a, (-1, 1)), reshape(recorder, b, -1), out=out)


_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


@handles(np.einsum)
def _einsum(
    recorder: Recorder, subscripts: Any, *operands: Any, out: Any = None, dtype: Any = None, optimize: Any = True
) -> Any:
    if not isinstance(subscripts, str):
        raise Unsupported("einsum with lists of axes")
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
    kind, path = (
        common_type(*arrays) if dtype is None else element_type(dtype),
        _path(recorder, factors, result, optimize),
    )
    value = (
        _in_pairs(recorder, factors, result, kind, path)
        if path[1:]
        else _contract(recorder, factors, result, kind, True)
    )
    if len(arrays) == 1 and set(result) == set(factors[0][1]):
        hint = "It is a view in NumPy. Add .copy(), or use np.transpose."
        recorder.alias(arrays[0].storage, value.storage, "writing to an einsum with no sum, or to its operand,", hint)
    return deliver(recorder, value, out, "safe")
