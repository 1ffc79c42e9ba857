"""The programs that the release's files were written for, and how their results are checked.

Saved steps name loops, statements and arrays, and a tuning record holds a fingerprint of its program. So neither the
functions nor their specifications may change: not even the name of a variable.
"""

import re

import numpy as np

import polysched as ps


def bias_relu(x, b):
    return np.maximum(x + b, 0)


def transpose(x):
    return x.T * 2


def softmax(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


def centre(x):
    return x - x.sum(1)[:, None]


def prefix_sums(x):
    return np.cumsum(x)


def layer(x, w, bias):
    return np.maximum(x @ w.T + bias, 0)


def smooth(x):
    t = x[:-1] + x[1:]
    return t[:-1] * t[1:]


def scalar(a):
    return 3 * a + 1


def double(x, y):
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            y[i, j] = 2 * x[i, j]


def pair(x, y, z):
    for i in range(len(x)):
        y[i] = x[i] + 1
    for j in range(len(x)):
        z[j] = x[j] * 2


def blur(x, y):
    t = np.empty_like(x)
    u = np.empty_like(x)
    for h in range(len(x)):
        u[h] = x[h] * 3
    for i in range(len(x)):
        t[i] = u[i] + 1
    for j in range(len(x) - 1):
        y[j] = t[j] * t[j + 1]


def swap_and_subtract(x, a):
    t = np.empty(2, np.float32)
    for i in range(len(x)):
        for k in range(2):
            t[k] = x[i, k]
        for m in range(2):
            x[i, m] = t[1 - m]
    for j in range(len(a) - 1):
        a[j] = a[j + 1] - a[j]


def row_sums(x, y):
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            y[i] += x[i, j]


def short_sums(x, y):
    for i in range(len(x)):
        y[i] = 1
        for k in range(3):
            y[i] += x[i, k]


def running(x, y):
    for i in range(x.shape[0]):
        for j in range(1, x.shape[1]):
            y[i, j] = y[i, j - 1] + x[i, j]


def largest(x):
    best, at = -np.inf, -1
    for j in range(len(x)):
        if x[j] > best:
            best, at = x[j], j
    return at


def substitute(lower, x):
    for i in range(len(x)):
        for j in range(i):
            x[i] -= lower[i, j] * x[j] / 16


def matmul(A, B, C):
    for i in range(A.shape[0]):
        for j in range(B.shape[1]):
            for k in range(A.shape[1]):
                C[i, j] += A[i, k] * B[k, j]


def jacobi(a, b):
    for t in range(5):  # noqa: B007
        b[1:-1, 1:-1] = 0.25 * (a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1])
        a[1:-1, 1:-1] = 0.25 * (b[1:-1, :-2] + b[1:-1, 2:] + b[2:, 1:-1] + b[:-2, 1:-1])


def edit_distance(a, b, d):
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            d[i, j] = min(d[i - 1, j] + 1, d[i, j - 1] + 1, d[i - 1, j - 1] + (a[i - 1] != b[j - 1]))


def shortest_paths(d):
    for k in range(len(d)):
        for i in range(len(d)):
            for j in range(len(d)):
                d[i, j] = min(d[i, j], d[i, k] + d[k, j])


DTYPES = {"f16": np.float16, "f32": np.float32, "f64": np.float64, "i32": np.int32}
TOLERANCES = {"float16": 2e-3, "float32": 1e-4, "float64": 1e-11}


