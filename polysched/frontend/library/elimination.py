"""Gaussian elimination and Cholesky's factorisation, on the last two axes of stacks of matrices.

Step k of an elimination picks the row with the largest entry in column k, and takes multiples of it from the others:

    work                 upper
    . . . .              u u u u        The pivot's row goes to row k of `upper`. Row k of `work` takes its place,
    . k k k              . p p p        as part of the update of the rows below. So no step writes at a position
    . x x x     ->       . . . .        that data chooses, and the whole update is one parallel statement.
    . p p p              . . . .
"""

from collections.abc import Callable
from typing import Any

import numpy as np

# With so many rows and right sides, the substitutions are most of the work.
_MANY = 192


def for_each_system(compute: Callable[..., Any], out: Any, stack: tuple[int, ...], *operands: Any) -> None:
    """Take the matrices one by one, so that the loops over the stack are outermost."""
    for system in np.ndindex(stack):
        out[system] = compute(*[operand[system] for operand in operands])


def first_column(compute: Callable[..., Any], a: Any, b: Any, *, dtype: Any) -> Any:
    return compute(a, b, dtype=dtype)[..., 0]


def _eliminate(work: Any) -> tuple[Any, Any]:
    """The upper triangle to which `work` reduces, and for each step whether it has swapped two rows."""
    n = work.shape[-2]
    upper = np.empty_like(work)
    swapped = np.empty(work.shape[:-1], np.bool_)
    for k in range(n):
        below = np.abs(work[..., k:, k]).argmax(-1)
        swapped[..., k] = below != 0
        _take_pivot(work, upper, k, below)
    return upper, swapped


def _take_pivot(work: Any, upper: Any, k: int, below: Any) -> Any:
    """Step `k`, with the row that lies so far `below` the diagonal. Returns the multiples that the others lose."""
    upper[..., k, k:] = np.take_along_axis(work[..., k:, k:], below[..., None, None], -2)[..., 0, :]
    # Under a zero pivot the column is zero, and so are the multiples.
    multiples = _rest(work[..., k:, k : k + 1], below) / _or_one(upper[..., k : k + 1, k : k + 1])
    work[..., k + 1 :, k + 1 :] = _rest(work[..., k:, k + 1 :], below) - multiples * upper[..., k, None, k + 1 :]
    return multiples


def _solve_for_many(a: Any, b: Any, dtype: Any) -> Any:
    """The right sides stay out of the elimination, and take its steps afterwards, when those can be tiled."""
    n, work = len(a), a.astype(dtype, order="C")
    upper, lost = np.empty_like(work), np.zeros_like(work)
    swaps = np.empty(n, np.int64)
    for k in range(n):
        below = np.abs(work[k:, k]).argmax(-1)
        swaps[k] = k + below
        lost[k, k + 1 :] = _take_pivot(work, upper, k, below)[:, 0]

    # Undoing the swaps finds where each row was at each step, and so what it lost there.
    lower, position = np.empty_like(work), np.arange(n)
    for k in range(n - 1, -1, -1):
        lower[k] = lost[k][position]
        position[:] = np.where(position == k, swaps[k], np.where(position == swaps[k], k, position))
    rest = b[position].astype(dtype, order="C")
    for k in range(n):
        rest[k + 1 :] -= lower[k, k + 1 :, None] * rest[k]
    return _substitute(upper, rest, False)


def _rest(rows: Any, taken: Any) -> Any:
    """The rows after the first, with the first in the place of the one that is `taken`."""
    return np.where(np.arange(1, rows.shape[-2])[:, None] == taken[..., None, None], rows[..., :1, :], rows[..., 1:, :])


def _or_one(values: Any) -> Any:
    return np.where(values == 0, 1, values)


def _diagonal(matrices: Any) -> Any:
    return np.diagonal(matrices, 0, -2, -1)


def _check_pivots(pivots: Any, message: str) -> None:
    for pivot in np.ndindex(pivots.shape):
        if pivots[pivot] == 0:
            raise np.linalg.LinAlgError(message)


def check_finite(values: Any) -> None:
    for element in np.ndindex(values.shape):
        if not np.isfinite(values[element]):
            raise ValueError("array must not contain infs or NaNs")


def solve(a: Any, b: Any, *, dtype: Any) -> Any:
    n = a.shape[-1]
    if a.ndim == 2 and all(isinstance(extent, int) and extent >= _MANY for extent in b.shape):
        return _solve_for_many(a, b, dtype)
    work = np.concatenate([a, b], -1, dtype=dtype)
    upper, _ = _eliminate(work)
    return _substitute(upper[..., :n], upper[..., n:], False)


def solve_upper(a: Any, b: Any, *, dtype: Any, unit_diagonal: bool) -> Any:
    rest = b.astype(dtype, order="C")
    return _substitute(a, rest, unit_diagonal)


def _substitute(upper: Any, rest: Any, unit_diagonal: bool) -> Any:
    """From the last row up. Each unknown is taken off the right-hand sides above it, which are the `rest`."""
    if not unit_diagonal:
        _check_pivots(_diagonal(upper), "Singular matrix")
    solution = np.empty(rest.shape, rest.dtype)
    for row in range(rest.shape[-2] - 1, -1, -1):
        solution[..., row, :] = rest[..., row, :] if unit_diagonal else rest[..., row, :] / upper[..., row, row, None]
        rest[..., :row, :] -= upper[..., :row, row, None] * solution[..., row, None, :]
    return solution


def signed_pivots(a: Any, *, dtype: Any) -> Any:
    """Numbers whose product is the determinant."""
    work = a.astype(dtype, order="C")
    upper, swapped = _eliminate(work)
    return np.where(swapped, -_diagonal(upper), _diagonal(upper))


def cholesky(a: Any, *, dtype: Any) -> Any:
    """The lower factor, a column at a time. Only the lower triangle of `a` is read."""
    lower = np.zeros(a.shape, dtype)
    for k in range(a.shape[-1]):
        column = a[..., k:, k] - (lower[..., k:, :k] * lower[..., k, None, :k].conj()).sum(-1)
        lower[..., k:, k] = _scaled(column, np.sqrt(np.maximum(np.real(column[..., :1]), 0)))
    _check_pivots(_diagonal(lower), "Matrix is not positive definite")
    return lower


def _scaled(column: Any, root: Any) -> Any:
    return np.where(np.arange(column.shape[-1]) == 0, root, column / root)
