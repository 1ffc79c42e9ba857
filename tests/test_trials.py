"""The first use of a matrix instruction on a GPU, which is tried against the general path."""

import pickle

import numpy as np
import pytest

import polysched as ps
from tests.support.stand_in import driver
from tests.support.stand_in.machine import stand_in
from tests.support.tensor_cores import exact, integers, matmul, tensorized, tiled

A, B = integers(np.float16, 16, 24), integers(np.float16, 24, 8)


@pytest.fixture(scope="module")
def module():
    return pickle.loads(pickle.dumps(tensorized(matmul, A, B, "f32[16,8]").compile("cuda")))


def product(module):
    module(A, B, c := np.zeros((16, 8), np.float32))
    return c


def test_an_instruction_is_tried_once(module):
    with stand_in():
        for launches in 5, 6:
            np.testing.assert_array_equal(product(module), exact(A) @ exact(B))
            assert driver.state.launches == launches
        product(tensorized(matmul, A, B, "f32[16,8]", depth=16).compile("cuda"))
        assert driver.state.launches == 7


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (
            "__sim::mma(__sim::F16, d, a, b);",
            "unsigned s[] = {a[0], a[2], a[1], a[3]}; __sim::mma(__sim::F16, d, s, b);",
        ),
        ("__sim::load_matrices(r, row, N, Transposed);", "__sim::load_matrices(r, row, N, N == 2 && Transposed);"),
    ],
    ids=["fragments in another order", "a transposition that the program itself does not use"],
)
def test_hardware_that_differs_is_caught_before_anything_is_written(module, right, wrong, monkeypatch):
    load = driver.load_library
    monkeypatch.setattr(driver, "load_library", lambda source, checked: load(source.replace(right, wrong), checked))
    c = np.ones((16, 8), np.float32)
    with stand_in():
        for _ in range(2):
            with pytest.raises(ps.InternalError, match=r'mma on f16: in a trial, \d+ of .*tensor_cores="none"'):
                module(A, B, c)
        assert (c == 1).all()
        np.testing.assert_array_equal(product(tiled(matmul, A, B, c).compile("cuda")), exact(A) @ exact(B))
