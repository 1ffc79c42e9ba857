"""Functions under Numba's decorators. With Numba installed they are compared with what it computes."""

import functools
import math
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest

import polysched as ps
from polysched.testing import interpret
from tests.support.tracing import sample, state_of

close = functools.partial(np.testing.assert_allclose, rtol=1e-6)


@pytest.fixture
def numba():
    return pytest.importorskip("numba")


def test_what_exposes_a_python_function_is_traced_and_numba_is_not_imported():
    code = """
import sys, numpy as np, polysched as ps
class Dispatcher:
    def __init__(self, function):
        self.py_func = function
    def __call__(self, *args):
        raise AssertionError
prange = type("prange", (), {"__module__": "numba.misc.special"})
float32 = type("Float", (), {"__module__": "numba.core.types.scalars", "name": "float32"})()
twice = Dispatcher(lambda x: 2 * x)
total = Dispatcher(lambda x: sum(twice(x[i]) for i in prange(len(x))).astype(float32))
print(repr(ps.jit(total, target="cpu")(np.arange(3.0))), "numba" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "np.float32(6.0) False\n"


def test_helpers_loops_and_types(numba, target):
    @numba.extending.register_jitable
    def square(v):
        return v * v

    @numba.njit
    def distance(a, b):
        total = 0.0
        for k in range(len(a)):
            total += square(a[k] - b[k])
        return math.sqrt(total)

    @numba.njit(parallel=True)
    def distances(points):
        out = np.zeros((len(points), len(points)), dtype=numba.float32)
        for i in numba.prange(len(points)):
            for j in range(len(points)):
                out[i, j] = numba.float32(distance(points[i], points[j]))
        return out

    jitted = cloudpickle.loads(cloudpickle.dumps(ps.jit(distances, target=target)))
    for count in 40, 3:
        points = sample(count, 3, dtype=float)
        close(jitted(points), np.linalg.norm(points[:, None] - points, axis=2).astype(np.float32), strict=True)


def test_declared_signatures_cast_arguments_and_results(numba):
    @numba.njit(["int32(float64[:], int64)", "float32(float32[:], int64)"])
    def head(x, n):
        return x[:n].sum() * 10

    @numba.njit("f8(f4, i4)")
    def times(a, b):
        return a * b

    def function(x):
        return head(x, 2), head(x.astype(np.float32), n=3), times(x[0], 3.7)

    x = sample(4, dtype=float)
    close(interpret(state_of(function, "f64[N]"), x), function(x))
    with pytest.raises(ps.Unsupported, match="No signature of head"):
        state_of(head, "i32[4]", 2)


def test_vectorize_makes_a_ufunc(numba):
    @numba.vectorize
    def ramp(v, slope):
        if v > 0:
            return v * slope
        return 0

    @numba.vectorize(["int32(int32, int32)", "float32(float32, float32)", "float64(float64, float64)"])
    def larger(a, b):
        return a if a > b else b + 0.5

    def function(x):
        narrow = x.astype(np.float32)
        return ramp(x, x[0]), ramp(x[0, 0], 2), larger(x, 0.25), larger(narrow, 0.25), larger(x.astype(np.int16), 1)

    x = sample(4, 3, dtype=float)
    for found, expected in zip(ps.jit(function, target="cpu")(x), function(x), strict=True):
        close(found, expected, strict=True)


def test_what_would_mean_something_else_is_refused(numba):
    typed = numba.njit(locals={"y": numba.int32})(lambda x: (y := x[0]) + y)
    with pytest.raises(ps.Unsupported, match="`locals=`"):
        state_of(typed, "f64[3]")
    negative = numba.vectorize(lambda v: -v)
    with pytest.raises(ps.Unsupported, match="more than its inputs"):
        state_of(lambda x: negative(x, out=x), "f64[3]")


def test_a_signature_is_chosen_by_rank_and_casts_in_tuples(numba):
    total = numba.njit(["i4(f8[:])", "f8(f8[:, :])"])(lambda x: x.sum() * 10)
    pair = numba.njit("Tuple((i4, f8))(UniTuple(i8, 2))")(lambda p: (p[0] / 2, p[1] / 2))

    def function(x):
        return total(x), total(x[0]), *pair((x[0, 0] * 99, 3.5))

    x = sample(4, 3, dtype=float)
    close(ps.jit(function, target="cpu")(x), function(x))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32, np.uint32, np.uint64])
def test_integer_scalars_are_as_wide_as_numbas(numba, dtype):
    @numba.njit
    def blur(a):
        means, low, total, best, votes = np.zeros_like(a), np.zeros_like(a), 0, 0, 0
        for i in range(1, len(a)):
            means[i] = (a[i] + a[i - 1]) // 2
            low[i] = (a[i] + a[i - 1] - 3 * a[0]) * 77 + (a[i] << 9) + (a[i] * a[i] >> 7)
            total += a[i] & 0xFFFFFFF
            best = max(best, a[i] >> 1)
            votes += (a[i] > 5) + (a[i] > 6) + ((a[i] > 5) & (a[i] > 6))
        return means, low, total, best * 3, votes, a + a, sum(a), -a[0], ~a[1]

    def function(a):
        return *blur(a), a[0] + a[1]

    most = min(np.iinfo(dtype).max, 2**40)
    a = np.random.default_rng(0).integers(most // 2 + 1, most, 9).astype(dtype)
    with np.errstate(over="ignore"):
        np.testing.assert_equal(ps.jit(function, target="cpu")(a), function(a))


class Dispatcher:
    """What polysched knows of one, for where Numba is not installed."""

    def __init__(self, function):
        self.py_func = function

    def __call__(self, *args):
        raise AssertionError


def test_bytes_do_not_wrap_until_they_are_stored():
    @Dispatcher
    def mix(a):
        total = 0
        for value in a:
            total += value
        a[0], a[1] = (a[0] + a[1]) // 2, a[0] + a[1]
        return total

    a = np.array([200, 250], np.uint8)
    assert (ps.jit(mix, target="cpu")(a), a.tolist()) == (450, [225, 194])
