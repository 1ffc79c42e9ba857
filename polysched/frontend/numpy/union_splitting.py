"""Union splitting for ufuncs and operators: see `unions`.

The operation is traced on each *path*, which is one case of every operand. It is traced once more on the unified
values, in the dtypes of the *leading* path. If that is known to give what each path does, it is the result's unified
value, and the paths are dead code. That is what keeps `s = 0.0` and `s += x[i]` a plain sum.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from polysched.errors import ArgumentError
from polysched.frontend.tracing import unions
from polysched.frontend.tracing.booleans import any_true, both_true, is_possible
from polysched.frontend.tracing.builders import cast
from polysched.frontend.tracing.conversions import by_case, can_hold, constants_of, converted, read
from polysched.frontend.tracing.dtype_rules import dtype_of, kind_of, loop_types, unit_of
from polysched.frontend.tracing.intervals import interval
from polysched.frontend.tracing.queries import is_constant, is_python_int, is_python_number, is_union_number
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.shape_rules import shape_of
from polysched.frontend.tracing.tracers import Case, Size, Tensor, scalar, size, whole
from polysched.model.dtypes import BOOL, COMPLEX128, FLOAT64, DType, is_complex, is_inexact
from polysched.model.expressions import COMPARISONS, Checked, constant, test
from polysched.model.index import all_of, at_least

_ROUNDED_ONCE = ("add", "subtract", "multiply", "divide")
_EXACT_ON_INTS = (
    "add", "subtract", "multiply", "negative", "positive", "absolute", "bitwise_and", "bitwise_or", "bitwise_xor",
    "floor_divide", "remainder", "left_shift", "right_shift", "power", "invert",
)  # fmt: skip


@dataclass
class _Path:
    """One case of each operand. `types` are those of NumPy's loop, or None if Python's own operator applies."""

    when: Any
    operands: tuple[Any, ...]
    types: tuple[DType, ...] | None = None
    result: Any = None
    raises: bool = False  # Whether a kernel may report a fault on this path.


def on_each_path(
    recorder: Recorder, ufunc: np.ufunc, operands: Sequence[Any], compute: Callable[..., Any], is_operator: bool
) -> Any:
    """`compute(*operands)`, which is `ufunc`, or the operator for it, and takes only operands of one type."""
    paths = _paths(recorder, operands)
    if len(paths) == 1:
        return compute(*paths[0].operands)
    leading = paths[-1]
    if ufunc.__name__ in COMPARISONS and _is_exact(recorder, operands, paths):
        shared = compute(*map(unions.unified_of, operands))
        is_python = any_true(path.when for path in paths if is_operator and _is_python(path.operands))
        if is_python is False or _is_python(leading.operands) or not isinstance(shared, Tensor) or shared.ndim:
            return shared
        is_numpy = any_true(path.when for path in paths if not _is_python(path.operands))
        cases = [Case(is_python, replace(shared, weak=True)), Case(is_numpy, shared)]
        return unions.union_number(recorder, shared, cases)
    for path in paths:
        if not (is_operator and _is_python(path.operands)):
            try:
                path.types = loop_types(ufunc, path.operands)
            except TypeError:
                path.types = ()
    shared = _unified_result(recorder, ufunc, operands, leading, compute)
    if shared is not None and leading.types and all(path.types == leading.types for path in paths):
        return shared
    for path in reversed(paths):
        _trace_path(recorder, path, leading, compute)
    cases = [Case(path.when, path.result) for path in paths]
    if any(map(shape_of, operands)):
        by_dtype = unions.grouped_by_kind(recorder, cases)
        return unions.union_array(recorder, sorted(by_dtype, key=lambda case: case.value.dtype != leading.result.dtype))
    if shared is None or not all(_unified_agrees(recorder, ufunc, path, leading) for path in paths):
        dtype, weak = kind_of(leading.result)
        dtype = (
            dtype if is_inexact(dtype) and not weak else unions.unified_type(recorder, [case.value for case in cases])
        )
        shared = scalar(recorder, by_case(recorder, cases, lambda value: read(recorder, value, dtype)))
    return unions.union_number(recorder, shared, unions.grouped_by_kind(recorder, cases))


def _paths(recorder: Recorder, operands: Sequence[Any]) -> list[_Path]:
    """The possible paths. The leading one is last: that on which each operand has its unified dtype, if any."""

    def ordered(value: Any) -> list[Case]:
        own = kind_of(unions.unified_of(value)) if is_union_number(value) else None
        return sorted(unions.cases_of(recorder, value), key=lambda case: own is not None and kind_of(case.value) == own)

    # No path matters on which an array is empty.
    filled = size(recorder, all_of(*(at_least(n, 1) for value in operands for n in shape_of(value))), boolean=True)
    paths = []
    for cases in itertools.product(*map(ordered, operands)):
        chosen = {id(value): case for value, case in zip(operands, cases, strict=True)}
        if any(chosen[id(value)].value is not case.value for value, case in zip(operands, cases, strict=True)):
            continue  # In `s * s` both are the same case.
        paths.append(_Path(reduce(both_true, (case.when for case in cases)), tuple(case.value for case in cases)))
    tests = (both_true(path.when, filled) if isinstance(path.when, Size) else path.when for path in paths)
    return [path for path, when in zip(paths, tests, strict=True) if is_possible(recorder, when)] or paths[-1:]


def _is_python(operands: Sequence[Any]) -> bool:
    return all(map(is_python_number, operands))


def _is_exact(recorder: Recorder, operands: Sequence[Any], paths: Sequence[_Path]) -> bool:
    """Whether a comparison rounds neither side, on any path or between the unified values."""

    def rounds_nothing(pair: Sequence[Any]) -> bool:
        if _is_python(pair) or not any(is_inexact(dtype_of(value)) for value in pair):
            return True
        return all(can_hold(recorder, loop_types(np.less, pair)[0], value) for value in pair)

    pairs = [[unions.unified_of(value) for value in operands], *(path.operands for path in paths)]
    return all(found.exact for found in operands if is_union_number(found)) and all(map(rounds_nothing, pairs))


def _python_type(path: _Path) -> DType:
    """The inexact type in which Python's operator can be computed."""
    return COMPLEX128 if any(is_complex(dtype_of(value)) for value in path.operands) else FLOAT64


