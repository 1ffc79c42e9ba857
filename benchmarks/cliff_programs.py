"""Programs that a plain mapping leaves far from their floor, as their users write them."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# The nine velocities of a lattice, and their weights.
EX, EY = (0, 1, 0, -1, 0, 1, -1, -1, 1), (0, 0, 1, 0, -1, 1, 1, -1, -1)
WEIGHTS = (4 / 9, 1 / 9, 1 / 9, 1 / 9, 1 / 9, 1 / 36, 1 / 36, 1 / 36, 1 / 36)


def histogram(image):
    return np.bincount(image.ravel(), minlength=256)


def scatter_add(out, index, values):
    np.add.at(out, index, values)


def spmv_coo(x, rows, columns, values):
    y = np.zeros_like(x)
    np.add.at(y, rows, values * x[columns])
    return y


def permute(x, order):
    y = np.empty_like(x)
    y[order] = x
    return y


def ema(x, alpha):
    y = np.empty_like(x)
    y[0] = x[0]
    for t in range(1, len(x)):
        y[t] = alpha * x[t] + (1 - alpha) * y[t - 1]
    return y


def viterbi(transition, emission):
    score = emission[:, 0].copy()
    back = np.zeros(emission.shape, np.int32)
    for t in range(1, emission.shape[1]):
        paths = score[:, :, None] + transition
        back[:, t] = paths.argmax(axis=1)
        score = paths.max(axis=1) + emission[:, t]
    return score, back


def cholesky_numpy(a):
    for k in range(len(a)):
        a[k, k] = np.sqrt(a[k, k])
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k + 1 :, k])


def lu_numpy(a):
    for k in range(len(a) - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])


def triangular_solve(low, b):
    x = np.empty_like(b)
    for i in range(len(b)):
        x[i] = (b[i] - low[i, :i] @ x[:i]) / low[i, i]
    return x


def nbody(position, mass):
    d = position[None, :, :] - position[:, None, :]
    r2 = (d * d).sum(axis=2) + 1e-4
    return (d * (mass[None, :] * r2**-1.5)[:, :, None]).sum(axis=1)


def nbody_loops(p, m, a):
    for i in range(len(p)):
        ax = ay = az = np.float32(0)
        for j in range(len(p)):
            dx, dy, dz = p[j, 0] - p[i, 0], p[j, 1] - p[i, 1], p[j, 2] - p[i, 2]
            inverse = 1 / np.sqrt(dx * dx + dy * dy + dz * dz + 1e-4)
            s = m[j] * inverse * inverse * inverse
            ax += dx * s
            ay += dy * s
            az += dz * s
        a[i, 0], a[i, 1], a[i, 2] = ax, ay, az


def max_pool(x):
    p = np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)), constant_values=-np.inf)
    return sliding_window_view(p, (3, 3), axis=(2, 3))[:, :, ::2, ::2].max(axis=(-1, -2))


def lbm_d2q9(f, steps):
    for _ in range(steps):
        rho = f.sum(axis=0)
        ux = (f[1] - f[3] + f[5] - f[6] - f[7] + f[8]) / rho
        uy = (f[2] - f[4] + f[5] + f[6] - f[7] - f[8]) / rho
        for i, ex, ey, w in zip(tuple(range(9)), EX, EY, WEIGHTS, strict=True):
            eu = ex * ux + ey * uy
            equilibrium = w * rho * (1 + 3 * eu + 4.5 * eu**2 - 1.5 * (ux**2 + uy**2))
            f[i] = np.roll(f[i] + 1.2 * (equilibrium - f[i]), (ex, ey), axis=(1, 0))


def life(board, steps):
    for _ in range(steps):
        n = sum(np.roll(board, (i, j), axis=(0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j)
        board = ((n == 3) | ((board == 1) & (n == 2))).astype(np.uint8)
    return board


def jacobi_converge(u, f, steps):
    for _ in range(steps):
        new = u.copy()
        new[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - f[1:-1, 1:-1])
        change = np.abs(new - u).max()
        u = new
        if change < 1e-6:
            break
    return u


def neumann(p, b, sweeps):
    for _ in range(sweeps):
        q = p.copy()
        p[1:-1, 1:-1] = (q[2:, 1:-1] + q[:-2, 1:-1] + q[1:-1, 2:] + q[1:-1, :-2]) / 4 - b[1:-1, 1:-1]
        p[:, -1] = p[:, -2]
        p[0] = p[1]
        p[:, 0] = p[:, 1]
        p[-1] = 0


def leapfrog(x, v, energy):
    for t in range(len(energy)):
        d = x[:, None] - x
        v += (d / (d * d + 0.1) ** 1.5).sum(1) * 0.01
        x += v * 0.01
        energy[t] = np.sum(np.abs(x[:, None] - x))
