"""Whole models under `torch.compile`, against eager PyTorch."""

import copy
import logging
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import polysched as ps
from polysched.interop.pytorch import Backend, Left, backend


def mlp(width):
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


class Block(nn.Module):
    """Causal self-attention and an MLP, each after a layer norm and beside a residual connection."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), mlp(width))

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def outcome(model, x):
    """The result, and the gradients of the input and of every parameter."""
    x = x.detach().requires_grad_()
    y = model(x)
    weights = torch.arange(y.numel()).cos().view(y.shape).to(y)
    return y, torch.autograd.grad(y, [x, *model.parameters()], weights)


def left():
    return [one for graph in backend.graphs for one in graph.left]


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_an_mlp_is_taken_whole(target):
    model, x = mlp(12), torch.randn(7, 12)
    assert_close(outcome(torch.compile(model, backend="polysched", options={"target": target}), x), outcome(model, x))
    assert [graph.kind for graph in backend.graphs] == ["forward", "backward"]
    assert all(graph.taken for graph in backend.graphs) and not left()


@pytest.mark.parametrize("fused", [False, True])
def test_a_transformer_block_is_taken_whole(fused):
    model, x = Block(16, heads=2), torch.randn(2, 5, 16)
    with nullcontext() if fused else sdpa_kernel(SDPBackend.MATH):
        assert_close(outcome(torch.compile(model, backend="polysched"), x), outcome(model, x))
    assert not left()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_transformer_block_agrees_on_a_side_stream_of_a_gpu():
    pytest.importorskip("pycuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        model, x = Block(64, heads=2).cuda(), torch.randn(2, 33, 64, device="cuda")
        assert_close(outcome(torch.compile(model, backend="polysched"), x), outcome(model, x), atol=1e-4, rtol=1e-4)


def test_a_convolutional_network_with_channels_last_has_eagers_gradients_and_statistics():
    layers = nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d(1)
    eager = nn.Sequential(*layers).double().to(memory_format=torch.channels_last)
    twin, x = copy.deepcopy(eager), torch.randn(2, 2, 3, 3).double().contiguous(memory_format=torch.channels_last)
    assert_close(outcome(torch.compile(twin, backend="polysched"), x), outcome(eager, x))
    assert_close(twin.state_dict(), eager.state_dict())
    assert {one.operator for one in left()} <= {"aten.as_strided_scatter.default"}


def test_an_optimisers_step_is_taken_whole():
    weights = [nn.Parameter(torch.arange(5.0)) for _ in range(2)]
    steps = [torch.optim.AdamW([weight], 0.1).step for weight in weights]
    for weight, step in zip(weights, (steps[0], torch.compile(steps[1], backend="polysched")), strict=True):
        for _ in range(3):
            weight.grad = weight.detach().cos()
            step()
    assert_close(*weights)
    assert backend.graphs and not left()


def test_no_region_moves_past_a_write_in_place():
    def function(x):
        y = x * 2
        x.add_(1)
        return y

    x = torch.ones(3)
    compiled = Backend()._compile("inference", {}, make_fx(function)(x.clone()), [x])
    assert compiled([x]).tolist() == x.tolist() == [2, 2, 2]


def test_training_with_changing_batches_and_dropout_follows_eager():
    eager = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Dropout(0.25), nn.Linear(9, 3))
    twin = copy.deepcopy(eager)
    for model in eager, torch.compile(twin, backend="polysched"):
        torch.manual_seed(1)
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for batch in 4, 5, 7, 5:
            optimiser.zero_grad()
            model(torch.randn(batch, 6)).square().mean().backward()
            optimiser.step()
    assert_close(twin.state_dict(), eager.state_dict())
    assert set(left()) == {Left("aten.native_dropout.default", "it draws from PyTorch's random generator")}
    assert len(backend.graphs) == 4, "one pair for the first batch, and one for any"


@pytest.mark.parametrize("dynamic", [False, True])
def test_what_follows_a_linear_layer_runs_in_the_products_shape(dynamic):
    linear, scale = nn.Linear(4, 6), torch.randn(6)

    def layer(x, residual):
        return (linear(x) * scale + residual).tanh()

    compiled = torch.compile(layer, backend="polysched", dynamic=dynamic)
    for tokens in (3, 5)[: 1 + dynamic]:
        x = torch.randn(2, tokens, 4, requires_grad=True)
        for residual in torch.randn(2, tokens, 6), torch.randn(tokens, 2, 6).transpose(0, 1), torch.randn(tokens, 6):
            found, expected = compiled(x, residual), layer(x, residual)
            assert_close(found, expected)
            assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))
            found.add_(1)
    assert "reshape" not in backend.graphs[0].sources[0] and "tanh" in backend.graphs[0].sources[0]


def test_floats_and_integers_that_change_are_arguments():
    def function(x, factor, count):
        return x[:, 1:].reshape(-1) * factor / x.shape[0], (x * 2)[:count] + count

    compiled = torch.compile(function, backend="polysched", dynamic=True)
    for arguments in (torch.randn(4, 5), 0.5, 2), (torch.randn(6, 7), 0.25, 3), (torch.randn(7, 9), 0.75, 4):
        assert_close(compiled(*arguments), function(*arguments))
    assert len(backend.graphs) == 1 and not left()


def test_what_stays_with_pytorch_is_listed_with_its_reason(caplog):
    def function(x, z):
        return (x * 2).sort().values + 1, z * 2

    own, x, z = Backend(), torch.randn(5), torch.randn(3, dtype=torch.complex64)
    with caplog.at_level(logging.INFO, "polysched"):
        assert_close(torch.compile(function, backend=own)(x, z), function(x, z))
    assert str(own).splitlines() == [
        "inference: 2 taken, 2 left to PyTorch",
        "  1 x aten.sort.default: it has no lowering",
        "  1 x aten.mul.Tensor: polysched has no dtype for torch.complex64",
    ]
    assert "aten.sort.default stays with PyTorch" in caplog.text and not backend.graphs


def test_a_region_that_polysched_refuses_is_run_by_pytorch_with_a_warning(caplog):
    x = torch.arange(5, dtype=torch.uint8)
    assert_close(torch.compile(lambda x: x + 300, backend="polysched")(x), x + 300)
    (graph,) = backend.graphs
    assert not graph.taken and "300" in graph.left[0].reason and "it was refused" in caplog.text


def test_writes_in_place_and_aliases_are_as_in_eager():
    def function(x, y):
        x.mul_(2)
        z = (x + y).T.contiguous()
        return z, z[1], x.T, y.clone()

    x, y = torch.randn(3, 4), torch.randn(4)
    other = x.clone()
    found, expected = torch.compile(function, backend="polysched")(x, y), function(other, y)
    assert_close((x, found), (other, expected), check_stride=True)
    assert [one.data_ptr() for one in found[1:3]] == [found[0][1].data_ptr(), x.data_ptr()]
    assert found[3].data_ptr() != y.data_ptr()


def test_a_long_chain_is_cut_and_its_equal_regions_are_compiled_once():
    def chain(x):
        for _ in range(48):
            x = x.sin() + 1
        return x

    x = torch.randn(9)
    assert_close(torch.compile(chain, backend="polysched")(x), chain(x))
    assert len(sources := backend.graphs[0].sources) == 3 and len(set(sources)) == 1


@pytest.mark.parametrize("options", [{"tagret": "sim"}, {"target": "gpu"}])
def test_a_bad_option_is_refused(options):
    with pytest.raises(ps.ArgumentError, match="there is no"):
        Backend()(None, [], options=options)


def test_the_gradient_of_a_maximum_compares_no_value_that_is_computed_again():
    def function(x, w):
        return (x * w + x.sin() * x).amax(1)

    x, w = torch.randn(7, 5, requires_grad=True), torch.randn(5)
    compiled = torch.compile(function, backend="polysched")
    assert_close(*(torch.autograd.grad(f(x, w).sum(), x) for f in (compiled, function)))
    assert ["aten.eq.Tensor" in graph.taken for graph in backend.graphs] == [True, False]
