"""In a time loop, a quick copy is shared out as the sweep beside it is."""

import numpy as np

import polysched as ps


def relax(a, steps):
    for _ in range(steps):
        old = a.copy()
        a[1:-1, 1:-1] = (old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:]) / (3 + old[1:-1, :-2] ** 2)
        a[0] = a[1]


def test_the_copy_follows_the_sweep():
    a = np.random.default_rng(0).random((113, 109))
    expected, jitted = a.copy(), ps.jit(relax, target="cpu")
    relax(expected, 5)
    jitted(a, 5)
    np.testing.assert_array_equal(a, expected)
    assert [step.name for step in jitted.schedule(a, 5).steps].count("bind") == 2
