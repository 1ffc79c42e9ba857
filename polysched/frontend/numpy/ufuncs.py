"""NumPy's ufuncs and the other elementwise functions."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from polysched.errors import ArgumentError, Unsupported
from polysched.frontend.numpy.result_orders import contiguous_order, laid_out
from polysched.frontend.numpy.writes import range_checked, store, writable, write_out
from polysched.frontend.tracing.builders import cast
from polysched.frontend.tracing.conversions import converted, elementwise, operand, tensor
from polysched.frontend.tracing.dtype_rules import check_cast, common_type, dtype_of, loop_types, promoted
from polysched.frontend.tracing.handlers import HANDLERS, handler_of, handles
from polysched.frontend.tracing.memory_order import named_order, order_like
from polysched.frontend.tracing.python_ints import compared, is_wide, legalised, limbs_of, split
from polysched.frontend.tracing.queries import is_python_number, is_traced, is_union_number
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.shape_rules import shape_of
from polysched.frontend.tracing.tracers import Size, Tensor
from polysched.model.arithmetic.wide import WIDE_MAX
from polysched.model.dtypes import BOOL, FLOAT32, FLOAT64, HALVES, INT64, DType, is_complex, is_float, is_inexact
from polysched.model.expressions import COMPARISONS, UFUNCS, Apply, Constant, Expression, apply, constant, test, where
from polysched.model.index import at_least
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.frontend.numpy.union_splitting import on_each_path

_OUTPUTS = {
    "divmod": ("floor_divide", "remainder"),
    "modf": ("modf_fraction", "trunc"),
    "frexp": ("frexp_mantissa", "frexp_exponent"),
}
_FROM_SCIPY = ("erf", "erfc", "expit")


def operation_name(ufunc: np.ufunc) -> str:
    name = ufunc.__name__
    known = name in UFUNCS or name in _OUTPUTS if getattr(np, name, None) is ufunc else name in _FROM_SCIPY
    if not known:
        raise Unsupported(f"the ufunc {name}", hint="Write it with the supported ufuncs.")
    return name


def resolve(
    recorder: Recorder, ufunc: np.ufunc, inputs: list[Any], dtype: Any = None, casting: Any = "same_kind"
) -> tuple[DType, ...]:
    """The types of the loop that NumPy would run: those of its inputs, then those of its outputs."""
    try:
        return loop_types(ufunc, inputs, dtype, casting)
    except TypeError as error:
        raise ArgumentError(f"{error}, at {recorder.facts.place}") from error


@handles(np.ufunc.__call__)
def call_ufunc(
    recorder: Recorder,
    ufunc: np.ufunc,
    *args: Any,
    out: Any = None,
    where: Any = True,
    casting: Any = "same_kind",
    dtype: Any = None,
) -> Any:
    outs = args[ufunc.nin :] or (out if isinstance(out, tuple) else (out,))
    outs += (None,) * (ufunc.nout - len(outs))
    if len(args) < ufunc.nin or len(outs) > ufunc.nout or (args[ufunc.nin :] and out is not None):
        raise TypeError(f"{ufunc.__name__} takes {ufunc.nin} inputs and {ufunc.nout} outputs.")
    if (handler := handler_of(ufunc)) is not None:
        return write_out(recorder, handler(recorder, *args[: ufunc.nin], dtype=dtype), outs[0], casting)
    name = operation_name(ufunc)
    inputs = [operand(recorder, value) for value in args[: ufunc.nin]]
    if where is not True and any(each is None for each in outs):
        raise Unsupported("where= without out=", hint="NumPy leaves the other elements uninitialised.")
    results = []
    for position, operation in enumerate(_OUTPUTS.get(name, (name,))):
        if dtype is None and any(map(is_union_number, inputs)):
            compute = partial(_output, recorder, ufunc, position)
            results.append(on_each_path(recorder, ufunc, inputs, compute, is_operator=False))
            continue
        types = resolve(recorder, ufunc, inputs, dtype, casting)
        result_type = types[ufunc.nin + position]
        if operation in COMPARISONS and types[0].kind in "iu":
            results.append(_compare_integers(recorder, operation, inputs, types[:2]))
        elif operation == "power" and not is_inexact(result_type):
            results.append(_integer_power(recorder, inputs, result_type, where))
        else:
            results.append(elementwise(recorder, partial(_build, operation, result_type), inputs, types[: ufunc.nin]))
    delivered = [write_out(recorder, result, to, casting, where) for result, to in zip(results, outs, strict=True)]
    return delivered[0] if ufunc.nout == 1 else tuple(delivered)


def _output(recorder: Recorder, ufunc: np.ufunc, position: int, *inputs: Any) -> Any:
    results = call_ufunc(recorder, ufunc, *inputs) if is_traced(inputs) else ufunc(*inputs)
    return results if ufunc.nout == 1 else results[position]


def _build(operation: str, dtype: DType, *operands: Expression) -> Expression:
    x = operands[0]
    if operation == "power" and isinstance(operands[1], Constant) and not is_complex(dtype):
        exponent = float(operands[1].value)
        if exponent in (0.5, -1):
            return apply("sqrt" if exponent > 0 else "reciprocal", x)
        if exponent in (0, 1, 2, 3, 4):
            return _product(x, int(exponent))
    if operation == "expit":
        one = constant(1, dtype)
        return apply("divide", one, apply("add", one, apply("exp", apply("negative", x))))
    return Apply(dtype, operation, operands)


def compute_dtype(dtype: DType) -> DType:
    """The type that several steps in `dtype` are computed in."""
    return FLOAT32 if dtype in HALVES else dtype


def _product(x: Expression, count: int) -> Expression:
    if count < 2:
        return x if count else constant(1, x.dtype)
    half = _product(x, count // 2)
    square = apply("multiply", half, half)
    return apply("multiply", square, x) if count % 2 else square


def _integer_power(recorder: Recorder, inputs: list[Any], dtype: DType, mask: Any) -> Tensor:
    given, fault = inputs[1], "an integer is raised to a negative power"
    safe = dtype_of(given).kind != "i" or (isinstance(given, Size) and recorder.facts.proves(at_least(given.value, 0)))

    def build(base: Expression, exponent: Expression, active: Expression | None = None) -> Expression:
        if isinstance(exponent, Constant) and exponent.value >= 0:
            return _product(base, int(exponent.value))
        if isinstance(exponent, Constant) and recorder.taken(active) is None:
            raise ArgumentError(f"{fault} at {recorder.facts.place}")
        if not safe:
            exponent = recorder.checked(exponent, test("greater_equal", exponent, constant(0, dtype)), fault, active)
        return apply("power", base, exponent)

    masks = [] if mask is True else [operand(recorder, mask)]
    return elementwise(recorder, build, inputs + masks, [dtype, dtype] + [BOOL] * len(masks))


def _compare_integers(recorder: Recorder, operation: str, inputs: list[Any], types: tuple[DType, ...]) -> Tensor:
    """Integers compare exactly: a Python int need not fit the other's type, nor a signed one uint64."""
    compare = getattr(np, operation)
    exact, inputs = list(types), [legalised(recorder, value) for value in inputs]
    for side, value in enumerate(inputs):
        if isinstance(value, Tensor) and is_wide(value):
            return _compare_wide(recorder, operation, value, inputs[1 - side], -1 if side else 1)
    for side, value in enumerate(inputs):
        if is_python_number(value) and is_traced(value):
            exact[side] = INT64
        elif is_python_number(value) and not np.iinfo(types[side]).min <= value <= np.iinfo(types[side]).max:
            sign = 1 if value > 0 else -1  # It lies past every value of the other side, as its sign lies past 0.
            always = constant(compare(0, sign) if side else compare(sign, 0), BOOL)
            return elementwise(recorder, lambda _, always=always: always, [inputs[1 - side]], [types[1 - side]])
    if exact[0] != exact[1]:
        exact = [dtype if dtype == np.uint64 else INT64 for dtype in exact]

    def build(a: Expression, b: Expression) -> Expression:
        if a.dtype == b.dtype:
            return test(operation, a, b)
        signed, outcome = (a, compare(0, 1)) if a.dtype == INT64 else (b, compare(1, 0))
        unsigned = test(operation, *(cast(x, np.dtype(np.uint64)) for x in (a, b)))
        return where(test("less", signed, constant(0, INT64)), constant(outcome, BOOL), unsigned)

    return elementwise(recorder, build, inputs, exact)


