"""`np.linalg`: the arguments' shapes and dtypes. The algorithms are in `library.elimination`.

As in NumPy, they compute in double precision whatever the result's dtype.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from polysched.errors import ArgumentError, data_error
from polysched.frontend.library import elimination
from polysched.frontend.numpy.result_orders import laid_out
from polysched.frontend.tracing.conversions import tensor
from polysched.frontend.tracing.handlers import HANDLERS, handles
from polysched.frontend.tracing.memory_order import iterator_order
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.shape_rules import broadcast
from polysched.frontend.tracing.tracers import size
from polysched.model.dtypes import FLOAT64, HALVES, DType, is_complex, is_inexact, part_type
from polysched.model.index import equal

# In a stack of matrices with at most so many rows, each is too little work to share out, and is taken as a whole.
SMALL_SYSTEM = 16


def square_matrices(recorder: Recorder, value: Any) -> Any:
    a = tensor(recorder, value)
    if a.ndim < 2 or not recorder.facts.require("a square matrix", equal(*a.extents[-2:])):
        shape = recorder.facts.shown(a.extents)
        raise data_error(f"LinAlgError: an array of shape {shape} is no square matrix, at {recorder.facts.place}")
    return a


def _result_type(recorder: Recorder, *arrays: Any) -> DType:
    if halves := [a.dtype for a in arrays if a.dtype in HALVES]:
        raise ArgumentError(f"np.linalg does not take {halves[0]}, at {recorder.facts.place}")
    return np.result_type(*(a.dtype if is_inexact(a.dtype) else FLOAT64 for a in arrays))


def _on_each(algorithm: Callable[..., Any], dtype: DType, shape: tuple[Any, ...], *matrices: Any) -> Any:
    """What `algorithm` gives for stacks of one shape. It has `shape`, and the precision of `dtype` or more."""
    a, precise = matrices[0], np.result_type(dtype, FLOAT64)
    recorder, rows, compute = a.recorder, a.extents[-1], partial(algorithm, dtype=precise)
    if a.ndim == 2 or not rows.is_constant or rows.constant > SMALL_SYSTEM:
        return recorder.run(compute, *matrices)
    out = HANDLERS[np.empty](recorder, shape, dtype)
    recorder.run(elimination.for_each_system, compute, out, a.shape[:-2], *matrices)
    return out


def _as_result(found: Any, dtype: DType, *stacks: Any) -> Any:
    """`found`, which nothing else refers to, as an array whose stack lies in memory as those of the operands do."""
    rank = stacks[0].ndim - 2
    order = iterator_order(rank, [stack.arranged(range(rank)) for stack in stacks])
    result = found.astype(dtype, copy=not found.is_whole)
    result.storage.name = None  # It takes that of the user's variable.
    return laid_out(result, type(order)((*order, *range(rank, found.ndim))))


def solved_by(algorithm: Callable[..., Any], a: Any, b: Any) -> Any:
    """`b` is a vector, or else a stack of matrices that broadcasts with `a`."""
    recorder = a.recorder
    dtype, is_vector = _result_type(recorder, a, b), b.ndim == 1
    b = b[:, None] if is_vector else b
    if b.ndim < 2 or not recorder.facts.require("a linear system", equal(a.extents[-1], b.extents[-2])):
        left, right = recorder.facts.shown(a.extents), recorder.facts.shown(b.extents[: b.ndim - is_vector])
        raise ArgumentError(f"solve cannot take shapes {left} and {right}, at {recorder.facts.place}")
    stack: list[Any] = [size(recorder, n) for n in broadcast(recorder.facts, a.extents[:-2], b.extents[:-2])]
    a, b = (np.broadcast_to(each, (*stack, *each.shape[-2:])) for each in (a, b))
    algorithm = partial(elimination.first_column, algorithm) if is_vector else algorithm
    return _as_result(_on_each(algorithm, dtype, b.shape[: b.ndim - is_vector], a, b), dtype, a, b)


@handles(np.linalg.solve)
def _solve(recorder: Recorder, a: Any, b: Any) -> Any:
    return solved_by(elimination.solve, square_matrices(recorder, a), tensor(recorder, b))


@handles(np.linalg.inv)
def _inverse(recorder: Recorder, a: Any) -> Any:
    a = square_matrices(recorder, a)
    return _solve(recorder, a, HANDLERS[np.eye](recorder, a.shape[-1], dtype=_result_type(recorder, a)))


@handles(np.linalg.cholesky)
def _cholesky(recorder: Recorder, a: Any, /, *, upper: bool = False) -> Any:
    a = square_matrices(recorder, a)
    dtype = _result_type(recorder, a)
    # The upper factor of a Hermitian matrix is the transpose of its transpose's lower factor.
    lower = _on_each(elimination.cholesky, dtype, a.shape, a.mT if upper else a)
    return _as_result(lower.mT if upper else lower, dtype, a)


def _sign_and_logarithm(a: Any, dtype: DType) -> tuple[Any, Any]:
    pivots = _on_each(elimination.signed_pivots, np.result_type(dtype, FLOAT64), a.shape[:-1], a)
    is_singular = (pivots == 0).any(-1)
    signs = np.sign(pivots) if is_complex(dtype) else np.where(pivots < 0, -1.0, 1.0)
    return np.where(is_singular, 0, signs.prod(-1)), np.where(is_singular, -np.inf, np.log(np.abs(pivots)).sum(-1))


@handles(np.linalg.slogdet)
def _log_determinant(recorder: Recorder, a: Any) -> Any:
    a = square_matrices(recorder, a)
    dtype = _result_type(recorder, a)
    sign, logarithm = _sign_and_logarithm(a, dtype)
    named_pair = type(np.linalg.slogdet(np.eye(0)))  # NumPy does not export the class.
    return named_pair(_as_result(sign, dtype, a)[()], _as_result(logarithm, part_type(dtype), a)[()])


@handles(np.linalg.det)
def _determinant(recorder: Recorder, a: Any) -> Any:
    """By way of the logarithm, as in NumPy, so that it overflows only if the result does."""
    a = square_matrices(recorder, a)
    dtype = _result_type(recorder, a)
    sign, logarithm = _sign_and_logarithm(a, dtype)
    return _as_result(sign * np.exp(logarithm), dtype, a)[()]


@handles(np.linalg.matrix_power)
def _matrix_power(recorder: Recorder, a: Any, n: Any) -> Any:
    a, n = square_matrices(recorder, a), operator.index(n)
    if n == 0:
        identity = np.empty_like(a)
        identity[...] = HANDLERS[np.eye](recorder, a.shape[-1], dtype=a.dtype)
        return identity
    if n < 0:
        a, n = _inverse(recorder, a), -n
    if n == 3:
        return a @ a @ a
    squares = [a]
    while len(squares) < n.bit_length():
        squares.append(squares[-1] @ squares[-1])
    return reduce(operator.matmul, (square for bit, square in enumerate(squares) if n >> bit & 1))