class Case:
    """A function, the specifications that it is traced with, and the values of their symbols in a call."""

    def __init__(self, function, *specifications, positive=False, in_float64=True, **sizes):
        self.function = function
        self.specifications = specifications
        self.positive = positive
        self.in_float64 = in_float64
        self.sizes = sizes

    def trace(self):
        return ps.trace(self.function, *self.specifications)

    def arguments(self):
        """Random and never zero, outputs too. Floats are multiples of 1/64, which float16 and TF32 hold exactly."""
        random = np.random.default_rng(0)
        arrays = []
        for specification in self.specifications:
            dtype, *extents = re.findall(r"\w+", specification)
            shape = [int(self.sizes.get(extent, extent)) for extent in extents]
            values = random.integers(1, 9, shape) if dtype == "i32" else random.integers(1, 129, shape) / 64
            if not self.positive:
                values = values * random.choice([-1, 1], shape)
            arrays.append(np.array(values, DTYPES[dtype]))
        return arrays

    def check(self, compiled):
        """Compare the result and every argument with those of the function itself, run by Python."""
        arguments, references = self.arguments(), self.arguments()
        if self.in_float64:
            references = [array.astype(np.float64) for array in references]
        result, expected = compiled(*arguments), self.function(*references)
        if expected is None:
            assert result is None
        else:
            assert_close(np.asarray(result), expected)
        for argument, reference in zip(arguments, references, strict=True):
            assert_close(argument, reference)


def assert_close(found, expected):
    assert found.shape == np.shape(expected)
    tolerance = TOLERANCES.get(found.dtype.name, 0)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance / 10)


CASES = {
    "bias_relu": Case(bias_relu, "f32[263,1031]", "f32[1031]"),
    "bias_relu_symbolic": Case(bias_relu, "f32[M,N]", "f32[N]", M=37, N=131),
    "blur": Case(blur, "f32[68]", "f32[67]"),
    "centre": Case(centre, "f32[7,61]"),
    "double": Case(double, "f32[13,37]", "f32[13,37]"),
    "double_symbolic": Case(double, "f32[M,N]", "f32[M,N]", M=13, N=37),
    "edit_distance": Case(edit_distance, "i32[67]", "i32[131]", "i32[68,132]"),
    "jacobi": Case(jacobi, "f32[67,131]", "f32[67,131]"),
    "jacobi_symbolic": Case(jacobi, "f32[M,N]", "f32[M,N]", M=37, N=67),
    "largest": Case(largest, "f32[331]"),
    "layer": Case(layer, "f32[67,41]", "f32[35,41]", "f32[35]"),
    # NumPy rounds the product to float16 before it adds the bias.
    "layer_halves": Case(layer, "f16[67,72]", "f16[70,72]", "f16[70]", in_float64=False),
    "layer_large": Case(layer, "f32[263,521]", "f32[131,521]", "f32[131]"),
    "layer_symbolic": Case(layer, "f32[M,K]", "f32[N,K]", "f32[N]", M=67, N=35, K=41),
    "matmul": Case(matmul, "f32[37,19]", "f32[19,35]", "f32[37,35]"),
    "matmul_halves": Case(matmul, "f16[37,40]", "f16[40,24]", "f32[37,24]"),
    "pair": Case(pair, "f32[N]", "f32[N]", "f32[N]", N=37),
    "prefix_sums": Case(prefix_sums, "f32[100003]"),
    "row_sums": Case(row_sums, "f32[5,131]", "f32[5]"),
    "row_sums_symbolic": Case(row_sums, "f32[M,N]", "f32[M]", M=5, N=69),
    "running": Case(running, "f32[5,67]", "f32[5,67]"),
    "scalar": Case(scalar, "f32[]"),
    "short_sums": Case(short_sums, "f32[37,3]", "f32[37]"),
    "shortest_paths": Case(shortest_paths, "f32[19,19]", positive=True),
    "smooth": Case(smooth, "f32[1031]"),
    "softmax": Case(softmax, "f32[13,1031]"),
    "softmax_symbolic": Case(softmax, "f32[M,N]", M=5, N=131),
    "substitute": Case(substitute, "f64[37,37]", "f64[37]"),
    "swap_and_subtract": Case(swap_and_subtract, "f32[37,2]", "f32[67]"),
    "transpose": Case(transpose, "f32[67,131]"),
}
