"""Programs whose loops data ends, each with arguments for which Python's own run ends too."""

import itertools
from types import SimpleNamespace

import numpy as np


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def collatz(starts):
    lengths = np.zeros_like(starts)
    for i in range(len(starts)):
        n = starts[i]
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            lengths[i] += 1
    return lengths


def newton(a):
    roots = np.empty_like(a)
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            x = a[i, j]
            while True:
                better = (x + a[i, j] / x) / 2
                if abs(better - x) < 1e-9:
                    break
                x = better
            roots[i, j] = better
    return roots


def bisect(table, values):
    places = np.zeros(len(values), np.int64)
    for i, value in enumerate(values):
        low, high = 0, len(table)
        while low < high:
            middle = (low + high) // 2
            if table[middle] < value:
                low = middle + 1
            else:
                high = middle
        places[i] = low
    return places


def roots_of(parent):
    roots = np.empty_like(parent)
    for i in range(len(parent)):
        node = i
        while parent[node] != node:
            node = parent[node]
        roots[i] = node
    return roots


def only_where_positive(x):
    halvings = np.zeros(len(x), np.int32)
    for i in range(len(x)):
        if x[i] > 0:  # For the others the loop would never end.
            v = x[i]
            while v < 100:
                v *= 2
                halvings[i] += 1
    return halvings


def relax(u, tolerance):
    change, steps = np.inf, 0
    while change > tolerance:
        old = u.copy()
        u[1:-1, 1:-1] = (old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2]) / 4
        change = np.abs(u - old).max()
        steps += 1
    return steps


def relax_by_swapping(u, tolerance):
    new, change = u.copy(), 1.0
    while change > tolerance:
        new[1:-1] = (u[2:] + u[:-2]) / 2
        change = np.abs(new - u).max()
        u, new = new, u
    return u * 1


def conjugate_gradients(a, b):
    x = np.zeros_like(b)
    r = b - a @ x
    p, old = r.copy(), r @ r
    for count in range(100):  # noqa: B007
        ap = a @ p
        alpha = old / (p @ ap)
        x += alpha * p
        r -= alpha * ap
        new = r @ r
        if np.sqrt(new) < 1e-6:
            break
        p = r + new / old * p
        old = new
    return x, count


def power_method(a):
    v = np.ones(len(a))
    while True:
        w = a @ v
        w /= np.linalg.norm(w)
        if np.abs(w - v).max() < 1e-4:
            return w
        v = w


def insertion_sort(x):
    for i in range(1, len(x)):
        key, j = x[i], i - 1
        while j >= 0 and x[j] > key:
            x[j + 1] = x[j]
            j -= 1
        x[j + 1] = key


def first_above(x, limit):
    for i in range(len(x)):
        if x[i] > limit:
            return i
    return -1


def gcds(a, b):
    out = np.empty_like(a)
    for i in range(len(a)):
        x, y = a[i], b[i]
        while y:
            x, y = y, x % y
        out[i] = x
    return out


def primes_below(n):
    found, candidate = 0, 2
    while candidate < n[0]:
        divisor = 2
        while divisor * divisor <= candidate:
            if candidate % divisor == 0:
                break
            divisor += 1
        else:
            found += 1
        candidate += 1
    return found


def march(u, end):
    t = 0.0
    while t < end:
        dt = min(0.1 / np.abs(u).max(), end - t)
        u[1:] -= dt * (u[1:] - u[:-1])
        t += dt
    return t


def sparse_by_loops(starts, columns, values, x):
    y = np.zeros(len(starts) - 1)
    for i in range(len(y)):
        for k in range(starts[i], starts[i + 1]):
            y[i] += values[k] * x[columns[k]]
    return y


def sparse_by_slices(starts, columns, values, x):
    y = np.empty(len(starts) - 1)
    for i in range(len(y)):
        weights = np.exp(values[starts[i] : starts[i + 1]])
        y[i] = weights @ x[columns[starts[i] : starts[i + 1]]] / (1 + weights.sum())
    return y


def ranks(starts, columns, values, x):
    rank, error = np.ones(len(x)), 1.0
    while error > 1e-3:
        new = np.full(len(x), 0.1)
        for i in range(len(x)):
            for k in range(starts[i], starts[i + 1]):
                new[i] += rank[columns[k]] / 400
        error, rank = np.abs(new - rank).sum(), new
    return rank


def stopped_in_ragged_rows(starts, columns, values, x):
    for i in range(len(x)):
        for k in range(starts[i], starts[i + 1]):
            if values[k] > 1.5:
                break
            while x[i] < 3:
                x[i] += 1 + abs(values[k])


