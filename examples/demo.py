"""Compile an unchanged NumPy function, show its schedule and its source, run it, and compare with NumPy."""

import numpy as np

import polysched as ps


def bias_gelu(x, bias):
    v = x + bias
    return 0.5 * v * (1 + np.tanh(0.7978845608 * (v + 0.044715 * v * v * v)))


def main():
    random = np.random.default_rng(0)
    x, bias = random.standard_normal((512, 1024), np.float32), random.standard_normal(1024, np.float32)
    schedule = ps.trace(bias_gelu, x, bias).auto()
    print(schedule, schedule.compile(target="cuda").source, sep="\n\n")

    compiled = ps.jit(bias_gelu)
    result, expected = compiled(x, bias), bias_gelu(x.astype(np.float64), bias)
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)
    target = compiled.module(x, bias).target
    print(f"On target {target}, the largest difference from NumPy is {abs(result - expected).max():.1e}.")


if __name__ == "__main__":
    main()
