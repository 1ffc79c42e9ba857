"""Contractions, as a user of NumPy writes them."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def product(a, b):
    return a @ b


def min_plus(a, b):
    return (a[:, :, None] + b[None]).min(axis=1)


def linear_relu(x, w, bias):
    """NumPy's product of bfloat16 is float32."""
    return np.maximum(x @ w.T + bias, 0).astype(x.dtype)


def convolution(images, filters):
    """Three by three, over channels-first images that keep their size."""
    padded = np.pad(images, ((0, 0), (0, 0), (1, 1), (1, 1)))
    return np.einsum("nchwrs,kcrs->nkhw", sliding_window_view(padded, (3, 3), axis=(2, 3)), filters, optimize=True)