def _unified_result(
    recorder: Recorder, ufunc: np.ufunc, operands: Sequence[Any], leading: _Path, compute: Callable[..., Any]
) -> Any:
    """The leading path's computation, on whichever case applies. None if converting to its types would be wrong."""
    types = leading.types
    if types is None:
        dtype = _python_type(leading)
        are_alike = all(dtype_of(value) == dtype for value in operands if is_union_number(value))
        types = (dtype,) * len(operands) if are_alike and ufunc.__name__ not in COMPARISONS else ()
    if not types or (ufunc.__name__ in COMPARISONS and not is_inexact(types[0])):
        return None
    weak, pairs = leading.types is None, zip(operands, types, strict=False)
    with recorder.predicated(constant(True, BOOL)):
        uniform = [converted(recorder, x, dtype, weak) if is_union_number(x) else x for x, dtype in pairs]
    try:
        return compute(*uniform)
    except ArgumentError:  # A constant does not fit, which matters only if the leading path is taken.
        return None


def _trace_path(recorder: Recorder, path: _Path, leading: _Path, compute: Callable[..., Any]) -> None:
    """Trace one path. What Python or NumPy refuses there is a fault only if the path is taken."""
    first = len(recorder.operations)
    with recorder.predicated(read(recorder, path.when, BOOL)):
        try:
            path.result = compute(*path.operands)
            if isinstance(path.result, complex) and not any(is_complex(dtype_of(x)) for x in path.operands):
                raise ArithmeticError("the result is not real")
        except (ArithmeticError, ValueError, TypeError, ArgumentError) as error:
            if path is leading:
                raise
            dtype, weak = kind_of(leading.result)
            never = recorder.checked(constant(unit_of((dtype, weak)), dtype), constant(False, BOOL), str(error))
            shape = shape_of(leading.result)
            path.result = whole(recorder, recorder.define(never, shape), not shape, weak)
    nodes = (node for operation in recorder.operations[first:] for node in operation.nodes)
    path.raises = any(isinstance(node, Checked) for node in nodes)


