"""The first use of a matrix instruction on a GPU, which is tried against the general path."""

import pickle

import numpy as np
import pytest

import polysched as ps
from polysched.runtime.cuda import context_state
from tests.support.device import own_context
from tests.support.tensor_cores import exact, integers, matmul, tensorized, tiled

A, B = integers(np.float16, 16, 24), integers(np.float16, 24, 8)


@pytest.fixture(scope="module")
def module():
    return pickle.loads(pickle.dumps(tensorized(matmul, A, B, "f32[16,8]").compile("cuda")))


def product(module):
    module(A, B, c := np.zeros((16, 8), np.float32))
    return c


def test_an_instruction_is_tried_once(module, pycuda, mock):
    with own_context(pycuda):
        for launches in 5, 6:
            np.testing.assert_array_equal(product(module), exact(A) @ exact(B))
            assert mock["cuLaunchKernel"] == launches
        product(tensorized(matmul, A, B, "f32[16,8]", depth=16).compile("cuda"))
        assert mock["cuLaunchKernel"] == 7


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("{%4, %5, %6, %7}, {%8, %9}", "{%4, %6, %5, %7}, {%8, %9}"),
        ("m8n8.x4.trans.shared", "m8n8.x4.shared"),
    ],
    ids=["fragments in another order", "a transposition that the program itself does not use"],
)
def test_hardware_that_differs_is_caught_before_anything_is_written(module, right, wrong, pycuda, monkeypatch):
    real = context_state.compile_source
    monkeypatch.setattr(
        context_state, "compile_source", lambda source, *rest: real(source.replace(right, wrong), *rest)
    )
    c = np.ones((16, 8), np.float32)
    with own_context(pycuda):
        for _ in range(2):
            with pytest.raises(ps.InternalError, match=r'mma on f16: in a trial, \d+ of .*tensor_cores="none"'):
                module(A, B, c)
        assert (c == 1).all()
        np.testing.assert_array_equal(product(tiled(matmul, A, B, c).compile("cuda")), exact(A) @ exact(B))