def _compare_wide(recorder: Recorder, operation: str, wide: Tensor, other: Any, order: int) -> Tensor:
    """`wide` is the first operand if `order` is 1, and the second if it is -1."""
    own = limbs_of(recorder, wide)
    if is_python_number(other):
        if isinstance(other, int) and not -WIDE_MAX - 1 <= other <= WIDE_MAX:
            # The high limb is read all the same, since it reports an overflow.
            outcome = getattr(np, operation)(*(0, 1 if other > 0 else -1)[::order])
            value = test("equal" if outcome else "not_equal", own[0], own[0])
        else:
            value = compared(operation, *(own, limbs_of(recorder, other))[::order])
        return elementwise(recorder, lambda: value, [], [])
    return elementwise(recorder, lambda x: compared(operation, *(own, split(x))[::order]), [other], [dtype_of(other)])


@handles(np.ufunc.outer)
def _outer(recorder: Recorder, ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    a, b = tensor(recorder, a), tensor(recorder, b)
    return call_ufunc(recorder, ufunc, a[(..., *[None] * b.ndim)], b, **options)


@handles(np.where)
def _where(recorder: Recorder, condition: Any, *sides: Any) -> Any:
    return choose_elements(recorder, condition, *sides) if sides else HANDLERS[np.nonzero](recorder, condition)


def choose_elements(recorder: Recorder, condition: Any, x: Any, y: Any) -> Tensor:
    values = [operand(recorder, value) for value in (condition, x, y)]
    dtype = common_type(*values[1:])
    return replace(elementwise(recorder, where, values, [BOOL, dtype, dtype]), scalar=False)


@handles(np.select)
def _select(recorder: Recorder, condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    choices = [operand(recorder, value) for value in (*choicelist, default)]
    result = converted(recorder, choices[-1], common_type(*choices))
    for condition, choice in reversed(list(zip(condlist, choices[:-1], strict=True))):
        result = choose_elements(recorder, condition, choice, result)
    return laid_out(result)


@handles(np.clip, ".clip")
def _clip(
    recorder: Recorder,
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    a = tensor(recorder, a)
    given = {"maximum": a_min if min is None else min, "minimum": a_max if max is None else max}
    limits = {name: operand(recorder, limit) for name, limit in given.items() if limit is not None}
    if a.dtype.kind in "iu":  # A Python int beyond the type's range clips nothing.
        span = np.iinfo(a.dtype)
        if type(low := limits.get("maximum")) is int and low <= span.min:
            del limits["maximum"]
        if type(high := limits.get("minimum")) is int and high >= span.max:
            del limits["minimum"]

    def clipped_type(x: Any, *bounds: Any) -> DType:
        found: DType = np.clip(x, *map(dict(zip(limits, bounds, strict=True)).get, given)).dtype
        return found

    dtype = promoted(clipped_type, [a, *limits.values()]) if limits else a.dtype

    def build(x: Expression, *bounds: Expression) -> Expression:
        for name, bound in zip(limits, bounds, strict=True):
            x = apply(name, x, bound)
        return x

    return write_out(recorder, elementwise(recorder, build, [a, *limits.values()], [dtype] * (1 + len(limits))), out)


def by_parts(z: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """A copy of `z` with each part changed."""
    real, imag = (change(HANDLERS[part](z.recorder, z)) for part in (np.real, np.imag))
    joined = elementwise(z.recorder, lambda *parts: Apply(z.dtype, "complex", parts), [real, imag], [real.dtype] * 2)
    return laid_out(joined, order_like(z))


@handles(np.round, np.around, ".round")
def round_elements(recorder: Recorder, a: Any, decimals: Any = 0, out: Any = None) -> Any:
    a = tensor(recorder, a)
    if is_complex(a.dtype):
        return write_out(recorder, by_parts(a, lambda x: round_elements(recorder, x, decimals)), out)
    if not is_float(a.dtype) and (decimals < 0 or a.dtype == BOOL):
        raise Unsupported(f"rounding {a.dtype} to {decimals} decimals", hint="Convert it to a float first.")
    if not is_float(a.dtype) and a.ndim and out is None and np.round(sample := np.zeros(1, a.dtype)) is sample:
        return a  # Older NumPy returns an array of integers itself.

    def build(x: Expression) -> Expression:
        if not is_float(x.dtype):
            return x
        if not decimals:
            return apply("rint", x)
        scale = constant(math.prod([10.0] * min(abs(decimals), 400)), x.dtype)  # As NumPy rounds it.
        there, back = ("multiply", "divide") if decimals > 0 else ("divide", "multiply")
        return apply(back, apply("rint", apply(there, x, scale)), scale)

    rounded = elementwise(recorder, build, [a], [a.dtype])
    if not is_float(a.dtype):
        laid_out(rounded, order_like(a))
    elif decimals:
        laid_out(rounded, contiguous_order(a))
    return write_out(recorder, rounded, out)


@handles(np.nan_to_num)
def _nan_to_num(recorder: Recorder, x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    x = tensor(recorder, x)
    if is_complex(x.dtype):
        return by_parts(x, lambda part: _nan_to_num(recorder, part, nan=nan, posinf=posinf, neginf=neginf))
    if x.dtype.kind != "f":
        return laid_out(converted(recorder, x, x.dtype), order_like(x))
    top = np.finfo(x.dtype).max
    fills = [nan, top if posinf is None else posinf, -top if neginf is None else neginf]

    def build(value: Expression, undefined: Expression, high: Expression, low: Expression) -> Expression:
        finite = where(test("isinf", value), where(test("signbit", value), low, high), value)
        return where(test("isnan", value), undefined, finite)

    result = elementwise(recorder, build, [x, *(operand(recorder, fill) for fill in fills)], [x.dtype] * 4)
    return laid_out(result, named_order("K", result.ndim, x))


@handles(np.isclose)
def _is_close(recorder: Recorder, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = operand(recorder, a), operand(recorder, b)
    if not is_inexact(dtype_of(b)):
        b = b.astype(FLOAT64) if shape_of(b) else converted(recorder, b, FLOAT64, weak=is_python_number(b))
    call: Callable[..., Any] = partial(call_ufunc, recorder)
    close = (abs(a - b) <= atol + rtol * abs(b)) & call(np.isfinite, b) | (a == b)
    return close | call(np.isnan, a) & call(np.isnan, b) if equal_nan else close


@handles(np.copyto)
def _copy_to(recorder: Recorder, dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    src = operand(recorder, src)
    source = common_type(writable(recorder, dst), src) if is_python_number(src) else dtype_of(src)
    check_cast(recorder, source, writable(recorder, dst).dtype, casting)
    store(recorder, dst, src, where)


@handles(".fill")
def _fill(recorder: Recorder, a: Any, value: Any) -> None:
    if shape_of(value := operand(recorder, value)):
        raise TypeError("An array can be filled only with a scalar.")
    store(recorder, a, range_checked(recorder, value, writable(recorder, a).dtype))


@handles(np.result_type)
def _result_type(recorder: Recorder, *values: Any) -> DType:
    known = [value for value in values if not is_traced(value)]
    return promoted(partial(np.result_type, *known), list(filter(is_traced, values)))