def _unified_agrees(recorder: Recorder, ufunc: np.ufunc, path: _Path, leading: _Path) -> bool:
    """Whether the leading path's computation gives the result of this one too, in its own dtype."""
    if path is leading or (path.types is not None and path.types == leading.types):
        return True
    types, name = leading.types or (_python_type(leading),) * ufunc.nin, ufunc.__name__
    if path.raises:
        return False
    if all(map(is_constant, (*path.operands, path.result))):
        return _gives(ufunc, types, path.operands, path.result)
    few = [constants_of(recorder, value) or [] for value in path.operands]
    if all(few) and path.types is None and name in _ROUNDED_ONCE:
        return all(_gives(ufunc, types, pair, ufunc(*map(float, pair))) for pair in itertools.product(*few))
    if path.types is not None:
        return False
    dtype = types[0]
    if dtype == BOOL:
        return name in ("bitwise_and", "bitwise_or", "bitwise_xor")
    is_held = all(can_hold(recorder, dtype, value) for value in path.operands)
    if not is_inexact(dtype):
        is_held &= is_python_int(path.result) and can_hold(recorder, dtype, path.result)
        return is_held and name in _EXACT_ON_INTS
    if is_python_int(path.result):
        return name in ("add", "subtract") and is_held and can_hold(recorder, dtype, path.result)
    if is_complex(dtype):  # Any other may give a real number's imaginary part a sign, or round in another way.
        return is_held and name in ("add", "subtract")
    # Float64 has more than twice the bits of any narrower float, so rounding to it first changes no such result.
    if is_held and name in (*COMPARISONS, *_ROUNDED_ONCE):
        return True
    if dtype == FLOAT64:
        return name not in COMPARISONS and not all(map(is_python_int, path.operands))
    return _is_trivial(recorder, name, dtype, *path.operands)


def _gives(ufunc: np.ufunc, types: Sequence[DType], constants: Sequence[Any], result: Any) -> bool:
    """Whether NumPy's loop for `types` makes of these constants what converting `result` does."""
    try:
        found = ufunc(*(np.asarray(x, dtype) for x, dtype in zip(constants, types, strict=False)))
        return bool(found.tobytes() == np.asarray(result, found.dtype).tobytes())
    except (ArithmeticError, TypeError, ValueError):
        return False


def _is_trivial(recorder: Recorder, name: str, dtype: DType, *operands: Any) -> bool:
    """Whether it makes no difference if the operands are rounded to `dtype` or the result is, as in `0.0 * alpha`."""
    if name in ("negative", "positive", "absolute"):
        return True
    if name not in _ROUNDED_ONCE:
        return False
    known, other = operands if is_constant(operands[0]) else operands[::-1]
    if not is_constant(known):
        return False
    if (name in ("add", "subtract") and known == 0) or (name == "multiply" and abs(known) == 1):
        return True
    if not (known == 0 or abs(known) == math.inf) or (name == "divide" and known is not operands[0]):
        return False
    return _keeps_its_range(recorder, other, dtype, and_its_sign=not (known == 0 and name == "multiply"))


def _keeps_its_range(recorder: Recorder, value: Any, dtype: DType, and_its_sign: bool) -> bool:
    """Whether rounding to `dtype` makes no infinity of a Python number, nor a zero. The host may check it."""
    exact = read(recorder, value, FLOAT64)
    rounded = cast(exact, dtype)
    if interval(recorder, rounded).magnitude < math.inf and (is_python_int(value) or not and_its_sign):
        return True
    valid = test("equal", test("isinf", rounded), test("isinf", exact))
    if and_its_sign:
        valid = test("logical_and", valid, test("equal", cast(rounded, BOOL), cast(exact, BOOL)))
    with recorder.facts.inside(replace(recorder.facts.scope, predicate=None)):
        if recorder.as_host_check(valid) is None:
            return False
        recorder.raising(exact, valid, f"a Python number is outside the range of {dtype}, which it may meet,")
    return True
