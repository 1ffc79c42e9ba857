"""Factors with zeros around them, or in several pieces, reach the tensor cores by whole-vector copies."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import polysched as ps
from tests.support.tensor_cores import exact, integers


def conv_bias_relu(x, w, b):
    p = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    return np.maximum(np.einsum("nhwcrs,krsc->nhwk", sliding_window_view(p, (3, 3), axis=(1, 2)), w) + b, 0)


def strided_and_dilated(x, w):
    windows = sliding_window_view(np.pad(x, ((0, 0), (4, 1), (0, 0))), 5, axis=1)
    return np.einsum("ntcr,rck->ntk", windows[:, ::2, :, ::2], w)


def side_by_side(a, b, w):
    return np.concatenate([a, b], axis=1) @ w


def zeros_first(a, w):
    return np.pad(a, ((1, 2), (8, 0))) @ w


def triangle(a, w):
    return np.tril(a) @ w


def ones_around(a, w):
    return np.pad(a, ((1, 2), (0, 0)), constant_values=1) @ w


def seam_in_a_vector(a, w):
    return np.concatenate([a[:, :5], a[:, 21:]], axis=1) @ w


@pytest.mark.parametrize(
    ("function", "shapes", "copies_all"),
    [
        (conv_bias_relu, [(2, 5, 7, 8), (16, 3, 3, 8), (16,)], True),
        (strided_and_dilated, [(2, 19, 16), (3, 16, 8)], True),
        (side_by_side, [(19, 8), (19, 32), (40, 16)], True),
        (zeros_first, [(19, 16), (24, 16)], True),
        (triangle, [(19, 24), (24, 16)], False),
        (ones_around, [(19, 24), (24, 16)], False),
        (seam_in_a_vector, [(19, 32), (16, 16)], False),
    ],
)
def test_vectors_are_copied_unless_an_edge_cuts_one(function, shapes, copies_all):
    arrays = [integers(np.float16, *shape) for shape in shapes]
    module = ps.trace(function, *arrays).auto("sim").compile("sim")
    traffic = module.traffic(*arrays)
    np.testing.assert_array_equal(traffic.result, function(*map(exact, arrays)).astype(np.float16), strict=True)
    assert traffic.launches == 1 and "mma.sync" in module.source
    assert ("_ahead" not in module.source) == copies_all
