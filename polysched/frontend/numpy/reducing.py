"""Reductions and scans in plain serial form: one operation that initialises, and one that updates."""

from typing import Any

import numpy as np

from polysched.analysis.folds import IDENTITIES, Operator, identity
from polysched.errors import ArgumentError, Unsupported
from polysched.frontend.numpy.result_orders import restricted
from polysched.frontend.numpy.shaping import broadcast_to, diagonal, normal_axes, normal_axis, reshape, with_axis
from polysched.frontend.numpy.ufuncs import call_ufunc, compute_dtype, operation_name
from polysched.frontend.numpy.writes import write_out
from polysched.frontend.tracing.builders import cast, guarded
from polysched.frontend.tracing.conversions import converted, operand, read, tensor
from polysched.frontend.tracing.dtype_rules import element_type
from polysched.frontend.tracing.from_data import most_elements
from polysched.frontend.tracing.handlers import HANDLERS, handles
from polysched.frontend.tracing.memory_order import kept_order
from polysched.frontend.tracing.recorder import Operation, Recorder, Shape, axes
from polysched.frontend.tracing.shape_rules import fit, shape_of
from polysched.frontend.tracing.tracers import Tensor, new_array, size, whole
from polysched.model.dtypes import BOOL, FLOAT64, INT64, DType, is_complex, is_inexact, part_type
from polysched.model.expressions import Expression, IndexValue, apply, test, where
from polysched.model.index import ONE, at_least, product

_ON_BOOL = {"add": "logical_or", "maximum": "logical_or", "multiply": "logical_and", "minimum": "logical_and"}
# NumPy adds fewer terms than the first in turn, and more in pairs. BLAS cuts a product of matrices about at the second.
PAIRWISE_RUN, BLOCKED_RUN = 8, 256


def _masked(mask: Expression, operation: str, term: Expression) -> Expression:
    return where(mask, term, identity(operation, term.dtype))


def _step(operation: str, dtype: DType) -> str:
    """The operation that takes in one more term."""
    if is_complex(dtype) and operation == "multiply":
        return "scalar_multiply"
    return _ON_BOOL.get(operation, operation) if dtype == BOOL else operation


def fold(
    recorder: Recorder,
    operation: str,
    term: Expression,
    kept: Shape,
    reduced: Shape,
    order: tuple[int, ...] | None = None,
    initial: Expression | None = None,
    run: int | None = None,
) -> Tensor:
    """Combine `term`, an expression of the `kept` axes and then the `reduced` ones, over the latter.

    NumPy adds at most a `run` of the terms one after another, or if that is None, all of them.
    """
    total = recorder.define(identity(operation, term.dtype) if initial is None else initial, kept, order)
    total.closed_form = None
    value = apply(_step(operation, term.dtype), total.whole, term)
    run = run if Operator(operation, term.dtype).sums else None
    scope = recorder.facts.scope
    recorder.emit(Operation("update", scope, kept + reduced, total.whole, value, shared=len(kept), run=run))
    return whole(recorder, total, scalar=not kept)


def squared_magnitude(a: Any) -> Any:
    return a.real * a.real + a.imag * a.imag if is_complex(a.dtype) else a * a


def as_dtype(value: Tensor, dtype: DType) -> Tensor:
    return value if value.dtype == dtype else converted(value.recorder, value, dtype)


def _result_type(ufunc: np.ufunc, a: Tensor, dtype: Any) -> DType:
    if operation_name(ufunc) not in (*IDENTITIES, "maximum", "minimum"):
        raise Unsupported(f"a reduction with {ufunc.__name__}", hint="Use a loop.")
    return element_type(ufunc.reduce(np.ones(1, a.dtype), dtype=dtype).dtype)


