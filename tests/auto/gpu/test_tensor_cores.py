"""What `auto` gives to the tensor cores, and what it keeps from them."""

import pickle

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.lib.stride_tricks import sliding_window_view

import polysched as ps
from tests.support.tensor_cores import exact, integers


def product(a, b):
    return a @ b


def linear_relu(x, w, bias):
    return np.maximum(x @ w.T + bias, 0).astype(x.dtype)


def scores(q, k):
    return np.einsum("bhid,bhjd->bhij", q, k) * 0.25


def convolution(x, w):
    return np.einsum("nhwcrs,rsck->nhwk", sliding_window_view(x, (3, 3), axis=(1, 2)), w)


def instructions(schedule):
    return [step.options["instruction"] for step in schedule.steps if step.name == "tensorize"]


@pytest.mark.parametrize(
    ("function", "dtype", "shapes"),
    [
        (linear_relu, bfloat16, [(37, 45), (21, 45), (21,)]),
        (scores, np.float16, [(2, 2, 17, 24), (2, 2, 9, 24)]),
        (convolution, np.float16, [(2, 6, 7, 8), (3, 3, 8, 16)]),
        (product, np.float16, [(9, 12500), (12500, 10)]),
    ],
)
def test_half_precision_contractions_use_them(function, dtype, shapes):
    arrays = [integers(dtype, *shape) for shape in shapes]
    schedule = ps.trace(function, *arrays).auto("sim")
    traffic = schedule.compile("sim").traffic(*arrays)
    assert instructions(schedule) == ["mma"] and traffic.bank_conflicts == 0
    np.testing.assert_array_equal(traffic.result, function(*map(exact, arrays)).astype(dtype), strict=True)
    assert (traffic.launches, traffic.temporary_bytes > 0) == ((2, True) if function is product else (1, False))


def test_tf32_is_only_on_request():
    a, b = integers(np.float32, 16, 24), integers(np.float32, 24, 16)
    assert instructions(ps.trace(product, a, b).auto("sim")) == []
    jitted = pickle.loads(pickle.dumps(ps.jit(product, target="sim", tensor_cores="tf32")))
    assert instructions(jitted.schedule(a, b)) == ["tf32"]
    np.testing.assert_array_equal(jitted(a + 2**-14, b), exact(a) @ exact(b))
    with pytest.raises(ps.ArgumentError, match="tensor_cores must be one of mma, tf32"):
        ps.jit(product, tensor_cores=True)


def test_they_are_left_alone_on_request_or_where_they_cannot_serve():
    program = ps.trace(product, "f16[32,32]", "f16[32,32]")
    assert instructions(program.auto("sim", tensor_cores="none")) == []
    assert instructions(program.auto("sim", ps.Device(architecture=75))) == []
    in_order = program.auto("sim", reassociate=False)
    assert instructions(in_order) == [] and "they would reorder its terms" in str(in_order.notes)


@pytest.mark.parametrize(
    "arguments", [("bf16[4096,4096]", "bf16[4096,4096]", "bf16[4096]"), ("f16[M,K]", "f16[N,K]", "f16[N]")]
)
def test_large_products_do_not_spill(arguments):
    schedule = ps.trace(linear_relu, *arguments).auto("sim", ps.Device(architecture=90), tensor_cores="mma")
    (used,) = schedule.compile("sim").resources()
    assert instructions(schedule) == ["mma"] and used.local_bytes == 0
