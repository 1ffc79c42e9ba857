"""Factorisations and solves on the host, with their updates as products."""

import numpy as np
import pytest

import polysched as ps


def dominant(n, dtype="f8"):
    a = np.random.default_rng(0).random((n, n)).astype(dtype)
    return a + a.T + n * np.eye(n, dtype=dtype)


def lu(a):
    for k in range(len(a) - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return a


def forward(a):
    x = a[0].copy()
    for i in range(len(x)):
        x[i] = (x[i] - a[i, :i] @ x[:i]) / a[i, i]
    return x


def by_elements(a):
    x = a[0].copy()
    for i in range(len(x)):
        for j in range(i):
            x[i] -= a[i, j] * x[j]
        x[i] /= a[i, i]
    return x


def tiled(function, *specifications):
    schedule = ps.trace(function, *specifications).auto(target="cpu")
    assert any(step.name == "tile_pivots" and step.options["lazy"] for step in schedule.steps)
    return schedule.compile(target="cpu")


@pytest.mark.parametrize("function", [lu, lambda a: np.linalg.cholesky(a), forward, by_elements])
def test_pivots_go_in_tiles_at_every_size(function):
    module = tiled(function, "f64[N,N]")
    assert "omp parallel" in module.source and ("stays in registers" in repr(module)) == (
        function not in (forward, by_elements)
    )
    for n in 1, 31, 32, 33, 65, 307:
        np.testing.assert_allclose(module(dominant(n)), function(dominant(n)), 0, 1e-11)


def test_a_solve_for_many_right_sides_swaps_rows_and_finds_a_singular_matrix():
    a, b = np.random.default_rng(0).standard_normal((2, 197, 197))
    module = tiled(lambda a, b: np.linalg.solve(a, b), a, b)
    np.testing.assert_allclose(module(a, b), np.linalg.solve(a, b), 0, 1e-9)
    a[:, 40] = 0
    with pytest.raises(np.linalg.LinAlgError):
        module(a, b)


def test_lazy_tiles_keep_the_bits_of_the_loops(target):
    schedule = ps.trace(lu, "f32[11,11]").schedule(reassociate=False).reindex("S1").tile_pivots("k", 3, lazy=True)
    np.testing.assert_array_equal(schedule.compile(target=target)(dominant(11, "f4")), lu(dominant(11, "f4")))