@handles(np.ufunc.reduce)
def reduce_axes(
    recorder: Recorder,
    ufunc: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    facts, a, name = recorder.facts, tensor(recorder, array), ufunc.__name__
    out = out[0] if isinstance(out, tuple) else out
    if out is not None and dtype is None and out.dtype != _result_type(ufunc, a, None):
        raise Unsupported("a reduction into an out= of another dtype", hint="Give dtype= too.")
    dtype = _result_type(ufunc, a, dtype)
    over = sorted(normal_axes(None if not a.ndim and axis in (0, -1) else axis, a.ndim))
    filled = (facts.require(f"a {name}", at_least(a.extents[n], 1)) for n in over)
    if initial is None and name not in IDENTITIES and (where is not True or not all(filled)):
        raise ArgumentError(f"the {name} at {facts.place} is of no elements, and has no initial value")
    in_memory = kept_order(a.ndim, [a])
    if Operator(name, dtype).overflows:  # NumPy's order decides whether it does.
        over.sort(key=in_memory.index)
    kept = [n for n in range(a.ndim) if keepdims or n not in over]
    loops = axes(len(kept) + len(over))
    point = [loops[len(kept) + over.index(n)] if n in over else loops[kept.index(n)] for n in range(a.ndim)]
    term = cast(cast(a.at(point), dtype), compute_dtype(dtype))
    if where is not True:
        fit(facts, shape_of(mask := operand(recorder, where)), a.extents)
        term = _masked(read(recorder, mask, BOOL, a.extents, point), name, term)
    start = None if initial is None else cast(read(recorder, operand(recorder, initial), dtype), term.dtype)
    extents = tuple(ONE if n in over else a.extents[n] for n in kept)
    order = restricted(in_memory, kept)
    fastest = next((n for n in reversed(in_memory) if a.extents[n] != ONE), None)
    run = PAIRWISE_RUN if fastest in over else None
    total = fold(recorder, name, term, extents, tuple(a.extents[n] for n in over), order, start, run)
    if total.scalar and (name, a.dtype, dtype, start) == ("add", BOOL, INT64, None):
        total.storage.upper_bound = most_elements(recorder, a.extents)
    return write_out(recorder, as_dtype(total, dtype), out, "unsafe")


@handles(np.sum, ".sum", bind=np.add)
@handles(np.prod, ".prod", bind=np.multiply)
def _total(ufunc: np.ufunc, recorder: Recorder, a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
    return reduce_axes(recorder, ufunc, a, axis, *args, **options)


@handles(np.max, np.amax, ".max", bind=np.maximum)
@handles(np.min, np.amin, ".min", bind=np.minimum)
@handles(np.any, ".any", bind=np.logical_or)
@handles(np.all, ".all", bind=np.logical_and)
def _untyped(ufunc: np.ufunc, recorder: Recorder, a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
    dtype = BOOL if ufunc in (np.logical_or, np.logical_and) else None
    return reduce_axes(recorder, ufunc, a, axis, dtype, *args, **options)


@handles(np.count_nonzero)
def _count_nonzero(recorder: Recorder, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return reduce_axes(recorder, np.add, tensor(recorder, a).astype(BOOL, copy=False), axis, keepdims=keepdims)


@handles(np.ptp)
def _peak_to_peak(recorder: Recorder, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = tensor(recorder, a)
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@handles(np.trace, ".trace")
def _trace(recorder: Recorder, a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Any:
    return reduce_axes(recorder, np.add, diagonal(recorder, a, offset, axis1, axis2), -1, dtype)


def _average_type(a: Tensor, dtype: Any) -> DType:
    found = element_type(dtype) if dtype is not None else a.dtype if is_inexact(a.dtype) else FLOAT64
    if not is_inexact(found):
        raise Unsupported(f"a mean in {found}", hint="Convert the result with .astype.")
    return found


def _average(recorder: Recorder, a: Tensor, axis: Any, dtype: DType, keepdims: bool, where: Any, ddof: Any = 0) -> Any:
    facts = recorder.facts
    lengths = (facts.polynomial(facts.length(a.extents[n])) for n in normal_axes(axis, a.ndim))
    count: Any = size(recorder, product(lengths))
    if where is not True:
        count = broadcast_to(recorder, where, a.shape).sum(axis, keepdims=keepdims)
    if not (isinstance(ddof, int) and ddof == 0):
        count = HANDLERS[max](recorder, count - ddof, 0) if where is True else np.maximum(count - ddof, 0)
    total = reduce_axes(recorder, np.add, a, axis, compute_dtype(dtype), keepdims=keepdims, where=where)
    return total / converted(recorder, count, total.dtype)


@handles(np.mean, ".mean")
def _mean(
    recorder: Recorder,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Any:
    dtype = _average_type(a := tensor(recorder, a), dtype)
    return write_out(recorder, as_dtype(_average(recorder, a, axis, dtype, keepdims, where), dtype), out, "unsafe")


@handles(np.var, ".var", bind=False)
@handles(np.std, ".std", bind=True)
def _spread(
    root: bool,
    recorder: Recorder,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Any:
    is_given, dtype = dtype is not None, _average_type(a := tensor(recorder, a), dtype)
    mean = _average(recorder, a, axis, dtype, True, where)
    deviation = as_dtype(a, np.promote_types(mean.dtype, compute_dtype(a.dtype))) - mean
    variance = _average(recorder, squared_magnitude(deviation), axis, part_type(dtype), keepdims, where, ddof)
    result = call_ufunc(recorder, np.sqrt, variance) if root else variance
    return write_out(recorder, as_dtype(result, dtype if is_given else part_type(dtype)), out, "unsafe")


@handles(np.linalg.norm)
def _norm(recorder: Recorder, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    dtype = _average_type(x := tensor(recorder, x), None)
    x, rank = as_dtype(x, compute_dtype(dtype)), len(normal_axes(axis, x.ndim))
    dtype = part_type(dtype)
    if ord is None or (ord, rank) in ((2, 1), ("fro", 2)):
        return as_dtype(call_ufunc(recorder, np.sqrt, squared_magnitude(x).sum(axis, keepdims=keepdims)), dtype)
    if rank == 1 and ord not in (1, np.inf) and isinstance(ord, int | float) and ord > 0:
        return as_dtype((abs(x) ** ord).sum(axis, keepdims=keepdims) ** (1 / ord), dtype)
    if rank == x.ndim == 2 and axis is None and ord in (1, np.inf):
        return as_dtype(abs(x).sum(int(ord != 1), keepdims=keepdims).max(keepdims=keepdims, initial=0), dtype)
    if rank != 1 or ord not in (1, np.inf):
        raise Unsupported(f"the norm with ord={ord!r} over {rank} axes", hint="Write it with abs, sum and max.")
    ufunc = np.add if ord == 1 else np.maximum
    return as_dtype(reduce_axes(recorder, ufunc, abs(x), axis, keepdims=keepdims, initial=0), dtype)


@handles(np.argmax, ".argmax", bind=np.maximum)
@handles(np.argmin, ".argmin", bind=np.minimum)
def _position(ufunc: np.ufunc, recorder: Recorder, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """Two reductions, so that both may run in parallel: the extreme, then the first place that has it or a NaN."""
    a = tensor(recorder, a)
    if axis is None:
        found = _position(ufunc, recorder, reshape(recorder, a, -1), 0)
        return reshape(recorder, found, (1,) * a.ndim) if keepdims else found
    axis = normal_axis(axis, a.ndim)
    extreme = reduce_axes(recorder, ufunc, a, axis, compute_dtype(a.dtype), keepdims=True)
    value, last = cast(a.at(), extreme.dtype), IndexValue(INT64, a.extents[axis] - 1)
    hit = test("equal", value, read(recorder, extreme, extreme.dtype, a.extents))
    if is_inexact(a.dtype):
        hit = test("logical_or", hit, test("isnan", value))
    places = new_array(recorder, where(hit, IndexValue(INT64, axes(a.ndim)[axis]), last), a.extents)
    found = reduce_axes(recorder, np.minimum, places, axis, keepdims=keepdims)
    if found.scalar:
        found.storage.upper_bound = most_elements(recorder, (a.extents[axis],))
    return found


@handles(np.ufunc.accumulate)
def _accumulate(recorder: Recorder, ufunc: np.ufunc, array: Any, axis: Any = 0, *args: Any, **options: Any) -> Any:
    return _scan(ufunc, recorder, array, axis, *args, **options)


@handles(np.cumsum, ".cumsum", bind=np.add)
@handles(np.cumprod, ".cumprod", bind=np.multiply)
def _scan(ufunc: np.ufunc, recorder: Recorder, a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    a, axis = with_axis(recorder, a, axis)
    dtype = _result_type(ufunc, a, dtype)
    totals = whole(recorder, recorder.allocate(compute_dtype(dtype), a.extents, kept_order(a.ndim, [a])))
    point, term = axes(a.ndim), cast(cast(a.at(), dtype), compute_dtype(dtype))
    later = at_least(point[axis], 1)
    previous = guarded(totals.at([at - (n == axis) for n, at in enumerate(point)]), later)
    operator = Operator(_step(ufunc.__name__, dtype), term.dtype)
    if operator.name == "scalar_multiply":  # It has no neutral: 1 times an infinity has a NaN in it.
        value = where(later, operator(previous, term), term)
    else:
        value = operator(where(later, previous, operator.neutral), term)
    recorder.write("update", a.extents, totals.at(), value)
    return write_out(recorder, as_dtype(totals, dtype), out[0] if isinstance(out, tuple) else out, "unsafe")
