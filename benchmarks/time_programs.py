"""Time loops and recurrences, as their users write them. Each updates its arguments."""

import numpy as np

# The fourth-order second difference: the centre's weight over both axes, then those at distances 1 and 2.
CENTRE, NEAR, FAR = -5.0, 4 / 3, -1 / 12


def five_points(u):
    return 0.2 * (u[1:-1, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] + u[2:, 1:-1] + u[:-2, 1:-1])


def jacobi2d(a, b, sweeps):
    for _ in range(sweeps // 2):
        b[1:-1, 1:-1] = five_points(a)
        a[1:-1, 1:-1] = five_points(b)


def seven_points(u):
    m = slice(1, -1)
    around = u[2:, m, m] + u[:-2, m, m] + u[m, 2:, m] + u[m, :-2, m] + u[m, m, 2:] + u[m, m, :-2]
    return 0.25 * u[m, m, m] + 0.125 * around


def heat3d(a, b, sweeps):
    for _ in range(sweeps // 2):
        b[1:-1, 1:-1, 1:-1] = seven_points(a)
        a[1:-1, 1:-1, 1:-1] = seven_points(b)


def fdtd2d(ex, ey, hz, steps):
    """Two electric fields and a magnetic one, on a staggered grid."""
    for _ in range(steps):
        ey[1:] -= 0.5 * (hz[1:] - hz[:-1])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])


def next_pressure(earlier, now, velocity):
    """`velocity` is the square of the distance that sound goes in a step, in cells."""
    m = slice(2, -2)
    near = now[1:-3, m] + now[3:-1, m] + now[m, 1:-3] + now[m, 3:-1]
    far = now[:-4, m] + now[4:, m] + now[m, :-4] + now[m, 4:]
    return 2 * now[m, m] - earlier[m, m] + velocity[m, m] * (CENTRE * now[m, m] + NEAR * near + FAR * far)


def acoustic2d(earlier, now, velocity, steps):
    for _ in range(steps):
        earlier[2:-2, 2:-2] = next_pressure(earlier, now, velocity)
        earlier, now = now, earlier


def edit_distance(a, b, table):
    """The table's first row and column are given."""
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            replaced = table[i - 1, j - 1] + (a[i - 1] != b[j - 1])
            table[i, j] = min(table[i - 1, j] + 1, table[i, j - 1] + 1, replaced)


def floyd_by_loops(distance):
    for k in range(len(distance)):
        for i in range(len(distance)):
            for j in range(len(distance)):
                distance[i, j] = min(distance[i, j], distance[i, k] + distance[k, j])


def floyd_by_slices(distance):
    for k in range(len(distance)):
        np.minimum(distance, distance[:, k, None] + distance[k], out=distance)
