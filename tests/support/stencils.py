"""Stencil programs as people write them, and random ones."""

import linecache

import numpy as np

from tests.support.reductions import values


def jacobi(a, b, steps):
    for t in range(steps):  # noqa: B007
        b[1:-1, 1:-1] = 0.2 * (a[1:-1, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1])
        a[1:-1, 1:-1] = 0.2 * (b[1:-1, 1:-1] + b[1:-1, :-2] + b[1:-1, 2:] + b[2:, 1:-1] + b[:-2, 1:-1])


def heat(a, b, steps):
    def sweep(u, m=slice(1, -1)):
        around = u[2:, m, m] + u[:-2, m, m] + u[m, 2:, m] + u[m, :-2, m] + u[m, m, 2:] + u[m, m, :-2]
        return 0.25 * u[m, m, m] + 0.125 * around

    for t in range(steps):  # noqa: B007
        b[1:-1, 1:-1, 1:-1] = sweep(a)
        a[1:-1, 1:-1, 1:-1] = sweep(b)


def swapped(a, b, steps):
    for _ in range(steps):
        b[1:-1] = 0.3 * a[:-2] + 0.7 * a[2:]
        a, b = b, a
    return a


def rebound(u, steps):
    for _ in range(steps):
        new = u.copy()
        new[1:-1] = u[1:-1] + 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2])
        u = new
    return u


def in_place(a, steps):
    for _ in range(steps):
        a[1:-1, 1:-1] = 0.25 * (a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1])
        a[0, :] = a[1, :]
        a[:, -1] = a[:, -2]


def fdtd(ex, ey, hz, source):
    for t in range(source.shape[0]):
        ey[0, :] = source[t]
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])


def wave(u, previous, speed, steps):
    for _ in range(steps):
        curvature = u[:-4, 2:-2] + u[4:, 2:-2] + u[2:-2, :-4] + u[2:-2, 4:] - 4 * u[2:-2, 2:-2]
        previous[2:-2, 2:-2] = 2 * u[2:-2, 2:-2] - previous[2:-2, 2:-2] + speed[2:-2, 2:-2] ** 2 * curvature
        u, previous = previous, u


def harris(g):
    def box(u):
        rows = u[:-2] + u[1:-1] + u[2:]
        return rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]

    across, down = g[:, 2:] - g[:, :-2], g[2:] - g[:-2]
    gx = across[:-2] + 2 * across[1:-1] + across[2:]
    gy = down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
    xx, yy, xy = box(gx * gx), box(gy * gy), box(gx * gy)
    return xx * yy - xy * xy - 0.04 * (xx + yy) * (xx + yy)


def defined(source):
    """The function `f` of a generated source."""
    name = f"<generated {len(linecache.cache)}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), namespace := {"np": np})
    return namespace["f"]


def random_stencil(rng):
    """A time loop over integer fields, with its arguments. Sums wrap, so any wrong cell shows to the end."""
    rank = rng.choice([1, 2, 2, 2, 3])
    shape = [rng.randint(9, 20 if rank == 3 else 50) for _ in range(rank - 1)] + [
        rng.randint(1100 if rank == 1 else 130, 1300 if rank == 1 else 280)
    ]
    fields, reach = "abc"[: rng.randint(1, 3)], 1 if rank == 3 else rng.randint(1, 3)
    lines = []
    for _ in range(rng.randint(1, 3)):
        margins = [(rng.randint(0, reach), rng.randint(0, reach)) for _ in shape]

        def part(name, offsets, margins=margins):
            slices = (f"{lo + d}:{d - hi or None}" for (lo, hi), d in zip(margins, offsets, strict=True))
            return f"{name}[{', '.join(slices)}]"

        terms = [
            f"{rng.randint(1, 9)} * {part(rng.choice([*fields, 'k']), [rng.randint(-lo, hi) for lo, hi in margins])}"
            for _ in range(rng.randint(2, 4))
        ]
        lines.append(f"{part(rng.choice(fields), [0] * rank)} {rng.choice(['=', '=', '+='])} {' + '.join(terms)} + t")
        if rng.random() < 0.3:
            field, lead = rng.choice(fields), ":, " * rng.randrange(rank)
            lines.append(rng.choice([f"{field}[{lead}0] = {field}[{lead}1]", f"{field}[{lead}-1] = t"]))
    if len(fields) > 1 and rng.random() < 0.3:
        lines.append("a, b = b, a")
    body = "".join(f"        {line}\n" for line in lines)
    function = defined(f"def f({', '.join(fields)}, k):\n    for t in range({rng.randint(2, 11)}):\n{body}")
    return function, [values(*shape, dtype="i4", seed=n) for n in range(len(fields) + 1)]
