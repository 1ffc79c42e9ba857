"""Attention, convolutions, pooling and indexing give eager PyTorch's results and gradients, with nothing left to it."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing import assert_close

import polysched as ps
from polysched.interop.pytorch import Backend, backend
from polysched.interop.pytorch.operators import convolutions

aten = torch.ops.aten
attend = functional.scaled_dot_product_attention


def floats(*shape, dtype=torch.float64):
    return torch.randn(shape).to(dtype).requires_grad_()


def outcome(function, arguments):
    result = function(*arguments)
    results = result if isinstance(result, tuple) else (result,)
    varying = [y for y in results if y.requires_grad]
    weights = [torch.arange(y.numel()).cos().view(y.shape).to(y) for y in varying]
    inputs = [x for x in arguments if x.requires_grad]
    return results, torch.autograd.grad(varying, inputs, weights) if inputs else ()


def check(function, *arguments, target="cpu", **tolerances):
    compiled = torch.compile(function, backend="polysched", fullgraph=True, options={"target": target})
    found, expected = outcome(compiled, arguments), outcome(function, arguments)
    assert_close(found, expected, equal_nan=True, **tolerances)
    assert backend.graphs and [one for graph in backend.graphs for one in graph.left] == []


def hiding(rows, columns):
    """A mask that hides all of the second row."""
    return (torch.rand(rows, columns) < 0.7).index_fill(0, torch.tensor(1), False)


def test_causal_attention_with_grouped_heads_is_one_region():
    q, k, v = floats(2, 5, 4, 3), floats(2, 2, 7, 3), floats(2, 2, 7, 3)
    check(lambda q, k, v: attend(q.transpose(1, 2), k, v, is_causal=True, scale=0.7, enable_gqa=True), q, k, v)
    assert [len(graph.sources) for graph in backend.graphs] == [1, 1]


def test_masked_attention_gives_zeros_for_a_row_that_sees_nothing():
    check(attend, floats(1, 2, 5, 3), floats(1, 2, 7, 3), floats(1, 2, 7, 3), hiding(5, 7))


def test_one_query_of_halves_for_each_head_of_a_group():
    halves = (floats(2, *shape, 8, dtype=torch.bfloat16).detach() for shape in ((6, 1), (2, 5), (2, 5)))
    check(lambda *operands: attend(*operands, enable_gqa=True), *halves, hiding(2, 5)[:1], atol=2e-2, rtol=2e-2)


def flash(gradient, q, k, v, bias):
    out, log_sum, *rest, seed, offset, _ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)
    saved = out, log_sum, *rest, 0.0, True, seed, offset
    return out, *aten._scaled_dot_product_flash_attention_backward(gradient, q, k, v, *saved)


def efficient(gradient, q, k, v, bias):
    saved = aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, 0.0, True)
    options = 0.0, [True] * 4, True
    return saved[0], *aten._scaled_dot_product_efficient_attention_backward(gradient, q, k, v, bias, *saved, *options)


def cudnn(gradient, q, k, v, bias):
    out, log_sum, *rest, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(q, k, v, bias, True, 0.0, True)
    saved = out, log_sum, seed, offset, bias, *rest, 0.0, True
    return out, *aten._scaled_dot_product_cudnn_attention_backward(gradient, q, k, v, *saved)


@pytest.mark.parametrize("form", [flash, efficient, cudnn])
def test_the_forms_that_attention_has_on_cuda(form):
    """PyTorch cannot run them on the host, but it can lay out their results."""
    operands = [floats(1, 2, *shape, dtype=torch.float32) for shape in ((5, 4), (7, 4), (7, 4), (5, 7))]
    q, k, v, bias = operands
    is_seen = torch.ones(5, 7, dtype=torch.bool).tril(2 if form is flash else 0)
    out = (q @ k.mT / 2 + bias * (form is not flash)).masked_fill(~is_seen, -torch.inf).softmax(-1) @ v
    gradient, own = torch.randn_like(out), Backend()
    expected = out, *torch.autograd.grad(out, operands, gradient)
    arguments = [gradient, *(x.detach() for x in operands)]
    found = own._compile("inference", {}, make_fx(form, tracing_mode="fake")(*arguments), arguments)(arguments)
    assert_close(tuple(found), expected[: 4 + (form is efficient)])
    assert str(own) == "inference: 2 taken, 0 left to PyTorch"


def test_attention_with_dropout_stays_with_pytorch():
    graph = make_fx(lambda q: aten._scaled_dot_product_flash_attention(q, q, q, 0.5)[0], tracing_mode="fake")
    own = Backend()
    own._compile("inference", {}, graph(torch.ones(1, 1, 2, 8)), [])
    assert "random generator" in str(own)


# The function, the shapes of the input and the weights, and the options.
CONVOLUTIONS = {
    "plain": (functional.conv2d, (2, 3, 5, 6), (4, 3, 3, 2), {"padding": (1, 2), "dilation": (1, 2)}),
    "strided": (functional.conv2d, (2, 4, 8, 5), (6, 2, 3, 3), {"stride": (2, 3), "padding": 1, "groups": 2}),
    "depthwise": (functional.conv1d, (2, 3, 9), (3, 1, 2), {"padding": 3, "groups": 3}),
    "volume": (functional.conv3d, (1, 2, 3, 4, 5), (3, 2, 2, 1, 3), {"padding": (0, 0, 1)}),
    "transposed": (
        functional.conv_transpose2d,
        (2, 4, 3, 4),
        (4, 3, 3, 2),
        {"stride": (2, 1), "padding": (1, 0), "output_padding": 1, "dilation": (1, 2), "groups": 2},
    ),
}


@pytest.mark.parametrize(("case", "target"), [*((case, "cpu") for case in CONVOLUTIONS), ("strided", "sim")])
def test_convolutions(case, target):
    function, images, weights, options = CONVOLUTIONS[case]
    x, weight = floats(*images), floats(*weights)
    bias = floats(function(x, weight, **options).shape[1])
    check(lambda *operands: function(*operands, **options), x, weight, bias, target=target)


def test_a_grouped_convolution_beside_its_gradients_has_several_nests_reshaped():
    options = (1, 1), (0, 0), (1, 1), False, (0, 0), 2

    def both(operators, x, weight, bias, gradient):
        result = operators.convolution(x, weight, bias, *options)
        return result, *operators.convolution_backward(gradient, x, weight, (4,), *options, (True,) * 3)

    operands = [torch.randn(shape).double() for shape in ((2, 2, 3, 1), (4, 1, 1, 1), (4,), (2, 4, 3, 1))]
    assert_close(ps.jit(both, target="sim")(convolutions, *operands), both(aten, *operands))


def with_ties():
    x = torch.randint(3, (2, 7, 6)).double()
    x[0, :3, :3], x[1, 2, 2:4] = -torch.inf, torch.nan
    return x.requires_grad_()


POOLING = {
    "max": lambda x: functional.max_pool2d(x, (3, 2), 2, 1, (1, 2), ceil_mode=True, return_indices=True),
    "adaptive max": lambda x: functional.adaptive_max_pool2d(x, (3, 4), return_indices=True),
    "mean": lambda x: functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "mean of a volume": lambda x: functional.avg_pool3d(x[None], (2, 3, 3), (1, 3, 2), (0, 1, 1), ceil_mode=True),
    "adaptive mean": lambda x: functional.adaptive_avg_pool2d(x, (3, 8)),
}


@pytest.mark.parametrize("case", POOLING)
def test_pooling(case):
    check(POOLING[case], with_ties())


def test_a_window_of_padding_alone_has_eagers_index():
    def pool(x):
        return functional.max_pool2d(x, 2, 1, 1, (1, 3), return_indices=True)

    x = torch.randn(2, 3, 2)
    assert_close(torch.compile(pool, backend="polysched")(x), pool(x))


def gathers(x, i):
    table = functional.embedding(i, x, padding_idx=1, scale_grad_by_freq=True)
    return table, x.gather(0, i), x.index_select(1, i[0]), x[-i, 1:], x[None][:, i[1], i[0]]


def scatters(x, i):
    order, rows = torch.arange(2, -1, -1), x[:3].sin()
    stored = x.scatter(1, order[None], rows[:1, :3]), x.scatter(0, i, 0.5), x.index_copy(0, order, rows)
    added = x.scatter_add(0, i, rows[:2, :3]), x.index_add(0, i[0], rows, alpha=2), x.index_put((i[0],), rows, True)
    return *stored, *added, x.index_fill(1, -i[1], 3), x.index_put((order, i[1]), rows[0, 0])


def folds(x, i):
    kinds = ("amax", False), ("amin", True), ("prod", False), ("mean", False), ("mean", True)
    return tuple(x.scatter_reduce(0, i, x.cos(), kind, include_self=own) for kind, own in kinds)


@pytest.mark.parametrize("function", [gathers, scatters, folds])
def test_indexing(function):
    check(function, floats(5, 4).requires_grad_(function is not folds), torch.tensor([[3, 1, 3], [0, 1, 2]]))


def test_cross_entropy():
    def losses(x, target, weight):
        return (
            functional.cross_entropy(x, target, weight, ignore_index=-7),
            functional.cross_entropy(x[..., 0], target[:, 0], ignore_index=-7, reduction="none"),
            functional.cross_entropy(x[..., 1], target[:, 1], weight, reduction="sum", label_smoothing=0.1),
            functional.cross_entropy(x[0, :, 0], target[0, 0]),
        )

    check(losses, floats(3, 5, 2), torch.tensor([[4, 0], [-7, 2], [1, 2]]), torch.rand(5).double())


def test_a_loss_over_a_selection_that_turns_out_empty():
    def loss(x, target, is_chosen):
        return functional.cross_entropy(x[is_chosen], target[is_chosen], reduction="sum")

    arguments = floats(3, 4), torch.tensor([0, 3, 1]), torch.zeros(3, dtype=torch.bool)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        found = outcome(torch.compile(loss, backend="polysched", fullgraph=True), arguments)
    assert_close(found, outcome(loss, arguments))
    assert "aten.nll_loss_forward.default" in backend.graphs[0].taken


def test_pooling_to_nothing_stays_with_pytorch():
    found = torch.compile(lambda x: functional.adaptive_max_pool2d(x, (0, 2)), backend="polysched")(torch.ones(1, 3, 3))
    assert found.shape == (1, 0, 2)
    assert [one.reason for one in backend.graphs[0].left] == ["a tensor is empty"]


@pytest.mark.parametrize(
    ("function", "wrong"),
    [
        (lambda x, i: functional.embedding(i, x), -1),
        (lambda x, i: x.gather(0, i[None]), -1),
        (lambda x, i: x[i], 3),
        (lambda x, i: x.index_add(0, i, x), -1),
        (functional.cross_entropy, -1),
    ],
)
def test_an_index_out_of_range_raises_what_eager_does(function, wrong):
    x, compiled = torch.randn(3, 3), torch.compile(function, backend="polysched")
    with pytest.raises((IndexError, RuntimeError)) as eager:
        function(x, torch.tensor([0, wrong, 1]))
    with pytest.raises(eager.type) as ours:
        compiled(x, torch.tensor([0, wrong, 1]))
    assert str(ours.value) == str(eager.value)
    assert_close(compiled(x, torch.tensor([0, 2, 1])), function(x, torch.tensor([0, 2, 1])))
    assert not backend.graphs[0].left
