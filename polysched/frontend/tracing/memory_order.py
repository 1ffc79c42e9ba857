"""The strides of a view, and the order in memory that NumPy gives the result of a ufunc or a copy."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

from polysched.frontend.tracing.facts import Facts
from polysched.frontend.tracing.recorder import Shape, TensorStorage, axes, axis_names
from polysched.frontend.tracing.tracers import Tensor
from polysched.model.arrays import Array, dense_strides
from polysched.model.index import ONE, ZERO, Index, equal, negation

# From this size up, an operator may write its result over an operand that nothing else refers to.
_ELIDED_BYTES = 256 * 1024


# The axes of an array, from the slowest in memory to the fastest.
Order = tuple[int, ...]


class UncertainOrder(Order):
    """An order that NumPy may not give the array: its choice turns on symbolic sizes, its version or its platform.

    Such an array is never taken to be contiguous, so a write that would tell a view of it from a copy is refused.
    """

    __slots__ = ()


def storage_strides(facts: Facts, storage: TensorStorage) -> Shape:
    if storage.strides is not None:
        return storage.strides
    return dense_strides([facts.polynomial(facts.length(extent)) for extent in storage.extents], storage.order)


def placement(view: Tensor) -> tuple[Shape, Index] | None:
    """The strides and the offset of a view, in elements, or None if it has none that sizes alone decide."""
    facts, storage = view.recorder.facts, view.storage
    strides = storage_strides(facts, storage)
    if view.subscripts == axes(view.ndim) and view.lens is None:
        return strides, ZERO
    given = view.subscripts
    if view.lens is not None:  # Count in bytes, with one more axis for those of an element.
        given, strides = (*given, view.lens.bytes), (*(stride * storage.dtype.itemsize for stride in strides), ONE)
    subscripts = [facts.polynomial(s) for s in given if isinstance(s, Index)]
    if len(subscripts) < len(given):
        return None
    address = Array(storage.key, storage.dtype, storage.extents, strides).address(subscripts)
    if view.lens is not None:
        if address % view.dtype.itemsize != ZERO:
            return None
        address //= view.dtype.itemsize
    names = axis_names(view.ndim)
    slopes = tuple(slope for name in names if (slope := address.slope(name)) is not None)
    if len(slopes) < len(names) or any(not slope.variables.isdisjoint(names) for slope in slopes):
        return None
    return slopes, address.substitute(dict.fromkeys(names, 0))


def axis_steps(view: Tensor) -> list[int]:
    """How many bytes apart neighbours along each axis typically lie. It is zero for an axis with one element."""
    return list(map(abs, signed_steps(view)))


def signed_steps(view: Tensor) -> list[int]:
    facts, names = view.recorder.facts, axis_names(view.ndim)
    strides = view.storage.strides or dense_strides(view.storage.extents, view.storage.order)
    steps = [*(facts.typical(stride) * view.storage.dtype.itemsize for stride in strides), 1]
    subscripts = [*view.subscripts, view.lens.bytes if view.lens else ZERO]
    pairs = [(s, step) for s, step in zip(subscripts, steps, strict=True) if isinstance(s, Index)]

    def address(axis: str | None) -> int:
        point = {name: int(name == axis) for name in names}
        return sum(facts.typical(subscript.substitute(point)) * stride for subscript, stride in pairs)

    origin = address(None)
    return [0 if n == ONE else address(name) - origin for name, n in zip(names, view.extents, strict=True)]


def in_c_order(view: Tensor) -> bool:
    """Whether no axis has a longer step than one before it."""
    if view.is_whole and view.storage.order == tuple(range(view.ndim)):
        return True
    steps = [step for step, extent in zip(axis_steps(view), view.extents, strict=True) if extent != ONE]
    return all(slow >= fast for slow, fast in pairwise(steps))


def may_be_unit(view: Tensor, among: Shape | None = None) -> bool:
    """Whether a symbolic extent, of all or `among` some, may be 1. NumPy then ignores the stride of that axis."""
    extents = view.extents if among is None else among
    return not all(n.is_constant or view.recorder.facts.proves(negation(equal(n, 1))) for n in extents)


def derived_order(sources: Iterable[Tensor], order: Order, uncertain: bool = False) -> Order:
    """`order`, marked as uncertain if it is, or if the order of one of its `sources` is."""
    inherited = any(view.ndim > 1 and isinstance(view.storage.order, UncertainOrder) for view in sources)
    return UncertainOrder(order) if len(order) > 1 and (uncertain or inherited) else order


def insertion_sorted(listed: Iterable[int], votes: Callable[[int, int], list[bool]]) -> list[int]:
    """NumPy's sort of axes. One goes before another if there are `votes` on the pair, and all are for it."""
    done: list[int] = []
    for axis in listed:
        position = len(done)
        for candidate in reversed(range(position)):
            if not all(cast := votes(axis, done[candidate])):
                break
            if cast:
                position = candidate
        done.insert(position, axis)
    return done


def iterator_order(rank: int, operands: Sequence[object]) -> Order:
    """The order "K" of `np.nditer`: that of the operands, and C's wherever they differ or do not care."""
    plain = tuple(range(rank))
    views = [view for view in operands if isinstance(view, Tensor) and view.ndim > 1]
    if all(map(in_c_order, views)):
        return derived_order(views, plain)
    steps = [[0] * (rank - view.ndim) + axis_steps(view) for view in views]

    def faster(axis: int, other: int) -> list[bool]:
        return [step[other] > step[axis] for step in steps if step[other] and step[axis]]

    order = tuple(reversed(insertion_sorted(reversed(plain), faster)))
    kinds = {(view.extents, order_like(view)) for view in views}
    return derived_order(views, order, len(kinds) > 1 and any(map(may_be_unit, views)))


def kept_order(rank: int, operands: Sequence[object]) -> Order:
    """The order of an elementwise operation's result."""
    order = iterator_order(rank, operands)
    return UncertainOrder(order) if any(_may_be_elided(operand, order) for operand in operands) else order


def _may_be_elided(operand: object, order: Order) -> bool:
    """Whether NumPy may reuse `operand`, a large temporary, for a result that would otherwise lie in another order."""
    if not isinstance(operand, Tensor) or operand.storage.name or not operand.is_whole or operand.ndim != len(order):
        return False
    own, wanted = ([n for n in each if operand.extents[n] != ONE] for each in (operand.storage.order, order))
    count = math.prod(extent.constant if extent.is_constant else _ELIDED_BYTES for extent in operand.extents)
    return own != wanted and count * operand.dtype.itemsize >= _ELIDED_BYTES


def order_like(view: Tensor) -> Order:
    """NumPy's order "K" for a copy of `view`: by its steps, where each axis of extent 1 keeps its place."""
    if view.ndim < 2:
        return tuple(range(view.ndim))
    steps = axis_steps(view)
    moving = [axis for axis in range(view.ndim) if view.extents[axis] != ONE]
    ranked = iter(sorted(moving, key=lambda axis: -steps[axis]))
    return derived_order([view], tuple(next(ranked) if axis in moving else axis for axis in range(view.ndim)))


def named_order(order: str | None, rank: int, like: Tensor | None = None) -> Order:
    """The order of a copy of `like`, from one of NumPy's letters."""
    letter, plain = (order or "K").upper(), tuple(range(rank))
    if letter not in ("C", "F", "K"):
        raise ValueError(f"order={order!r}: give 'C', 'F' or 'K'.")
    if letter == "K" and like is not None and like.ndim == rank:
        return order_like(like)
    return plain[::-1] if letter == "F" else plain
