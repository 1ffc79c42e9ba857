"""Arrays on the host that are known only through DLPack. NumPy is the producer and the consumer."""

import gc
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import polysched as ps
from polysched.arguments import dlpack
from polysched.arguments.buffers import describe
from polysched.model.dtypes import BFLOAT16, NAMES
from polysched.module import Module
from polysched.runtime.cuda.driver import call
from tests.support import libraries
from tests.support.device import on_gpu
from tests.support.handwritten import axpy, numbers


class Bare:
    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class Standard(Bare):
    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=lambda offer: Standard(np.from_dlpack(offer)))


class InLanes(Bare):
    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__(**options)
        dlpack._inside(capsule)[0].lanes = 2
        return capsule


class Old(Bare):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize("dtype", [dtype for dtype in NAMES if dtype != BFLOAT16], ids=str)
def test_a_capsule_describes_what_numpy_does(dtype):
    x = np.ones((4, 6), dtype)
    for view in x, x.T, x[::-1, 1::2], x[1, 2, ...], np.broadcast_to(x, (2, 4, 6)):
        assert describe(Bare(view)) == describe(view)


def test_bfloat16_has_a_code_of_its_own():
    x = np.ones(3, ml_dtypes.bfloat16)
    assert describe(dlpack.Offer(x, (dlpack.CPU, 0), True)) == describe(x)


def test_the_same_kind_comes_back_and_a_write_reaches_the_callers_memory(target):
    module, y = Module(axpy(), target), numbers(3)
    z = module(2.0, numbers(3), Standard(y))
    gc.collect()
    assert type(z) is Standard and z.array.tolist() == [-3, -6, -9] and y.tolist() == [3, 6, 9]
    assert module(1.0, Old(numbers(3)), Bare(y)).tolist() == [-4, -8, -12], "with no namespace, NumPy's"


def test_jit_gives_views_and_scalars_in_the_same_kind():
    x = numbers(6)
    x.flags.writeable = False
    part, total = ps.jit(lambda x: (x[::-2], x.sum()), target="sim")(Standard(x))
    assert np.shares_memory(part.array, x) and part.array.tolist() == [6, 4, 2] and not part.array.flags.writeable
    assert total.array.shape == () and total.array == 21


class Dense(Old):
    """Like JAX's array: it is immutable, takes only C's order, and makes float32 of float64."""

    def __array_namespace__(self):
        def from_dlpack(offer):
            seen = np.from_dlpack(offer)
            if not seen.flags.c_contiguous or seen.dtype == np.uint16:
                raise RuntimeError("UNIMPLEMENTED")
            return Dense(seen.astype(np.float32))

        return SimpleNamespace(from_dlpack=from_dlpack)


def scattered(x):
    columns = x.T * np.float64(2)
    return x[::-1], x[:, ::2], x.T, x.ravel()[1:], np.broadcast_to(x[0], (2, 4)), columns, columns[1:], (x + 1)[::-1]


def test_a_library_that_refuses_a_layout_gets_a_copy(target):
    x = numbers(12).reshape(3, 4)
    for found, expected in zip(ps.jit(scattered, target=target)(Dense(x)), scattered(x), strict=True):
        assert type(found) is Dense and found.array.tolist() == expected.tolist()


def test_a_library_that_refuses_a_layout_on_the_gpu_gets_a_copy(pycuda, monkeypatch):
    x = numbers(12).reshape(3, 4)
    with on_gpu(0):
        results = ps.jit(scattered, target="cuda")(libraries.library("dense", monkeypatch).array(x))
        for found, expected in zip(results, scattered(x), strict=True):
            fetched = np.empty(found.shape, found.layout.dtype)
            call("cuMemcpyDtoH", fetched.ctypes.data, found.data.ptr, fetched.nbytes)
            assert type(found) is libraries.Dense
            np.testing.assert_array_equal(fetched, expected, strict=True)


def test_a_result_that_a_library_cannot_take_at_all_is_our_error():
    with pytest.raises(ps.ArgumentError, match=r"does not take a result of shape \(3,\) and dtype uint16"):
        ps.jit(lambda x: x.astype(np.uint16), target="sim")(Dense(numbers(3)))


def test_what_does_not_say_that_it_may_be_written_is_not():
    frozen = numbers(3)
    frozen.flags.writeable = False
    for y in Old(numbers(3)), Bare(frozen):
        with pytest.raises(ps.ArgumentError, match="y is read-only"):
            Module(axpy(), "sim")(1.0, numbers(3), y)


def test_what_cannot_be_used_where_it_lies_is_refused():
    elsewhere, copying = Bare(numbers(3)), Bare(numbers(3))
    elsewhere.__dlpack_device__ = lambda: (8, 0)
    copying.__dlpack__ = lambda **options: copying.array.__dlpack__(**{**options, "copy": True})
    wrong = {"device type 8": elsewhere, "only a copy": copying, "no supported dtype": InLanes(numbers(3))}
    for message, value in {**wrong, "does not show its memory": Bare(np.ones(3, ">f4"))}.items():
        with pytest.raises(ps.ArgumentError, match=message):
            describe(value)
