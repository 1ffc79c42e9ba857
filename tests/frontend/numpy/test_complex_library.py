"""NumPy's library and Python's numbers with complex values, on the reference interpreter."""

import cmath
import math

import numpy as np
import pytest

import polysched as ps
from tests.support.tracing import check, sample

Z, X = sample(3, 4, dtype=np.complex64), sample(3, 4)

ARRAYS = [
    lambda z, x: (x * 1j, x.astype(np.int8) + 2j, z * 2.5, z * np.float64(2), z + x.astype(float), (x > 0) * 1j),
    lambda z, x: (z.astype(np.float32), z.astype(np.int16), z.astype(bool), x.astype(complex), np.complex64(x)),
    lambda z, x: (np.zeros(3, complex) + z[0, 0], np.full_like(z, 1 - 2j), np.full(2, 3j), np.eye(2, dtype=complex)),
    lambda z, x: (np.array([1j, x[0, 0], 2]), np.array([[0, -1j], [1j, 0]]) @ z[:2], np.array([z[0, 0], 1], "c16")),
    lambda z, x: (np.linspace(0, z[0, 0], 5), np.linspace(0, 1, 3, dtype=complex), np.arange(4, dtype="c8") * z),
    lambda z, x: (np.angle(z), np.angle(z, deg=True), np.angle(x), np.conj(z), z.conjugate(), x.conj(), np.abs(z)),
    lambda z, x: (np.iscomplexobj(z), np.isrealobj(z), np.iscomplexobj(x), np.iscomplex(z * (x > 0)), np.isreal(x)),
    lambda z, x: (np.where(x > 0, z, 0), np.where(z, 1j, x), np.select([x > 1], [z], 1j), np.clip(z, -1, 1)),
    lambda z, x: (np.isclose(z, z + 1e-7j), np.allclose(z, z.conj()), np.isclose(x, 1j), np.array_equal(z, z)),
    lambda z, x: (np.round(z, 1), z.round(), np.nan_to_num(z / (x > 0), posinf=9, neginf=-9), np.sinc(z)),
    lambda z, x: (z.argmax(), z.argmin(1), z.min(0), z.any(), np.count_nonzero(z), np.trace(z), np.ptp(z)),
    lambda z, x: (np.nansum(z / (x > 0) * 0 + z), np.nanmean(z), np.nanmax(z), np.nanvar(z), z.var(dtype=complex)),
    lambda z, x: (
        np.linalg.norm(z, axis=1),
        np.linalg.norm(z[0], 1),
        np.linalg.norm(z, np.inf),
        np.linalg.norm(z[0], 3),
    ),
    lambda z, x: (np.vecdot(z, z), np.outer(z, z[0]), np.inner(z, z), np.dot(z, 2j), np.kron(z, z), z.conj().T @ z),
    lambda z, x: (np.convolve(z[0], z[1, :2]), np.correlate(z[0], z[1, :3], "full"), np.polyval(z[0], x)),
    lambda z, x: (np.cov(z), np.corrcoef(z), np.average(z, 1, x * x), np.gradient(z), np.trapezoid(z), np.diff(z)),
    lambda z, x: (np.concatenate([z, x]), np.pad(z, 1, constant_values=1j), np.roll(z, 1), np.tril(z), np.diag(z[0])),
    lambda z, x: (
        np.interp(x, np.arange(4) - 1.5, z[0]),
        np.cross(z[:, :3], z[:, 1:]),
        np.linalg.matrix_power(z[:, 1:], 2),
    ),
    lambda z, x: (z[x > 0].mean(), z[x > 0].real.sum(), np.angle(z[x > 0]).max(), z[x > 0].conj().var()),
]

