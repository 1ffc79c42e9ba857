"""Products, and their schedules on the tensor cores."""

import numpy as np

import polysched as ps


def matmul(A, B, C):
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            for k in range(A.shape[1]):
                C[i, j] += A[i, k] * B[k, j]


def tiled(function, *arguments, tile=(32, 16), device=None):
    schedule = ps.trace(function, *arguments).schedule(device=device)
    return schedule.tile(i=tile[0], j=tile[1]).bind({"i.tile": "block.y", "j.tile": "block.x"})


def tensorized(function, *arguments, tile=(32, 16), device=None, **options):
    return tiled(function, *arguments, tile=tile, device=device).tensorize("i.point", "j.point", "k", **options)


def integers(dtype, *shape, order="C"):
    """Small and never zero, so that every sum is exact in float32 and every term shows in it."""
    values = np.random.default_rng(shape).choice([-4, -3, -2, -1, 1, 2, 3, 4], shape)
    return values.astype(dtype, order=order)


def exact(a):
    return np.asarray(a, np.float64)


def check_product(module, a, b):
    """Returns the traffic of `c += a @ b`."""
    c = integers(np.float32, len(a), b.shape[1])
    expected = exact(c) + exact(a) @ exact(b)
    traffic = module.traffic(a, b, c)
    np.testing.assert_array_equal(c, expected)
    return traffic
