"""A load under a mask reads nothing past its array."""

import ctypes
import mmap

import numpy as np

import polysched as ps
from tests.support.processes import run_alone


def before_a_protected_page(shape, dtype):
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    array = pages[: mmap.PAGESIZE].view(dtype)[-np.prod(shape) :].reshape(shape)
    array[...] = np.random.default_rng(0).integers(-99, 99, shape)
    return array


def read_the_last_rows():
    for function, shape, dtype in [
        (lambda x: np.pad(x, ((0, 0), (0, 1))) * 2, (50, 7), np.float32),
        (lambda x: np.concatenate([x[:, :5], x[:, 5:] + 1], 1) * 2, (50, 8), np.int16),
        (lambda x: x.argmax(1), (20, 43), np.int16),
    ]:
        x = before_a_protected_page(shape, dtype)
        np.testing.assert_array_equal(ps.jit(function, target="cpu")(x), function(x))


def test_a_mask_that_is_a_constant_still_holds():
    run_alone(read_the_last_rows)
