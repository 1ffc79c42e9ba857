"""Constant powers need no `pow`, keep NumPy's special values, and have the same bits on every target."""

import numpy as np
import pytest

import polysched as ps

EXPONENTS = -14, -13, -7.5, -6, -5, -3.5, -2.5, -1.5, -0.5, 0.5, 1.5, 3, 7.5, 14


def powers(x, y):
    for n, exponent in enumerate(EXPONENTS):
        y[n] = x**exponent
    y[-2] = 1 / np.sqrt(x)
    y[-1] = (x * x) ** -1.5


def bases(dtype):
    """Special values, all magnitudes, and the neighbours of those at which each power overflows."""
    info, random = np.finfo(dtype), np.random.default_rng(0)
    special = [0, np.inf, np.nan, 1, info.smallest_subnormal, info.tiny / 3, info.tiny, info.max]
    spread = np.exp2(np.concatenate([random.uniform(info.minexp - 20, info.maxexp - 1, 300), random.normal(0, 4, 300)]))
    edges = np.array([float(info.max) ** (1 / n) for n in EXPONENTS if abs(n) > 1])
    x = np.concatenate([special, spread, *(edges * (1 + 4 * n * float(info.eps)) for n in (-1, 1))]).astype(dtype)
    return np.concatenate([x, -x[:40]])


def computed(x, target):
    y = np.full((len(EXPONENTS) + 2, len(x)), 7, x.dtype)
    module = ps.trace(powers, x, y).schedule().compile(target=target)
    assert "::powf(" not in module.source and "::pow(" not in module.source
    module(x, y)
    return y


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_powers_are_numpys_within_the_stated_error(dtype):
    x, info = bases(dtype), np.finfo(dtype)
    found = computed(x, "cpu")
    for exponent, row in zip(EXPONENTS, found, strict=False):
        expected = (np.sqrt(x) if exponent == 0.5 else x.astype(np.longdouble) ** exponent).astype(dtype)
        error = 4 if exponent in (-1.5, 1.5, 3) else 8
        np.testing.assert_allclose(row, expected, rtol=error * info.eps, atol=2 * info.smallest_subnormal)
        np.testing.assert_array_equal(np.signbit(row[expected == 0]), np.signbit(expected[expected == 0]))
    np.testing.assert_array_equal(found[-2], 1 / np.sqrt(x))
    np.testing.assert_array_equal(found, computed(x, "sim"))


@pytest.mark.gpu
def test_the_gpu_has_the_hosts_bits():
    x = bases(np.float32)
    np.testing.assert_array_equal(computed(x, "cuda"), computed(x, "cpu"))


def test_only_a_base_that_cannot_be_negative_goes_untested():
    def has_test(function):
        return "signed_root_power" in ps.trace(function, "f32[4]", "f32[4]").schedule().compile(target="sim").source

    assert not has_test(lambda a, b: (a * a + b**2 + 0.1) ** -1.5)
    assert has_test(lambda a, b: (a * a + a * b + 0.1) ** -1.5)
    assert has_test(lambda a, b: (a * a + -0.1) ** -1.5)
