"""Complex numbers on every target, against NumPy and Python."""

import cmath
import itertools

import numpy as np
import pytest

import polysched as ps
from polysched.checking.samples import copied_arguments
from polysched.testing import assert_agrees
from tests.support.tracing import assert_same, sample

TARGETS = ["sim", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DTYPES = [np.complex64, np.complex128]
FUNCTIONS = (
    np.sqrt, np.exp, np.exp2, np.log, np.log2, np.log10, np.sin, np.cos, np.tan, np.sinh, np.cosh, np.tanh, np.arcsin,
    np.arccos, np.arctan, np.arcsinh, np.arccosh, np.arctanh, np.sign,
)  # fmt: skip


def run(function, *args, target):
    """What the compiled function gives, and what NumPy does, each followed by the arguments as they are left."""
    ours, theirs = copied_arguments(args), copied_arguments(args)
    with np.errstate(all="ignore"):
        expected = function(*theirs)
    return [ps.jit(function, target=target)(*ours), *ours], [expected, *theirs]


def joined(real, imag, dtype):
    z = np.empty(len(real), dtype)
    z.real, z.imag = real, imag
    return z


def edge_values(dtype):
    """Every pair of some special parts, which lie on the branch cuts and at the ends of the range, and random ones."""
    info = np.finfo(dtype)
    sizes = [0, info.tiny, 1e-9, 0.5, 1, 1 + info.eps, 3, 30, np.log(info.max) + 0.3, 1e10, info.max, np.inf]
    parts = [*(sign * float(size) for size in sizes for sign in (1, -1)), np.nan]
    special = joined(*zip(*itertools.product(parts, repeat=2), strict=True), dtype)
    return np.concatenate([special, sample(99, dtype=dtype), np.exp(1j * sample(20, dtype=float)).astype(dtype)])


def numpy_fuses():
    """Whether NumPy's complex product is fused on this machine. Then that of z and its conjugate is not real."""
    z = sample(64, dtype=complex)
    return bool((z * z.conj()).imag.any())


def arithmetic(a, b):
    return (
        a + b, a - b, -a, a.conj(), a / b, a**-1, a**3, a**-2, np.rint(a), np.maximum(a, b), np.fmin(a, b), a == b,
        a != b, a < b, a >= b, np.isnan(a), np.isinf(a), np.isfinite(a), np.logical_xor(a, b), a.astype(bool),
        a.astype(np.complex64), a * b, a * 2.5, a**2, abs(a),
    )  # fmt: skip


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("target", TARGETS)
def test_arithmetic_has_numpys_bits(target, dtype):
    a = edge_values(dtype)
    (found, *_), (expected, *_) = run(arithmetic, a, np.random.default_rng(0).permutation(a), target=target)
    for number, (ours, theirs) in enumerate(zip(found, expected[: None if numpy_fuses() else -4], strict=False)):
        assert ours.dtype == theirs.dtype
        for part in np.real, np.imag:
            np.testing.assert_array_equal(part(ours), part(theirs), f"result {number}")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("target", TARGETS)
def test_functions_are_within_their_tolerance_and_on_the_right_side_of_each_cut(target, dtype):
    z, info = edge_values(dtype), np.finfo(dtype)
    (found, _), (expected, _) = run(lambda z: [function(z) for function in FUNCTIONS], z, target=target)
    for function, ours, theirs in zip(FUNCTIONS, found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        with np.errstate(all="ignore"):
            size = np.nan_to_num(np.fmax(abs(theirs.real), abs(theirs.imag)), posinf=info.max)
            for a, b in (ours.real, theirs.real), (ours.imag, theirs.imag):
                # Beside a NaN, C leaves the sign of an infinity open.
                a, b = (np.where(np.isnan(theirs), abs(x), x) for x in (a, b))
                right = (a == b) | (np.isnan(a) & np.isnan(b)) | (abs(a - b) <= 16 * info.eps * size + info.tiny)
                assert right.all(), (function.__name__, z[~right], ours[~right], theirs[~right])


def powers(z, w, k):
    return z**w, z**k, z**0.5, z**1.5, z**0, 2**z, np.power(z, 7), np.float_power(z, 2), np.expm1(z), np.log1p(z)


@pytest.mark.parametrize("target", TARGETS)
def test_powers(target):
    z, w = sample(40, dtype=complex), sample(40, dtype=complex, seed=1)
    z[:6], w[::2] = 0, [0, 2, -1, 1j] * 5
    assert_same(*run(powers, z, w, np.arange(-120, 120, 6), target=target))


def sums(z, w, x):
    return (
        z.sum(), z.sum(0), z.mean(1), z.var(), z.std(0, ddof=1), np.linalg.norm(z), np.cumsum(z), z[:, :9].prod(1),
        np.cumprod(z[:, :9], 1), z.max(), np.vdot(z, z), z @ w, x @ w, np.einsum("ij,ji->i", z, w), z[z.real > 0].sum(),
    )  # fmt: skip


@pytest.mark.parametrize("target", TARGETS)
def test_sums_and_products(target):
    dtype = np.complex64 if target == "cpu" else np.complex128
    z, w = sample(33, 70, dtype=dtype) / 8, sample(70, 33, dtype=dtype) / 8
    assert_same(*run(sums, z, w, sample(5, 70), target=target))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("target", ["sim", "cpu"])
def test_a_long_sum_is_as_accurate_as_numpys(target, dtype):
    z = np.full(20_000, 0.1 - 0.7j, dtype)
    schedule = ps.trace(lambda z: z.sum(), z).auto(target=target, reassociate=False)
    assert abs(schedule.compile(target=target)(z) / len(z) - z[0]) < 4 * np.finfo(dtype).eps


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("target", TARGETS)
def test_arrays_that_are_aligned_only_as_their_parts_are(target, dtype):
    def update(z, w):
        w[...] = np.pad(z[1:], ((0, 1), (0, 0))) * z.real + z.T
        return z @ w, z.sum(1)

    real = np.finfo(dtype).dtype
    z, w = (sample(2 * 32 * 32 + 1, dtype=real, seed=seed)[1:].view(dtype).reshape(32, 32) for seed in (0, 1))
    assert z.ctypes.data % z.itemsize
    expected = update(z, theirs := w.copy())
    assert_same([ps.jit(update, target=target)(z, w), w], [expected, theirs])


def products(a, b):
    out = np.empty_like(a)
    for i in range(len(a)):
        out[i] = a[i] * b[i].conjugate() + a[i] * a[i] * abs(b[i].real)
    return out


@pytest.mark.parametrize("target", TARGETS)
def test_a_product_of_numpys_scalars_is_not_fused(target):
    (found, *_), (expected, *_) = run(
        products, sample(99, dtype=complex), sample(99, dtype=complex, seed=1), target=target
    )
    np.testing.assert_array_equal(found, expected)


def escape(xs, ys, shift, limit):
    counts, last = np.zeros((len(xs), len(ys)), np.int32), np.zeros((len(xs), len(ys)), complex)
    for i in range(len(xs)):
        for j in range(len(ys)):
            c, z = complex(xs[i], ys[j]) + shift, 0
            for _ in range(limit):
                z = z * z + c
                if abs(z) > 2:
                    break
                counts[i, j] += 1
            last[i, j] = z / 3j + z.conjugate().imag
    return counts, last


@pytest.mark.parametrize("target", TARGETS)
def test_a_loop_carries_a_python_complex_with_pythons_bits(target):
    compiled, xs, ys = ps.jit(escape, target=target), np.linspace(-2, 0.5, 9), np.linspace(-1, 1, 7)
    for shift in 0.01j, -0.1 + 0.2j:
        for ours, theirs in zip(compiled(xs, ys, shift, 60), escape(xs, ys, shift, 60), strict=True):
            np.testing.assert_array_equal(ours, theirs)


def transform(z, gain):
    out = np.empty_like(z)
    for k in range(len(z)):
        total = 0
        for t in range(len(z)):
            total += z[t] * cmath.exp(-2j * cmath.pi * k * t / len(z))
        out[k] = total * gain
    return out


@pytest.mark.parametrize("target", TARGETS)
def test_a_fourier_transform_in_loops(target):
    assert_same(*run(transform, sample(19, dtype=np.complex64), np.complex64(1 - 2j), target=target))


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda z, a: z[0] + 1 / (a - 1j), "division by zero"),
        (lambda z, a: cmath.log(z[0] - z[0]), "cmath.log"),
        (lambda z, a: cmath.exp(z[0] + 1000), "cmath.exp"),
        (lambda z, a: complex(z[0] - z[0]) ** -a, "zero is raised"),
    ],
)
def test_what_python_raises_for_is_an_error(function, message):
    z = sample(2, dtype=complex)
    with pytest.raises((ArithmeticError, ValueError)):
        function(z, 1j)
    with pytest.raises(ps.DataError, match=message):
        ps.jit(function, target="sim")(z, 1j)


