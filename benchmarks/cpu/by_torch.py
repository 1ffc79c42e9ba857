"""`torch.compile`'s side: the same text over `torch`, or one of these, with PyTorch's own operators where it has them.

Of a time loop only the step is compiled, since Dynamo would write out all of its iterations.
"""

from collections.abc import Collection

import torch
from torch.nn import functional

from benchmarks.cpu.cases import Case
from benchmarks.cpu.contender import Contender, with_namespace
from benchmarks.cpu.programs import BINS
from benchmarks.time_programs import five_points, seven_points

# Recurrences between single elements.
ABSENT = "seidel_2d", "edit_distance", "nussinov"
TIME_LOOPS = "jacobi_2d", "heat_3d", "fdtd_2d", "floyd_warshall"

compiled = torch.compile(dynamic=False)


def contenders(case: Case, written: Collection[int]) -> dict[str, Contender]:
    if case.name in ABSENT:
        return {}
    torch.compiler.reset()  # Or a call would first try the guards of the cases before.
    function = globals().get(case.name) or with_namespace(case.function, torch)
    return {"torch.compile": Contender(function if case.name in TIME_LOOPS else compiled(function), torch.tensor)}


def bias_gelu(x, bias):
    return functional.gelu(x + bias, approximate="tanh")


def transpose_add(x, y):
    return (y + x.T).contiguous()


def nchw_to_nhwc(x):
    return x.permute(0, 2, 3, 1).contiguous()


def softmax(x):
    return torch.softmax(x, -1)


def layer_norm(x, gain, bias):
    return functional.layer_norm(x, gain.shape, gain, bias)


def cumsum(x):
    return torch.cumsum(x, 0)


def histogram(x):
    return torch.histc(x, BINS, 0, 1)


def product_f16(a, b):
    """Its own product of halves is far slower, on a processor that cannot multiply them."""
    return (a.float() @ b.float()).half()


def attention(q, k, v):
    """With four axes it takes the fused kernel."""
    return functional.scaled_dot_product_attention(q[None], k[None], v[None])[0]


def covariance(data, result):
    data -= data.mean(0)
    result[:] = data.T @ data / (len(data) - 1)


def mvt(A, x1, x2, y1, y2):
    x1 += A @ y1
    x2 += y2 @ A


def gemver(alpha, beta, A, u1, v1, u2, v2, w, x, y, z):
    A += torch.outer(u1, v1) + torch.outer(u2, v2)
    x += beta * (y @ A) + z
    w += alpha * (A @ x)


def trisolv(L, b, x):
    return torch.linalg.solve_triangular(L, b[:, None], upper=False)[:, 0]


@compiled
def _sweep(stencil, source, target):
    """`target` is a view of the interior. Given the whole grid, Inductor would write its border too."""
    target.copy_(stencil(source))


def _back_and_forth(stencil, steps, A, B):
    inside = (slice(1, -1),) * A.ndim
    for _ in range(steps):
        _sweep(stencil, A, B[inside])
        _sweep(stencil, B, A[inside])


def jacobi_2d(steps, A, B):
    _back_and_forth(five_points, steps, A, B)


def heat_3d(steps, A, B):
    _back_and_forth(seven_points, steps, A, B)


@compiled
def _advance_fields(ex, ey, hz):
    ey[1:] -= 0.5 * (hz[1:] - hz[:-1])
    ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
    hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])


def fdtd_2d(ex, ey, hz, source):
    for drive in source:
        ey[0] = drive
        _advance_fields(ex, ey, hz)


@compiled
def _relax(distance, column, row):
    distance.copy_(torch.minimum(distance, column[:, None] + row))


def floyd_warshall(distance):
    for k in range(len(distance)):
        _relax(distance, distance[:, k].clone(), distance[k].clone())
