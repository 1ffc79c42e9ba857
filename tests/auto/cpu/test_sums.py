"""Long sums of float32 on the host keep their low bits, whatever the shape and the calls that came first."""

import numpy as np
import pytest

import polysched as ps

LONG = 1 << 20


@pytest.mark.parametrize("shape", [(3, LONG), (LONG, 3), (1, LONG)], ids=str)
@pytest.mark.parametrize("earlier", [(), (4, 5)], ids=["first", "after small calls"])
def test_a_long_sum(shape, earlier):
    total = ps.jit(lambda x: x.sum(keepdims=True), target="cpu")
    for small in earlier:
        total(np.ones([min(n, small) for n in shape], np.float32))
    x = np.full(shape, 0.1, np.float32)
    np.testing.assert_allclose(total(x), x.sum(dtype=float), 1e-5)


def test_a_tall_product():
    x = np.random.default_rng(0).random((LONG, 4), np.float32)
    np.testing.assert_allclose(ps.jit(lambda x: x.T @ x, target="cpu")(x), x.astype(float).T @ x, 1e-5)


def test_small_calls_do_not_cost_a_large_one_its_threads():
    double = ps.jit(lambda x: x + x, target="cpu")
    for n in 2, 3:
        double(np.ones((n, n + 1)))
    x = np.random.default_rng(0).random((301, 257))
    assert "#pragma omp parallel for" in double.module(x).source
    np.testing.assert_array_equal(double(x), x + x)
