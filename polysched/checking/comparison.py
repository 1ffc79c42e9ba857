"""Where what a schedule leaves behind differs from what its reference does."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polysched.arguments.trees import accessors, opened, spelled
from polysched.checking.samples import copied_arguments
from polysched.model.dtypes import BFLOAT16, COMPLEX128, FLOAT16, FLOAT32, FLOAT64, DType, is_inexact, part_type
from polysched.model.state import State

# The relative difference that always passes, by the coarsest dtype that a program computes in.
TOLERANCES: dict[DType, float] = {BFLOAT16: 2e-2, FLOAT16: 3e-3, FLOAT32: 1e-5, FLOAT64: 1e-13}

Outcome = dict[str, Any]


@dataclass(frozen=True)
class Tolerance:
    """Floats agree within `rtol*|expected| + atol + allowances[name]`. `rtol` is at least that of their own dtype."""

    rtol: float
    atol: float
    allowances: Mapping[str, NDArray[np.float64]]
    by_dtype: bool


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The parts of a result, each with the expression that picks it. A container is its type and its keys."""
    if (found := opened(value)) is not None:
        container, items = found
        yield name, spelled(container, len(items))
        for step, item in zip(accessors(container, len(items)), items, strict=True):
            yield from leaves(name + step, item)
    else:
        yield name, value


def difference(found: Outcome, expected: Outcome, tolerance: Tolerance) -> str | None:
    """What differs first, or None."""
    for name, theirs in expected.items():
        if problem := _difference(name, found[name], theirs, tolerance):
            return problem
    return None


def _difference(name: str, found: Any, expected: Any, tolerance: Tolerance) -> str | None:
    if not all(isinstance(value, np.ndarray | np.generic | int | float | complex) for value in (found, expected)):
        same = type(found) is type(expected) and found == expected
        return None if same else f"{name} is {_described(found)}, expected {_described(expected)}"
    ours, theirs = np.asarray(found), np.asarray(expected)
    # A loop that never ran leaves a Python number where the kernel has the dtype of those that do.
    weak = not isinstance(expected, np.ndarray | np.generic)
    if ours.shape != theirs.shape or (ours.dtype != theirs.dtype and not weak):
        return f"{name} is {_described(found)}, expected {_described(expected)}"
    allowed = None
    if is_inexact(ours.dtype):
        a, b = in_doubles(ours), in_doubles(theirs)
        rtol = max(tolerance.rtol, TOLERANCES[part_type(ours.dtype)] * tolerance.by_dtype)
        absolute = tolerance.atol + tolerance.allowances.get(name, 0)
        allowed = np.asarray(rtol * np.abs(b) + absolute)
        close = np.isinf(absolute) | (np.isfinite(b) & (np.abs(a - b) <= allowed))
        wrong = ~((a == b) | (np.isnan(a) & np.isnan(b)) | close)
    else:
        wrong = ours != theirs
    if not wrong.any():
        return None
    at = tuple(int(n) for n in np.unravel_index(np.argmax(wrong), theirs.shape))
    margin = f" within {allowed[at]:.2g}" if allowed is not None and np.isfinite(allowed[at]) else ""
    first = f"{name}{list(at) if at else ''} is {ours[at]!s}, expected {theirs[at]!s}{margin}"
    return f"{first}; {np.count_nonzero(wrong)} of {theirs.size} elements differ" if at else first


def in_doubles(value: Any) -> NDArray[Any]:
    return np.asarray(value).astype(COMPLEX128 if np.iscomplexobj(value) else FLOAT64)


def _described(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.dtype} of shape {value.shape}"
    return str(value)


def outcome(callee: Callable[..., Any], source: State, values: Sequence[Any]) -> Outcome:
    """What a call on copies of the values returns, and its array arguments afterwards."""
    copies = copied_arguments(values)
    # NumPy warns of an empty mean whatever the error state, and the sweep is what made the array empty.
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        result = callee(*copies)
    named = zip(source.signature.parameters, copies, strict=True)
    arrays = {f"argument {p.name}" if p.name == "result" else p.name: a for p, a in named if isinstance(a, np.ndarray)}
    return arrays | dict(leaves("result", result))
