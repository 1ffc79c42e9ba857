"""Real tensors on the host, as arguments of jitted functions."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import polysched as ps
from polysched.arguments import dlpack
from polysched.arguments.buffers import describe


@ps.jit(target="sim")
def accumulate(x, y):
    y += x
    return x + x


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16])
def test_a_strided_tensor_is_written_where_it_lies_and_a_tensor_comes_back(dtype):
    x, whole = torch.arange(1, 7).to(dtype).view(2, 3).T, torch.ones(3, 4, dtype=dtype)
    assert_close(accumulate(x, whole[:, 1::2]), 2 * x)
    assert whole.tolist() == [[1, 2, 1, 5], [1, 3, 1, 6], [1, 4, 1, 7]]


def test_views_share_the_tensors_storage_and_a_sum_is_a_tensor():
    x = torch.arange(1.0, 9)[2:]
    part, backward, total, itself = ps.jit(lambda x: (x[1::2], x[::-1], x.sum(), x), target="sim")(x)
    assert_close((part, backward, total), (x[1::2], x.flip(0), x.sum()))
    assert part.data_ptr() == x[1:].data_ptr() and itself is x


def test_beside_a_numpy_array_the_result_is_a_tensor():
    assert_close(accumulate(np.ones(3, np.float32), torch.ones(3)), torch.full((3,), 2.0))


def test_a_tensor_that_needs_gradients_is_refused_even_after_a_call_like_it():
    weight, y = torch.nn.Parameter(torch.ones(3)), torch.ones(3)
    with torch.no_grad():
        accumulate(weight, y)
    with pytest.raises(ps.ArgumentError, match="needs gradients"):
        accumulate(weight, y)
    accumulate(torch.ones(3), y)
    with forward_ad.dual_level(), pytest.raises(ps.ArgumentError, match="needs gradients"):
        accumulate(forward_ad.make_dual(torch.ones(3), torch.ones(3)), y)
    assert y.tolist() == [3, 3, 3]


def test_autograd_notices_a_write_to_a_tensor_that_it_has_saved():
    y = torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * y).sum()
    accumulate(torch.ones(3), y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_whose_memory_is_not_their_values_are_refused():
    wrong = {
        "resolve_neg": torch.ones(3, dtype=torch.complex64).conj().imag,
        "sparse": torch.ones(3).to_sparse(),
        "on meta": torch.ones(3, device="meta"),
        "resolve_conj": torch.ones(3, dtype=torch.complex64).conj(),
        "float8": torch.ones(3).to(torch.float8_e5m2),
    }
    for message, x in wrong.items():
        with pytest.raises(ps.ArgumentError, match=message):
            accumulate(x, torch.ones(3))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.float64])
def test_pytorch_and_polysched_read_each_others_capsules(dtype):
    x = torch.arange(12).to(dtype).view(3, 4)[1:, ::2].T
    buffer = describe(x)
    assert dlpack.read(x) == (x.data_ptr(), buffer.dtype, (2, 2), buffer.strides, True, False)
    again = torch.from_dlpack(dlpack.Offer(buffer.view(), (dlpack.CPU, 0), True))
    assert again.data_ptr() == x.data_ptr()
    assert_close(again, x, check_stride=True)


def test_tuning_leaves_its_examples_alone():
    x, y = torch.ones(64), torch.ones(64)
    ps.tune(ps.jit(accumulate.__wrapped__, target="cpu"), x, y)
    assert y.tolist() == [1] * 64


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("jitted", [False, True])
def test_a_call_inside_torch_compile_stands_between_two_graphs(jitted):
    def recording(graph, examples):
        graphs.append([node.target for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    graphs, module = [], ps.trace(lambda x: x * x, "f32[N]").auto("sim").compile(target="sim")
    module = ps.jit(lambda x: x * x, target="sim") if jitted else module
    torch.compiler.reset()
    compiled = torch.compile(lambda x: module(x.sin()).cos(), backend=recording)
    for x in torch.randn(2, 4):
        assert_close(compiled(x), x.sin().square().cos())
    assert graphs == [["sin"], ["cos"]]


def test_a_tensor_is_refused_even_after_a_call_with_its_layout():
    double, x = ps.jit(lambda x: x + x, target="sim"), torch.ones(4, requires_grad=True)
    with torch.no_grad():
        double(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(4), torch.ones(4))
        for other in x, dual, torch._neg_view(torch.ones(4)), torch.ones(4, device="meta"):
            with pytest.raises(ps.ArgumentError):
                double(other)


def test_the_parts_of_a_complex_tensor_are_views_of_it():
    z = torch.complex(torch.arange(6.0), torch.ones(6))[1:]
    imag, pairs, square = ps.jit(lambda z: (z[1:].imag, z.view(np.float32), z * z), target="sim")(z)
    assert_close((imag, pairs, square), (z[1:].imag, torch.view_as_real(z).flatten(), z * z))
    assert imag.data_ptr() == z[1:].imag.data_ptr()
