"""Each operator that is taken gives eager PyTorch's dtypes, strides, values and gradients."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from polysched.interop.pytorch import backend
from polysched.interop.pytorch.spellings import SPELLINGS


def unary(x):
    names = "abs exp exp2 expm1 log log2 log10 log1p sqrt reciprocal floor ceil trunc sin cos tan sinh cosh tanh"
    return [getattr(torch, name)(x) for name in f"{names} asin acos atan rsqrt erf sigmoid relu neg".split()]


def binary(x, y):
    scaled = torch.add(x, y, alpha=2), torch.sub(x, y, alpha=3), 2 - x, x / y, x**2.5, 2**x, y**y
    bounded = x.clamp(-0.5, 0.5), x.clamp(max=y), x.clamp_min(0.1), x.maximum(y), x.minimum(y)
    return *scaled, *bounded, x.atan2(y), x.masked_fill(x < y, -torch.inf)


def logic(x, y):
    a, b = x > y, x <= 0
    flags = x == y, x != 0, x >= y, a & b, a | b, a ^ b, ~a, a + b, a.logical_xor(x), x.logical_not()
    return *flags, x.isnan(), x.isinf(), a.any(), a.all(1), a.sum(0), torch.where(a, x, 0.5), x.bool()


def promotion(n, x, h):
    wide = x.double().sum()
    return n * 0.5, n / n, n + x, n.sqrt(), n.sum(), x * wide, h * 1e-6 * 1e6, h + x, n > 2.5, h > 0.1, x.int(), n & 6


def reductions(x):
    some = x.sum((0, 2), keepdim=True), x.mean(-1), x.var(1), x.amax((0, 1)), x.min(), x.cumsum(1)
    return *some, x.sum().sum(0), x.sum(()), *torch.var_mean(x, 0)


def shapes(x):
    y = x * 2
    views = y.permute(2, 0, 1), y[1], y[:, 1::2, -3:], y[:, None].expand(3, -1, 2, -1, -1), y[:1].squeeze(), y[0].t()
    joined = torch.cat([y, x], 1), torch.stack([y, x], -1), y.flip(0, 2), y.tril(), y.triu(1)
    return [one + 1 for one in (*views, y.reshape(4, -1), y[:, :1].squeeze((0, 1)), *joined)]


def factories(x):
    return torch.arange(1, 9, 2) + x, torch.zeros_like(x), x.new_ones(2, 4) * x, torch.full((4,), True), torch.arange(3)


def products(a, b):
    nan = torch.full((3,), torch.nan)
    return (
        a @ b,
        a @ b[:, 0],
        a[0] @ a[1],
        torch.addmm(nan, a, b, beta=0, alpha=2),
        a.expand(2, 3, 4) @ b.expand(2, 4, 3),
    )


def activations(x):
    names = "gelu silu elu leaky_relu hardtanh softplus relu sigmoid"
    return sum(getattr(functional, name)(x) for name in names.split()) + functional.gelu(x, approximate="tanh")


def rows(x, weight):
    return functional.mse_loss(functional.rms_norm(x, (5,), weight).log_softmax(-1)[1:, ::2], x[:2, :3]) + x[0, 1]


def further(x, y):
    quotients = x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x.div(y, rounding_mode="floor")
    odd = (x / (x > 0)).nan_to_num(), x.sign(), x.round(), x.erfc(), x.asinh(), x.hypot(y), x.copysign(y), x.fmax(y)
    return *quotients, *odd, x.lerp(y, 0.3), x.addcdiv(x, y), *x.max(1), x.argmin(), x.prod(0), x.std(1), x.norm(dim=0)


def integers(n):
    return n // 3, n % 3, n.div(3, rounding_mode="trunc"), n.fmod(3), n**2, n.sign(), n.any(()), n.count_nonzero()


def rearranged(x):
    y = x.sin().select_scatter(x[0], 0, 1).slice_scatter(x[:, :2], 1, 1, None, 2)
    gated, gate = y.chunk(2, -1)
    padded = functional.pad(y, (2, -1, 0, 1), value=0.5)
    return torch.cat([(gated * gate).flatten(), padded.flatten(), y.roll((1, -2), (0, 1)).repeat(1, 2).flatten()])


def norms(x, weight):
    batch = functional.batch_norm(x, None, None, weight, training=True)
    return functional.hardswish(functional.group_norm(batch, 2, weight)) + x.logsumexp(1, True)


def floats(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


CASES = {
    "unary": lambda: (unary, torch.rand(7) * 0.9 + 0.05),
    "binary": lambda: (binary, floats(3, 4).abs() - 0.3, torch.rand(4) + 0.1),
    "logic": lambda: (logic, torch.tensor([[0, 1, torch.nan], [-torch.inf, 2, -1]]), torch.tensor([0.0, 2, -3])),
    "float16": lambda: (promotion, torch.arange(1, 6, dtype=torch.int32), floats(5) * 9, floats(5, dtype=torch.half)),
    "bfloat16": lambda: (promotion, torch.arange(1, 3), floats(2), torch.tensor([0.1, 3], dtype=torch.bfloat16)),
    "reductions": lambda: (reductions, floats(2, 3, 4)),
    "shapes": lambda: (shapes, floats(2, 3, 4)),
    "factories": lambda: (factories, floats(4)),
    "products": lambda: (products, floats(3, 4), floats(3, 4).T),
    "empty": lambda: (lambda x, w: ((x @ w).relu(), x.sum(0), x.T @ x), floats(0, 3), floats(3, 2)),
    "activations": lambda: (activations, floats(3, 5, dtype=torch.float64, grad=True)),
    "further": lambda: (further, floats(3, 4) * 3, torch.tensor([0.7, -1.5, 2, -0.3])),
    "integers": lambda: (integers, torch.arange(-7, 8, dtype=torch.int16)),
    "rearranged": lambda: (rearranged, floats(3, 4, grad=True)),
    "norms": lambda: (
        norms,
        floats(3, 4, 5, dtype=torch.float64, grad=True),
        floats(4, dtype=torch.float64, grad=True),
    ),
    "rows": lambda: (rows, floats(3, 5, grad=True), floats(5, grad=True)),
}


@pytest.mark.parametrize("case", CASES)
def test_operators_agree(case):
    function, *arguments = CASES[case]()
    found, expected = torch.compile(function, backend="polysched", fullgraph=True)(*arguments), function(*arguments)
    assert_close(found, expected, equal_nan=True, check_stride=True)
    if arguments[0].requires_grad:
        assert_close(*(torch.autograd.grad(one.sin().sum(), arguments) for one in (found, expected)))
    assert backend.graphs and [one for graph in backend.graphs for one in graph.left] == []


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda n: 2**n, "positive constant"),
        (lambda n: torch.addmm(n, n, n, alpha=2.5), "scales integers"),
        (lambda n: n[1:].select_scatter(n[0], 0, 0).as_strided((4,), (1,)), "storage"),
    ],
)
def test_what_numpy_would_do_in_another_way_stays_with_pytorch(function, reason):
    n = torch.tensor([[1, -2, 3], [0, 4, -1], [5, 2, 2]])
    assert_close(torch.compile(function, backend="polysched")(n), function(n))
    assert reason in str(backend)


def test_every_spelling_is_of_a_real_operator():
    for name in SPELLINGS:
        namespace, packet, overload = name.split(".")
        assert overload in getattr(getattr(torch.ops, namespace), packet).overloads()


def cancelling(x, y):
    z = x * 0.3
    with_numbers = (x + 0.1) * y / 3 - x, 0.1 - x, (x * 300) * (y * 300), x % 0.3, x * torch.arange(2040, 2077)
    return z - z.amin(1, keepdim=True), x * x - y * y, (x * 99).div(y, rounding_mode="trunc"), *with_numbers


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_each_operator_rounds_as_in_eager(dtype):
    x, y = floats(9, 37, dtype=dtype), floats(9, 37, dtype=dtype)
    assert_close(torch.compile(cancelling, backend="polysched")(x, y), cancelling(x, y), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_linear_layer_of_halves_rounds_after_its_bias(dtype):
    x, weight, bias = (torch.tensor(one, dtype=dtype) for one in ([[2048, 1]] * 2, [[1, 1]] * 2, [-2048] * 2))
    found = torch.compile(functional.linear, backend="polysched")(x, weight, bias)
    assert found.tolist() == functional.linear(x, weight, bias).tolist() == [[1, 1]] * 2


def test_fastmath_is_an_option():
    square_over = torch.compile(lambda x: x * x - 1, backend="polysched", options={"fastmath": True})
    assert square_over(torch.tensor([1 + 2.0**-30], dtype=torch.float64)).item() == 2.0**-29 + 2.0**-60
