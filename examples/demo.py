"""Compile an unchanged NumPy function, show its schedule and its source, run it, and compare with NumPy."""

import numpy as np

import polysched as ps


def bias_gelu(x, bias):
    v = x + bias
    return 0.5 * v * (1 + np.tanh(0.7978845608 * (v + 0.044715 * v * v * v)))


def main():
    random = np.random.default_rng(0)
    x, bias = random.standard_normal((512, 1024), np.float32), random.standard_normal(1024, np.float32)
    compiled = ps.jit(bias_gelu)
    module = compiled.module(x, bias)
    print(compiled.schedule(x, bias), module.source, sep="\n\n")

    result, expected = compiled(x, bias), bias_gelu(x.astype(np.float64), bias)
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)
    print(f"On target {module.target}, the largest difference from NumPy is {abs(result - expected).max():.1e}.")


if __name__ == "__main__":
    main()
