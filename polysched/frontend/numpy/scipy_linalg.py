"""The functions of `scipy.linalg` that NumPy's have the algorithms for. They are known by name: SciPy is optional.

SciPy promises no layout for its results, and no contents for an argument that it may overwrite, so none is written.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from polysched.errors import Unsupported
from polysched.frontend.library import elimination
from polysched.frontend.numpy.linear_algebra import solved_by, square_matrices
from polysched.frontend.numpy.result_orders import laid_out
from polysched.frontend.tracing.conversions import tensor
from polysched.frontend.tracing.handlers import HANDLERS
from polysched.frontend.tracing.memory_order import UncertainOrder
from polysched.frontend.tracing.recorder import Recorder
from polysched.model.dtypes import FLOAT64, is_inexact

_SYMMETRIC = ("sym", "symmetric")
_HERMITIAN = ("her", "hermitian")
_POSITIVE = ("pos", "positive definite")


def _operand(recorder: Recorder, value: Any, check_finite: bool) -> Any:
    a = tensor(recorder, value)
    if a.dtype.itemsize < 4:
        raise Unsupported(f"scipy.linalg on {a.dtype}", hint="Convert it to float32 or float64.")
    if check_finite and is_inexact(a.dtype):
        recorder.run(elimination.check_finite, a)
    return a


def _matrices(recorder: Recorder, value: Any, check_finite: bool) -> Any:
    return square_matrices(recorder, _operand(recorder, value, check_finite))


def _result(a: Any) -> Any:
    return laid_out(a.copy(), UncertainOrder(range(a.ndim)))


def _in_triangle(a: Any, lower: bool) -> Any:
    below = HANDLERS[np.tri](a.recorder, a.shape[-1], dtype=bool)
    return below if lower else below.T


def _substituted(a: Any, b: Any, lower: bool, unit_diagonal: bool = False) -> Any:
    """A lower triangle is an upper one, with its rows and columns reversed."""
    algorithm = partial(elimination.solve_upper, unit_diagonal=unit_diagonal)
    if not lower:
        return solved_by(algorithm, a, b)
    rows = -min(b.ndim, 2)
    return np.flip(solved_by(algorithm, a[..., ::-1, ::-1], np.flip(b, rows)), rows)


def solve_triangular(
    recorder: Recorder,
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    a, b = _matrices(recorder, a, check_finite), _operand(recorder, b, check_finite)
    if form := {0: "", "N": "", 1: "T", "T": "T", 2: "C", "C": "C"}[trans]:
        a, lower = a.mT.conj() if form == "C" else a.mT, not lower
    return _result(_substituted(a, b, lower, unit_diagonal))


def cholesky(
    recorder: Recorder, a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    return _result(np.linalg.cholesky(_matrices(recorder, a, check_finite), upper=not lower))


def cho_factor(
    recorder: Recorder, a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Any, bool]:
    factor = cholesky(recorder, a, lower, check_finite=check_finite)
    return _result(np.where(_in_triangle(factor, lower), factor, tensor(recorder, a).astype(factor.dtype))), lower


def cho_solve(
    recorder: Recorder, c_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    factor, lower = c_and_lower
    factor, b = _matrices(recorder, factor, check_finite), _operand(recorder, b, check_finite)
    left = factor if lower else factor.mT.conj()
    halfway = _substituted(left, b[:, None] if b.ndim == 1 else b, lower=True)
    solution = _substituted(left.mT.conj(), halfway, lower=False)
    return _result(solution[..., 0] if b.ndim == 1 else solution)


def solve(
    recorder: Recorder,
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
) -> Any:
    a, b = _matrices(recorder, a, check_finite), _operand(recorder, b, check_finite)
    if assume_a in _POSITIVE:
        return cho_solve(recorder, (np.linalg.cholesky(a, upper=not lower), lower), b, check_finite=False)
    if assume_a in (*_SYMMETRIC, *_HERMITIAN):
        a = np.where(_in_triangle(a, lower), a, a.mT.conj() if assume_a in _HERMITIAN else a.mT)
    elif assume_a not in (None, "gen", "general"):
        raise Unsupported(f"solve with assume_a={assume_a!r}", hint="Leave that out, or use solve_triangular.")
    return _result(np.linalg.solve(a, b))


def inv(recorder: Recorder, a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return _result(np.linalg.inv(_matrices(recorder, a, check_finite)))


def det(recorder: Recorder, a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    a = _matrices(recorder, a, check_finite)
    return np.linalg.det(a.astype(np.result_type(a.dtype, FLOAT64), copy=False))


BY_NAME: dict[str, Callable[..., Any]] = {
    handler.__name__: handler for handler in (solve, solve_triangular, inv, det, cholesky, cho_factor, cho_solve)
}