def relax_each(rows):
    for row in rows:
        while row.max() > 1:
            row[1:] = (row[1:] + row[:-1]) / 3
            row[0] /= 2


def repeat(u, times):
    for _ in range(times[0]):
        u[1:] += u[:-1] / 8


def furthest(jumps):
    reach = 1
    for j in range(len(jumps)):
        if j < reach:
            reach = max(reach, j + jumps[j] + 1)
    return reach


def doubled_until_large(x, count):
    for j in range(count[0]):
        if x[j] > 1:
            break
        x[j] *= 2


def from_both_ends(x):
    window = SimpleNamespace(end=len(x))
    i = 0
    while i < window.end:
        window.end -= 1
        x[i] += x[window.end]
        i += 1
    return i


def swaps(x, jobs):
    done = 0
    while jobs[done] >= 0:
        x[jobs[done]], x[0] = x[0], x[jobs[done]]
        done += 1
    return done


def first_in_each_row(starts, columns, values, x):
    for i in range(len(x)):
        for k in range(starts[i], starts[i + 1]):
            if columns[k] >= i:
                break
        else:
            continue
        x[i] = values[k]


def last_steps(x):
    for i in range(len(x)):
        steps = 0
        while x[i] > 0.1:
            step = x[i] / 2
            x[i] -= step
            steps += 1
        if steps:
            x[i] = step


def sum_of_a_run(x):
    i, total = 0, 0.0
    while i < len(x) and (value := x[i]) < 2:
        total += value
        i += 1
    else:
        total = -total
    while (half := total / 2) > 1:
        total = half
    return i, value, total, half


def first_matches(a):
    row = next(i for i in range(len(a)) if a[i, 0] > 0.5)
    return row, next((v for line in a for v in line if v > 1), -1.0), next((v for v in a[0] if v > 99), -1.0)


def solved_where_positive(a, b):
    free = b > 0
    b[free] = np.linalg.solve(a[np.ix_(free, free)], b[free])


def decay(x):
    for k in itertools.count(1, 2):
        x *= 0.7
        if x.max() < 0.1:
            return k


def rises_to_the_end(x):
    return all(x[i] < x[i + 1] for i in range(len(x)))


def sparse(lengths):
    """A square matrix with rows of these lengths, and a vector."""
    starts = np.cumsum([0, *lengths])
    columns = np.random.default_rng(0).integers(0, len(lengths), starts[-1])
    return starts, columns, noise(starts[-1]), noise(len(lengths), seed=1)


def _definite(n):
    a = noise(n, n)
    return a @ a.T + n * np.eye(n)


CASES = {
    collatz: lambda: (np.arange(1, 28),),
    newton: lambda: (np.abs(noise(5, 7)) + 0.1,),
    bisect: lambda: (np.sort(noise(50)), noise(33, seed=1)),
    roots_of: lambda: (np.arange(40) // 3,),
    only_where_positive: lambda: (noise(40),),
    relax: lambda: (noise(7, 8), 1e-2),
    relax_by_swapping: lambda: (noise(9), 1e-2),
    conjugate_gradients: lambda: (_definite(6), noise(6, seed=1)),
    power_method: lambda: (_definite(5),),
    insertion_sort: lambda: (noise(30),),
    first_above: lambda: (noise(50), 1.2),
    gcds: lambda: (np.arange(30, 70), np.arange(40) * 3),
    primes_below: lambda: (np.array([40]),),
    march: lambda: (noise(20), 0.5),
    sparse_by_loops: lambda: sparse([0, 31, 32, 33, 1, 0, 97]),
    sparse_by_slices: lambda: sparse([3, 0, 1, 9, 2, 0]),
    ranks: lambda: sparse([4, 0, 40, 7, 1]),
    stopped_in_ragged_rows: lambda: sparse([3, 0, 9, 1]),
    relax_each: lambda: (noise(4, 40) * 3,),
    furthest: lambda: (np.array([2, 0, 3, 0, 1, 0, 5, 1]),),
    doubled_until_large: lambda: (np.array([0.5, 0.25, 3, 0.5, 0.75]), np.array([4])),
    from_both_ends: lambda: (noise(301),),
    swaps: lambda: (np.zeros(0), np.array([-1])),
    first_in_each_row: lambda: sparse([0, 3, 0, 9, 1, 0, 2]),
    last_steps: lambda: (noise(300),),
    sum_of_a_run: lambda: (noise(300) - 1,),
    first_matches: lambda: (noise(300, 3),),
    solved_where_positive: lambda: (_definite(6), noise(6, seed=1)),
    decay: lambda: (noise(9),),
    rises_to_the_end: lambda: (noise(300),),
    repeat: lambda: (noise(1500), np.array([3])),
}
