"""Each operation rounds as NumPy's does, so a value that is read twice is one value. Only sums fuse their products."""

import pickle
import re

import ml_dtypes
import numpy as np
import pytest

import polysched as ps
from polysched.runtime.cuda.nvrtc import compile_source
from tests.support.machines import python
from tests.support.toolchains import with_nvrtc
from tests.support.values import mismatches

FLOATS = np.float16, ml_dtypes.bfloat16, np.float32, np.float64


def noise(*shape, dtype=np.float64, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_same_bits(function, arguments, target, **options):
    theirs, ours = ([np.copy(x) if isinstance(x, np.ndarray) else x for x in arguments] for _ in range(2))
    with np.errstate(all="ignore"):
        expected = function(*theirs)
    found = ps.jit(function, target=target, **options)(*ours)
    for a, b in zip((*(found or ()), *ours), (*(expected or ()), *theirs), strict=True):
        assert not mismatches(np.ravel(a), np.ravel(b), exact=True, signed_zeros=False).any()


def gaps(x, y, scale):
    z = x * scale
    squares = x * x
    return np.sqrt(z - z.min(1, keepdims=True)), np.sqrt(squares - y * y), z - x * scale, (x + y) * y - x / y


@pytest.mark.parametrize("dtype", FLOATS)
def test_nearly_equal_terms_cancel_as_in_numpy(dtype, target):
    x, y = noise(5, 37, dtype=dtype), noise(5, 37, dtype=dtype, seed=1)
    y[::2] = x[::2]
    assert_same_bits(gaps, (x, y, dtype(0.3)), target)


def test_a_softmax_of_large_logits_is_finite(target):
    def softmax(x, scale):
        z = x * scale
        e = np.exp(z - z.max())
        return e / e.sum()

    x = noise(500, dtype=np.float32)
    assert ps.jit(softmax, target=target)(x, 1e9).tolist() == softmax(x, 1e9).tolist()


def test_halves_overflow_and_lose_bits_where_numpys_do(target):
    def lossy(x):
        return x * x / x, (x + 4096) - 4096, np.where(x > 1, x * x, x + x) - x

    assert_same_bits(lossy, (np.float16([0.3, 1.7, 300, -3e-4, 6e-8, np.inf, np.nan, 255.9]),), target)


def axpy(x, y, a):
    y += a * x
    y -= a * x


def leapfrog(x, v, dt):
    for _ in range(5):
        v -= dt * x
        x += dt * v


def running_totals(x, y, a):
    total = 0.0
    for i in range(len(x)):
        total += a * x[i]
        y[i] -= a * total * x[i]


def smooth(x, y, a):
    for _ in range(6):
        y[1:-1] = a * x[:-2] + a * x[2:] - x[1:-1]
        x[1:-1] += a * y[1:-1]


@pytest.mark.parametrize("function", [axpy, leapfrog, smooth])
def test_an_update_that_is_no_sum_has_numpys_bits(function, target):
    assert_same_bits(function, (noise(70), noise(70, seed=1), 0.1), target)


def total_of_squares(x, y):
    total = 0.0
    for i in range(len(x)):
        total += x[i] * y[i]
    return (total,)


def test_without_reassociate_a_loop_has_pythons_bits(target):
    assert_same_bits(total_of_squares, (noise(99), noise(99, seed=1)), target, reassociate=False)
    assert_same_bits(running_totals, (noise(99), noise(99, seed=1), 0.1), target, reassociate=False)


@pytest.mark.parametrize("scan", [np.multiply.accumulate, lambda w, axis: -np.logaddexp.accumulate(90 * w, axis)])
def test_a_running_fold_that_only_falls_does_not_rise(scan, target):
    random = np.random.default_rng(0)
    w = 1 - random.random((8, 500)) * 0.3 * (random.random((8, 500)) < 0.1)
    assert (np.diff(ps.jit(lambda w: scan(w, 1), target=target)(w)) <= 0).all()


def test_a_term_is_rounded_before_it_is_summed(target):
    x = noise(300)
    assert ps.jit(lambda x, y: (x * x - y * y).sum(), target=target)(x, x.copy()) == 0


def eliminate(a):
    for i in range(len(a)):
        for j in range(len(a)):
            for k in range(min(i, j)):
                a[i, j] -= a[i, k] * a[k, j]


def two_terms(a):
    out = np.zeros_like(a[0])
    for i in range(len(a)):
        for j in range(len(a)):
            out[i] += a[i, j] * a[j, i]
            out[i] -= a[i, j] * a[i, j]
    return out


@pytest.mark.parametrize("function", [lambda a: a @ a, lambda a: (a**2).sum(1), eliminate, two_terms])
@pytest.mark.parametrize("where", ["cpu", "sim"])
def test_sums_fuse_their_products(function, where):
    source = ps.trace(function, "f32[64,64]").auto(where).compile(where).source
    body = source.rpartition("// namespace ps")[2]
    assert "ps::fma(" in body and "ps::times(" not in body


def test_a_fused_sum_has_the_same_bits_on_the_simulator_as_on_the_targets(target):
    # The second product is 1 - 2**-60, which rounds to 1.
    x, y = np.array([1, 1 + 2.0**-30]), np.array([-1, 1 - 2.0**-30])
    module = ps.trace(total_of_squares, "f64[N]", "f64[N]").schedule().compile(target)
    assert module(x, y) == (-(2.0**-60),)
    assert ps.trace(total_of_squares, x, y).schedule(reassociate=False).compile(target)(x, y) == (0,)


UNARY = (
    np.exp, np.exp2, np.expm1, np.log, np.log2, np.log10, np.log1p, np.sin, np.cos, np.tan, np.arcsin, np.arccos,
    np.arctan, np.sinh, np.cosh, np.tanh, np.arcsinh, np.arctanh, np.cbrt,
)  # fmt: skip
BINARY = np.power, np.arctan2, np.hypot, np.logaddexp


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_math_function_has_the_same_bits_at_any_position(dtype):
    def everything(x):
        return [f(x) for f in UNARY] + [f(x, x + 1) for f in BINARY] + [np.arccosh(x + 1)]

    module = ps.trace(everything, f"f{np.dtype(dtype).itemsize * 8}[N]").schedule().compile("cpu")
    x = np.random.default_rng(0).random(31 * 20).astype(dtype)
    whole = module(x)
    for length in 1, 4, 31:
        pieces = [module(x[start : start + length].copy()) for start in range(0, len(x), length)]
        assert np.array_equal(np.concatenate(pieces, axis=1), whole)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_logarithms_and_roots_of_whole_powers_are_whole(dtype, target):
    n = np.arange(11 if dtype == np.float32 else 23, dtype=dtype)
    found = ps.jit(lambda a, b: (np.log10(a), np.cbrt(b)), target=target)(np.cumprod(n * 0 + 10) / 10, -(n * n * n))
    assert found[0][:-1].tolist() == n[:-1].tolist() and found[1].tolist() == (-n).tolist()


def test_any_byte_but_zero_is_true(target):
    def uses(mask, other, x):
        return mask.sum(), mask.astype(np.uint8), mask == other, ~mask, mask & other, mask * x, mask.argmax()

    mask, other = (np.random.default_rng(n).choice(np.uint8([0, 1, 2, 255]), 2051).view(bool) for n in range(2))
    found, expected = ps.jit(uses, target=target)(mask, other, noise(2051)), uses(mask != 0, other != 0, noise(2051))
    for ours, theirs in zip(found, expected, strict=True):
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()


def residue(x, y):
    return x * x - y


def test_fastmath_fuses_and_keeps_halves_in_float32(target):
    x = np.array([1 + 2.0**-30])
    assert ps.jit(residue, target=target)(x, x * x) == 0
    assert ps.jit(residue, target=target, fastmath=True)(x, x * x) == 2.0**-60
    assert ps.jit(lambda x: x * x / x, target=target, fastmath=True)(np.float16([300])) == 300


def test_a_schedule_keeps_its_numerics_until_compile_is_told_otherwise():
    program, x = ps.trace(residue, "f64[N]", "f64[N]"), np.array([1 + 2.0**-30])
    fast = program.auto("cpu", fastmath=True)
    assert fast != program.auto("cpu")
    for copy in fast, pickle.loads(pickle.dumps(fast)), program.replay(fast.steps.to_json()):
        assert copy == fast
        assert copy.compile("cpu")(x, x * x) == 2.0**-60
    assert fast.compile("cpu", fastmath=False)(x, x * x) == 0
    assert program.auto("cpu").compile("cpu", fastmath=True)(x, x * x) == 2.0**-60
    with pytest.raises(ps.ArgumentError, match="fastmath"):
        ps.jit(residue, fastmath="yes")


@pytest.mark.parametrize("where", ["cpu", "sim"])
def test_compile_may_change_fastmath_under_the_steps_of_a_fold(where):
    x = np.tile(np.float32([2, 0.5]), 40000)
    program = ps.trace(lambda x: (x.prod(), np.cumsum(x)[-1]), x)
    assert program.auto(where, fastmath=True).compile(where, fastmath=False)(x) == (1, 100000)
    assert program.auto(where).compile(where, fastmath=True)(x * 0 + 1) == (1, 80000)


OPEN_TO_FUSING = re.compile(r"\b(?:mul|fma\.rn)\.f(?:16|32|64)\b")


@pytest.mark.parametrize("dtype", ["f16", "f32", "f64"])
def test_exported_source_leaves_nothing_to_fuse_under_the_default_options(dtype):
    def ptx(fastmath):
        program = ps.trace(lambda x, y: x * y + x**3 - np.deg2rad(y), f"{dtype}[64]", f"{dtype}[64]")
        return with_nvrtc(program.auto(fastmath=fastmath).compile("cuda").source.rpartition("namespace ps\n")[2])

    assert OPEN_TO_FUSING.search(ptx(True).decode())
    assert not OPEN_TO_FUSING.search(ptx(False).decode())


def test_the_last_product_of_a_math_function_does_not_fuse():
    pytest.importorskip("cuda.bindings.nvrtc")
    source = ps.trace(lambda x, y: np.exp(x) + y, "f32[64]", "f32[64]").auto().compile("cuda").source
    assert not re.search(r"\b(?:mul|add)\.f32", compile_source(source, 80).ptx)


@pytest.mark.mock
@pytest.mark.parametrize("architecture", [75, 80])
def test_bfloat16_rounds_alike_on_gpus_without_its_instructions(architecture):
    code = (
        "from tests.whole_programs.test_rounding import *; bf16 = ml_dtypes.bfloat16;"
        "assert_same_bits(gaps, (noise(5, 37, dtype=bf16), noise(5, 37, dtype=bf16, seed=1), bf16(0.3)), 'cuda')"
    )
    done = python("-c", code, MOCK_ARCHITECTURE=str(architecture))
    assert done.returncode == 0, done.stderr


def test_a_difference_and_a_sum_in_neighbouring_lanes_do_not_fuse(target):
    def rotate(p, q):
        turned = np.empty_like(p)
        for i in range(len(p)):
            turned[i, 0] = p[i, 0] * q[i, 0] - p[i, 1] * q[i, 1]
            turned[i, 1] = p[i, 0] * q[i, 1] + p[i, 1] * q[i, 0]
        return (turned,)

    assert_same_bits(rotate, (noise(99, 2), noise(99, 2, seed=1)), target)


def test_quotients_of_halves_are_correctly_rounded(target):
    """Among them are zeros, infinities, NaN, and subnormal quotients that lie halfway between two halves."""
    bits = np.concatenate([np.arange(8), [0x3C00, 0x4000, 0x4600, 0x7BFF, 0x7C00, 0x7E00], np.arange(9, 1 << 15, 1237)])
    halves = np.concatenate([bits, bits | 0x8000]).astype(np.uint16).view(np.float16)
    assert_same_bits(lambda a, b: (a[:, None] / b,), (halves, halves.copy()), target)
