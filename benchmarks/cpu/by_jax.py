"""JAX's side: the same text over `jax.numpy`, or one of these. They return the arguments that the others update."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.cpu.cases import Case
from benchmarks.cpu.contender import Contender, with_namespace
from benchmarks.time_programs import five_points, seven_points

# Recurrences between single elements. XLA would run a whole loop body for each.
ABSENT = "seidel_2d", "nussinov"


def contenders(case: Case, written: Collection[int]) -> dict[str, Contender]:
    """The arguments that are updated are donated, so that XLA may work in place."""
    if case.name in ABSENT:
        return {}
    jax.config.update("jax_enable_x64", True)
    function = globals().get(case.name) or with_namespace(case.function, jnp)
    jitted, host = jax.jit(function, donate_argnums=tuple(written)), jax.devices("cpu")[0]

    def placed(array):
        return jnp.array(array, device=host).block_until_ready()

    return {"JAX": Contender(lambda *arguments: jax.block_until_ready(jitted(*arguments)), placed)}


def nchw_to_nhwc(x):
    return x.transpose(0, 2, 3, 1)


def covariance(data, result):
    centred = data - data.mean(0)
    return centred, centred.T @ centred / (len(data) - 1)


def mvt(A, x1, x2, y1, y2):
    return x1 + A @ y1, x2 + y2 @ A


def gemver(alpha, beta, A, u1, v1, u2, v2, w, x, y, z):
    A = A + jnp.outer(u1, v1) + jnp.outer(u2, v2)
    x = x + beta * (y @ A) + z
    return A, w + alpha * (A @ x), x


def trisolv(L, b, x):
    """By the transpose, which lies as LAPACK wants it."""
    return jax.scipy.linalg.solve_triangular(L.T, b, trans="T")


def _back_and_forth(stencil, steps, A, B):
    inside = (slice(1, -1),) * A.ndim

    def step(_, grids):
        A, B = grids
        B = B.at[inside].set(stencil(A))
        return A.at[inside].set(stencil(B)), B

    return lax.fori_loop(0, steps, step, (A, B))


def jacobi_2d(steps, A, B):
    return _back_and_forth(five_points, steps, A, B)


def heat_3d(steps, A, B):
    return _back_and_forth(seven_points, steps, A, B)


def fdtd_2d(ex, ey, hz, source):
    def step(fields, drive):
        ex, ey, hz = fields
        ey = ey.at[1:].set(ey[1:] - 0.5 * (hz[1:] - hz[:-1])).at[0].set(drive)
        ex = ex.at[:, 1:].set(ex[:, 1:] - 0.5 * (hz[:, 1:] - hz[:, :-1]))
        curl = ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1]
        return (ex, ey, hz.at[:-1, :-1].set(hz[:-1, :-1] - 0.7 * curl)), None

    return lax.scan(step, (ex, ey, hz), source)[0]


def edit_distance(a, b, table):
    """A row at a time: a running minimum takes the place of the dependence on the left neighbour."""
    columns = jnp.arange(len(b) + 1, dtype=table.dtype)

    def next_row(above, given):
        letter, first = given
        row = jnp.append(first, jnp.minimum(above[1:] + 1, above[:-1] + (letter != b)))
        row = lax.cummin(row - columns) + columns
        return row, row

    return table.at[1:].set(lax.scan(next_row, table[0], (a, table[1:, 0]))[1])


def floyd_warshall(distance):
    return lax.fori_loop(0, len(distance), lambda k, d: jnp.minimum(d, d[:, k, None] + d[k]), distance)
