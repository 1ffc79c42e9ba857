"""The dtype of a result, under NumPy 2's promotion. NumPy itself works it out, from constants of the same types."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polysched.errors import ArgumentError, Unsupported
from polysched.frontend.tracing.queries import is_python_int, is_python_number, is_union_number
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import Size, Tensor, assume_type
from polysched.model.dtypes import BOOL, COMPLEX128, FLOAT64, INT64, NAMES, DType, is_complex, is_float
from polysched.model.expressions import COMPARISONS

# A number's dtype, and whether it is Python's.
Kind = tuple[DType, bool]
PYTHON_INT: Kind = INT64, True
PYTHON_FLOAT: Kind = FLOAT64, True


def dtype_of(value: Any) -> DType:
    """The dtype of an operand on its own."""
    if isinstance(value, Tensor | np.generic):
        return value.dtype
    if isinstance(value, Size):
        return BOOL if value.boolean else INT64
    if isinstance(value, float | complex):
        return FLOAT64 if isinstance(value, float) else COMPLEX128
    return BOOL if isinstance(value, bool) else np.dtype(np.uint64) if value >= 2**63 else INT64


def element_type(dtype: Any) -> DType:
    found: DType = np.dtype(dtype)
    if found not in NAMES:
        raise Unsupported(f"the dtype {found}", hint=f"The element types are {', '.join(NAMES.values())}.")
    return found


def promotion_type(value: Any) -> Any:
    """What `ufunc.resolve_dtypes` takes for an operand."""
    dtype = dtype_of(value)
    if not is_python_number(value) or dtype == BOOL:
        return dtype
    return float if dtype == FLOAT64 else complex if dtype == COMPLEX128 else int


def example_of(value: Any) -> Any:
    """A constant of the same type as an operand, for NumPy to work out the type of a result from."""
    dtype = dtype_of(value)
    return np.ones((), dtype).item() if is_python_number(value) else np.ones(1, dtype)


def common_type(*values: Any) -> DType:
    return element_type(promoted(np.result_type, values))


def promoted(promote: Callable[..., DType], values: Sequence[Any]) -> DType:
    """`promote` of an example of each value. Where another case of a union would change it, see `assume_type`."""
    usual = [example_of(value) for value in values]
    dtype = promote(*usual)
    others = {n: [example_of(x) for _, x in found.cases] for n, found in enumerate(values) if is_union_number(found)}
    # One number may give way to the rest, which yet all give way together. Python's types come first.
    trials = [{n: each} for n in others for each in others[n]] + [{n: others[n][0] for n in others}]
    for trial in filter(None, trials):
        if promote(*(trial.get(n, each) for n, each in enumerate(usual))) != dtype:
            for n in trial:
                assume_type(values[n])
    return dtype


def loop_types(
    ufunc: np.ufunc, inputs: Sequence[Any], dtype: Any = None, casting: Any = "same_kind"
) -> tuple[DType, ...]:
    """The types of the loop that NumPy would run: those of its inputs, then those of its outputs."""
    types = [promotion_type(value) for value in inputs]
    if ufunc.__name__ in COMPARISONS and all(map(is_python_number, inputs)):
        types = [dtype_of(value) for value in inputs]
    signature = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),) * ufunc.nout
    found = ufunc.resolve_dtypes((*types, *[None] * ufunc.nout), signature=signature, casting=casting)
    return tuple(map(element_type, found))


def check_cast(recorder: Recorder, source: DType, target: DType, casting: Any) -> None:
    if not np.can_cast(source, target, casting):
        raise ArgumentError(f"cannot cast {source} to {target} under the rule {casting!r}, at {recorder.facts.place}")


def kind_of(value: Any) -> Kind:
    return PYTHON_INT if is_python_int(value) else (dtype_of(value), is_python_number(value))


def kind_order(kind: Kind) -> tuple[bool, bool, bool, int, str]:
    """A sort key: Python's types come first, and the one that the others are promoted to last."""
    dtype, weak = kind
    return not weak, is_complex(dtype), is_float(dtype), dtype.itemsize, dtype.name


def unit_of(kind: Kind) -> Any:
    """The constant 1 of a kind."""
    dtype, weak = kind
    return dtype.type(1).item() if weak else dtype.type(1)
