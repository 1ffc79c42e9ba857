"""The order in memory of the results of particular NumPy functions, where it is neither C's nor a ufunc's.

A layout shows in results, and decides whether a later `reshape` or `ravel` is a view or a copy. `a[:, idx]` has its
columns one after another, so its `ravel` is a copy, and a write to the one does not reach the other.
"""

from collections.abc import Collection, Sequence
from itertools import pairwise

from polysched.frontend.tracing import memory_order
from polysched.frontend.tracing.memory_order import Order, UncertainOrder
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import Tensor
from polysched.model.index import ONE, ZERO


def normalise_temporaries(recorder: Recorder, returned: Collection[str]) -> None:
    """Put in C's order the temporaries whose own is incidental, or inherited from one that is.

    Once the function has run, only a result shows its layout. The scores of `einsum("bqhd,bkhd->bhqk")` have `h`
    fastest in NumPy, which would make a softmax along `k` slow.
    """
    turned: set[str] = set()
    for operation in recorder.operations:
        storage = recorder.storage[operation.target.array]
        in_question = storage.has_incidental_order or not turned.isdisjoint(operation.reads)
        if in_question and list(storage.order) != sorted(storage.order):
            turned.add(storage.key)
    for key in turned.difference(returned):
        recorder.storage[key].order = tuple(sorted(recorder.storage[key].order))


def laid_out(new: Tensor, order: Order | None = None, incidental: bool = False) -> Tensor:
    """An array that has just been made, and that nothing else refers to, with its axes in `order`, or in C's.

    An `incidental` order only follows from how NumPy happens to compute the array, and suits none of its readers.
    """
    assert new.is_whole and not new.storage.is_argument
    new.storage.order = tuple(range(new.ndim)) if order is None else order
    new.storage.has_incidental_order = incidental
    return new


def merges(a: Tensor, runs: Sequence[Sequence[int]], dense: bool = False) -> bool:
    """Whether each run of axes is known to step through memory as one axis would; if `dense`, with a stride of 1."""
    facts = a.recorder.facts
    if not any(runs):
        return True
    if isinstance(a.storage.order, UncertainOrder) or (placed := memory_order.placement(a)) is None:
        return False
    strides = [facts.polynomial(stride) for stride in placed[0]]
    for run in filter(None, runs):
        if dense and strides[run[-1]] != ONE:
            return False
        for slow, fast in pairwise(run):
            if strides[slow] != strides[fast] * facts.polynomial(facts.length(a.extents[fast])):
                return False
    return True


def is_dense(a: Tensor, order: Sequence[int]) -> bool:
    """Whether `a` is known to be contiguous, with its axes in `order`."""
    return ZERO in a.extents or merges(a, [[axis for axis in order if a.extents[axis] != ONE]], dense=True)


def has_fixed_layout(a: Tensor) -> bool:
    """Whether `a` has the same extents and strides in every call and iteration, and they are NumPy's for certain."""
    numbers = (*a.extents, *a.storage.extents, *(a.storage.strides or ()))
    if isinstance(a.storage.order, UncertainOrder) or not all(number.is_constant for number in numbers):
        return False
    return (placed := memory_order.placement(a)) is not None and all(stride.is_constant for stride in placed[0])


def mark_if_uncertain(copy: Tensor, source: Tensor) -> bool:
    """Mark the order of `copy` as uncertain if `source`, which it stands for, may differ. True if that is new."""
    order = copy.storage.order
    if isinstance(order, UncertainOrder) or source.ndim != copy.ndim or is_dense(source, order):
        return False
    copy.storage.order = UncertainOrder(order)
    return True


def may_overlap(a: Tensor, b: object) -> bool:
    """Whether `b` is an array that may share memory with `a`, as any two arguments may."""
    return isinstance(b, Tensor) and (a.storage is b.storage or (a.storage.is_argument and b.storage.is_argument))


def restricted(order: Order, kept: Sequence[int]) -> Order:
    """`order` among the axes `kept`, which are numbered anew."""
    found = tuple(kept.index(axis) for axis in order if axis in kept)
    return UncertainOrder(found) if isinstance(order, UncertainOrder) and len(found) > 1 else found


def joined_order(parts: Sequence[Tensor]) -> Order:
    """The order of `np.concatenate`. Unlike a ufunc it sorts from the slowest axis, and a broadcast one is fastest."""
    steps = [(part.extents, memory_order.axis_steps(part)) for part in parts]

    def slower(axis: int, other: int) -> list[bool]:
        return [step[axis] > step[other] for extents, step in steps if ONE not in (extents[axis], extents[other])]

    order = tuple(memory_order.insertion_sorted(range(parts[0].ndim), slower))
    uncertain = any(map(memory_order.may_be_unit, parts)) and not all(map(memory_order.in_c_order, parts))
    return memory_order.derived_order(parts, order, uncertain)


def contiguous_order(a: Tensor) -> Order:
    """The order of `np.pad` and `np.round`: Fortran's if `a` is contiguous in that order alone, else C's."""
    plain = tuple(range(a.ndim))
    if memory_order.in_c_order(a):
        return memory_order.derived_order([a], plain)
    if is_dense(a, plain[::-1]):
        return memory_order.derived_order([a], plain[::-1], memory_order.may_be_unit(a))
    return memory_order.derived_order([a], plain, not has_fixed_layout(a))


def resized_order(a: Tensor) -> Order:
    """The order of `np.empty_like(a, shape=...)` with as many axes, where those of extent 1 may grow."""
    plain = tuple(range(a.ndim))
    if ONE not in a.extents and not memory_order.may_be_unit(a):
        return memory_order.order_like(a)
    if is_dense(a, plain) or is_dense(a, plain[::-1]):
        return contiguous_order(a)
    return UncertainOrder(memory_order.order_like(a))  # It turns on the strides of those axes, which are not kept.


def gathered_order(view: Tensor, picked: range, indices: Sequence[Tensor]) -> Order:
    """The order of a subscript with index arrays. The axes `picked` by those are slowest, and the others follow."""
    sliced = [axis for axis in range(view.ndim) if axis not in picked]
    among = memory_order.iterator_order(len(picked), indices)
    if any(view.extents[axis] != ONE for axis in sliced):  # The indices matter only if each picks one element.
        plain = tuple(range(len(picked)))
        among = UncertainOrder(plain) if among != plain and memory_order.may_be_unit(view) else plain
    within = memory_order.order_like(view.arranged(sliced))
    order = (*(picked[n] for n in among), *(sliced[n] for n in within))
    is_uncertain = isinstance(among, UncertainOrder) or isinstance(within, UncertainOrder)
    return UncertainOrder(order) if is_uncertain else order
