"""`scipy.linalg`. Its functions are known by name, so without SciPy these tests give their names to empty ones."""

from types import FunctionType, SimpleNamespace

import numpy as np
import pytest

import polysched as ps
from polysched.frontend.numpy.scipy_linalg import BY_NAME
from polysched.testing import interpret
from tests.support.tracing import sample, state_of

try:
    from scipy import linalg
except ImportError:
    empty, module = (lambda: None).__code__, {"__name__": "scipy.linalg._basic"}
    linalg = SimpleNamespace(**{name: FunctionType(empty, module, name) for name in BY_NAME})


def from_upper(a):
    return np.triu(a) + np.triu(a, 1).T.conj()


def with_ones(a):
    return a - np.diag(np.diag(a)) + np.eye(len(a))


# A call, and the matrix of the system that it solves.
SYSTEMS = [
    (lambda a, b: linalg.solve(a, b), lambda a: a),
    (lambda a, b: linalg.inv(a) @ b, lambda a: a),
    (lambda a, b: linalg.solve(a, b, assume_a="pos"), from_upper),
    (lambda a, b: linalg.solve(a, b, assume_a="her"), from_upper),
    (lambda a, b: linalg.solve(a, b, True, assume_a="sym"), lambda a: np.tril(a) + np.tril(a, -1).T),
    (lambda a, b: linalg.solve_triangular(a, b), np.triu),
    (lambda a, b: linalg.solve_triangular(a, b, lower=True, unit_diagonal=True), lambda a: with_ones(np.tril(a))),
    (lambda a, b: linalg.solve_triangular(a, b, "T"), lambda a: np.triu(a).T),
    (lambda a, b: linalg.solve_triangular(a, b, 2, True), lambda a: np.tril(a).T.conj()),
    (lambda a, b: linalg.cho_solve(linalg.cho_factor(a), b), from_upper),
    (lambda a, b: linalg.cho_solve((linalg.cholesky(a, lower=True), True), b), lambda a: from_upper(a.T.conj())),
]


@pytest.mark.parametrize(("function", "matrix"), SYSTEMS)
def test_a_solution_satisfies_its_system(function, matrix):
    a = sample(3, 3, dtype=float) + 1j * sample(3, 3, seed=1) * (1 - np.eye(3)) + 9 * np.eye(3)
    for b, spec in (sample(3), "f32[N]"), (sample(3, 2), "f32[N,2]"):
        found = interpret(state_of(function, "c128[N,N]", spec), a, b)
        np.testing.assert_allclose(matrix(a) @ found, b.astype(complex), atol=1e-13, strict=True)


def test_a_determinant_is_double_and_its_matrix_must_be_finite():
    state = state_of(lambda a: linalg.det(a), "f32[2,2]")
    found = interpret(state, np.float32([[1, 2], [3, 4]]))
    assert found.dtype == np.float64 and found == pytest.approx(-2)
    with pytest.raises(ps.DataError, match="infs or NaNs"):
        interpret(state, np.float32([[1, 2], [3, np.inf]]))