def diffuse(psi, options):
    for _ in range(3):
        psi[1:-1] += options["rate"] * (psi[:-2] - 2 * psi[1:-1] + psi[2:])
    return np.vdot(psi, psi), psi.cumsum().real


@pytest.mark.parametrize("fastmath", [False, True])
def test_one_module_serves_every_size_and_every_complex_scalar(fastmath):
    schedule = ps.trace(diffuse, "c64[N]", {"rate": 0.1j}).auto(target="sim", fastmath=fastmath)
    module = schedule.compile(target="sim")
    for size, rate in (0, 0.1j), (1, 0.2j), (37, 0.1 - 0.1j):
        z = sample(size, dtype=np.complex64)
        assert_same(module(z.copy(), {"rate": rate}), diffuse(z, {"rate": rate}))


def test_a_check_sees_a_wrong_imaginary_part():
    schedule = ps.trace(lambda z, a: (z * a).sum(1), "c64[5,N]", "c64").auto(target="sim")
    assert_agrees(schedule)
    assert_agrees(schedule, lambda z, a: z.sum(1) * a)
    with pytest.raises(AssertionError, match="expected"):
        assert_agrees(schedule, lambda z, a: z.sum(1) * a + 1e-2j)


def test_a_product_of_matrices_is_tiled_on_both_targets():
    program = ps.trace(lambda a, b: a @ b, "c64[2048,2048]", "c64[2048,2048]")
    assert {"pack", "pipeline"} <= {step.name for step in program.auto(target="sim").steps}
    assert "stays in registers" in program.auto(target="cpu").compile(target="cpu").source
