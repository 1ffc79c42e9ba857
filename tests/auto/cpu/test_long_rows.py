"""On the host, a chain of folds reads a row that no cache holds once."""

import numpy as np
import pytest

import polysched as ps


def statistics(x):
    return x.mean(1), x.var(1), x.argmax(1)


def softmax(x):
    e = np.exp(x - x.max())
    return e / e.sum()


def passes(schedule):
    return [step.name for step in schedule.steps].count("fuse_folds")


def test_all_folds_of_a_long_row_share_a_pass():
    x = np.random.default_rng(0).standard_normal((2, 4_200_001), np.float32) + 100
    x[1, [70_000, -3]] = np.nan
    schedule = ps.trace(statistics, x).auto("cpu")
    assert passes(schedule) == 1
    for found, expected in zip(schedule.compile("cpu")(x), statistics(x), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "spec"),
    [(lambda x: x.var(1), "f32[8,2000000]"), (lambda x: x.var(0), "f32[5000000,3]"), (softmax, "f32[9000000]")],
)
def test_shorter_rows_strided_ones_and_costly_terms_keep_their_passes(function, spec):
    assert passes(ps.trace(function, spec).auto("cpu")) == 0
