"""`np.linalg`, compiled, against LAPACK. `numpy/test_library.py` has the dtypes and the layouts."""

import numpy as np
import pytest

import polysched as ps
from polysched.testing import interpret
from tests.support.tracing import agrees, assert_same, sample, state_of


def matrices(*shape):
    """With a zero where elimination starts, so that it has to pivot."""
    a = sample(*shape, dtype=np.float64)
    if shape[-1] > 1:
        a[..., 0, 0] = 0
    return a


def solve(a, b):
    return np.linalg.solve(a, b)


def factor(a):
    return np.linalg.cholesky(a)


def determinants(a):
    sign, logarithm = np.linalg.slogdet(a)
    return np.linalg.det(a), sign, logarithm


def compiled(function, target, *specs):
    return ps.trace(function, *specs).auto(target=target).compile(target=target)


def test_systems_of_any_size_are_solved(target):
    run = compiled(solve, target, "f64[B,N,N]", "f64[N,M]")
    for stack, n, m in (2, 0, 1), (0, 3, 1), (1, 1, 2), (2, 3, 0), (3, 7, 2), (1, 33, 1):
        a, b = matrices(stack, n, n), sample(n, m, dtype=np.float64)
        assert_same(run(a, b), solve(a, b))
    a[0, 20] = a[0, 3]
    with pytest.raises(np.linalg.LinAlgError, match=f"Singular matrix, at .*:{solve.__code__.co_firstlineno + 1}$"):
        run(a, b)


def test_a_stack_of_small_systems_is_parallel_over_the_stack(target):
    schedule = ps.trace(solve, "f32[B,3,3]", "f32[3]").auto(target=target)
    for place in schedule._state.places:
        assert place.loops[0].binding
    run = schedule.compile(target=target)
    if target != "cpu":  # The working arrays are in registers.
        assert len(run.executable.kernels) == 1 and list(run.executable.arrays) == ["a", "b", "out"]
    a, b = matrices(37, 3, 3).astype(np.float32), sample(3)
    assert_same(run(a, b), solve(a, b))
    a[36, :, 1] = 0
    with pytest.raises(ps.DataError, match="Singular"):
        run(a, b)


@pytest.mark.parametrize("target", ["cuda", "cpu"])
def test_one_large_system_is_parallel_over_its_update(target):
    state = ps.trace(solve, "f64[1500,1500]", "f64[1500]").auto(target=target)._state
    updates = [name for name, each in state.statements.items() if each.body.target.array == "work"]
    outer, *inner = state.places_of(updates[-1])[0].loops
    assert outer.name.startswith("k") and any(loop.binding for loop in inner)


def test_cholesky_reads_one_triangle_and_refuses_what_is_not_positive(target):
    run = compiled(factor, target, "f64[N,N]")
    for n in 0, 1, 19:
        a = matrices(n, n)
        a = np.where(np.tri(n), a @ a.T + np.eye(n), np.nan)
        assert_same(run(a), factor(a))
    for corner in 1, 0.5:
        with pytest.raises(np.linalg.LinAlgError, match="not positive definite"):
            run(np.array([[1, 1], [1, corner]], float))


def test_determinants_at_the_edges():
    state = state_of(determinants, "f64[B,N,N]")
    zero_column = [[0, 1, 2], [0, 3, np.inf], [0, 5, 7]]
    equal_rows = [[1, 2, 4], [2, 1, 1], [1, 2, 4]]
    odd, even = np.eye(3)[[1, 0, 2]], -np.eye(3)[[1, 2, 0]]
    for a in [zero_column, equal_rows, odd, even], [np.diag([1e300, 1e300, 1e-300])], np.ones((2, 0, 0)):
        agrees(state, determinants, np.array(a, float))


def test_complex_matrices():
    def everything(a, b):
        hermitian = a @ a.mT.conj() + np.eye(3, dtype=a.dtype)
        lower, upper = np.linalg.cholesky(hermitian), np.linalg.cholesky(hermitian, upper=True)
        return np.linalg.solve(a, b), np.linalg.inv(a[0]), np.linalg.det(a), *np.linalg.slogdet(a), lower, upper

    a = (matrices(2, 3, 3) + 1j * matrices(2, 3, 3)[::-1]).astype(np.complex64)
    agrees(state_of(everything, a, b := sample(3)), everything, a, b)


def test_a_singular_matrix_on_a_branch_that_is_not_taken_is_no_error():
    def where_regular(a, b):
        for i in range(len(a)):
            if abs(np.linalg.det(a[i])) > 1e-9:
                b[i] = np.linalg.inv(a[i]) @ b[i]

    a = matrices(3, 2, 2)
    a[1] = 1
    agrees(state_of(where_regular, "f64[B,2,2]", "f64[B,2]"), where_regular, a, sample(3, 2, dtype=np.float64))


def test_a_factor_that_nothing_reads_is_still_checked():
    def only_check(a):
        np.linalg.cholesky(a)

    with pytest.raises(np.linalg.LinAlgError):
        interpret(state_of(only_check, "f64[2,2]"), -np.eye(2))