SCALARS = [
    lambda z, x: (
        complex(x[0, 0], x[0, 1]),
        complex(z[0, 0]),
        complex(z[0, 0], z[0, 1]),
        complex(len(x)),
        z[0, 0].item(),
    ),
    lambda z, x: (z[0, 0].real, z[0, 0].conjugate(), abs(z[0, 0]), float(x[0, 0]).imag, x[0, 0].imag, len(x).real),
    lambda z, x: (float(z[0, 0]), int(z[0, 0]), bool(z[0, 0]), math.exp(z[0, 0]), np.complex128(x[0, 0], 2)),
    lambda z, x: (1j * np.float64(x[0, 0]) * z, np.float64(x[0, 0]) * 1j * z, 1j ** len(x), (-1) ** (1j * len(x))),
    lambda z, x: (
        sum(z[0]),
        sum(z, 1j),
        max(z[0]),
        min(z[0, 0], z[0, 1]),
        math.prod(z[0]),
        isinstance(z[0, 0].item(), complex),
    ),
    lambda z, x: [
        f(z[0, 0]) for f in (cmath.sqrt, cmath.exp, cmath.log, cmath.log10, cmath.acos, cmath.atanh, cmath.tan)
    ],
    lambda z, x: (cmath.phase(z[0, 0]), cmath.polar(z[0, 0]), cmath.rect(x[0, 0], x[0, 1]), cmath.log(z[0, 0], 2)),
    lambda z, x: (
        cmath.isnan(z[0, 0]),
        cmath.isclose(z[0, 0], z[0, 0] * 1.001, rel_tol=0.01),
        cmath.isclose(z[0, 0], 1),
    ),
    lambda z, x: (z * cmath.exp(1j * cmath.pi / 3), z * (1 + 2j).conjugate().imag, 2j, z * [1, 1j, -1, -1j]),
]


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("function", ARRAYS + SCALARS, ids=lambda f: f"line{f.__code__.co_firstlineno}")
def test_against_numpy(function):
    check(function, Z, X)


def horner(z, x):
    value, slope = 0, 0.0
    for coefficient in z[0]:
        slope = slope * x[0, 0] + value
        value = value * 1j + coefficient
    return value, slope


def roots(z, x):
    """The root is a float or a complex number, as the data decide."""
    for i in range(len(x)):
        d = float(x[i, 0])
        root = math.sqrt(d) if d > 0 else cmath.sqrt(d)
        z[i, 0], x[i, 1], x[i, 2] = -root / 2, root.imag, abs(root.conjugate() + 1)


def oscillator(z, x):
    phase, turns = 1, [1 + 0j, 1j, -1 + 0j, -1j]
    for i in range(x.shape[1]):
        phase *= cmath.exp(1j * x[0, i]) * turns[int(x[1, i] > 0)]
        z[0, i] = phase
    return phase


def becomes_complex(z, x):
    for _ in range(3):
        x = x * z + 1
    return x


@pytest.mark.parametrize("function", [horner, roots, oscillator, becomes_complex])
def test_a_variable_that_starts_real(function):
    check(function, Z, X)


@pytest.mark.parametrize("start", [0, 0.0, 0j])
@pytest.mark.parametrize("term", [lambda v: v, complex], ids=["numpy", "python"])
def test_a_sum_in_a_loop_is_one_accumulator(start, term):
    def total(z):
        s = start
        for value in z:
            s += term(value)
        return s

    z = sample(100_000, dtype=complex)
    module = ps.trace(total, z).auto(target="sim").compile(target="sim")
    assert "__shfl" in module.source
    np.testing.assert_allclose(module(z), z.sum(), rtol=1e-12)


def store_python_complex(z, x):
    x[0, 0] = complex(z[0, 0])


def add_in_place(z, x):
    x += z


@pytest.mark.parametrize(
    "function",
    [
        store_python_complex,
        add_in_place,
        lambda z, x: z // 2,
        lambda z, x: np.floor(z),
        lambda z, x: np.isposinf(z),
        lambda z, x: complex(z[0, 0]) < 1,
        lambda z, x: math.sqrt(complex(z[0, 0])),
        lambda z, x: round(z[0, 0]),
    ],
)
def test_what_needs_a_real_number_is_refused(function):
    with pytest.raises(TypeError):
        function(Z.copy(), X.copy())
    with pytest.raises(ps.Error, match=r"test_complex_library\.py:\d+"):
        ps.trace(function, Z, X)
