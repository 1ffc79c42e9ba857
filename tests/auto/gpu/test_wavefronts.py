"""Nests whose dependences run along every axis become diagonals of tiles, and give what the plain loops give."""

import numpy as np
import pytest

import polysched as ps

DEVICE = ps.Device()


def edit_distance(a, b, d):
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            d[i, j] = min(d[i - 1, j] + 1, d[i, j - 1] + 1, d[i - 1, j - 1] + (a[i - 1] != b[j - 1]))


def common_suffixes(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), np.int32)
    for i in range(len(a) - 1, -1, -1):
        for j in range(len(b) - 1, -1, -1):
            if a[i] == b[j]:
                table[i, j] = table[i + 1, j + 1] + 1
            else:
                table[i, j] = max(table[i + 1, j], table[i, j + 1])
    return table


def local_alignment(a, b, scores):
    h = np.zeros((len(a) + 1, len(b) + 1), np.int32)
    e, f = np.zeros_like(h), np.zeros_like(h)
    best = np.int32(0)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            e[i, j] = max(e[i, j - 1] - 1, h[i, j - 1] - 3)
            f[i, j] = max(f[i - 1, j] - 1, h[i - 1, j] - 3)
            here = max(0, h[i - 1, j - 1] + scores[a[i - 1], b[j - 1]], e[i, j], f[i, j])
            h[i, j] = here
            best = max(best, here)
    return h, best


def warping(cost, total):
    for i in range(1, cost.shape[0]):
        total[i, 0] = cost[i, 0] * 2
        for j in range(1, cost.shape[1]):
            total[i, j] = cost[i, j] + min(total[i - 1, j], total[i, j - 1], total[i - 1, j - 1])


def sweep(u):
    for i in range(1, u.shape[0] - 1):
        for j in range(1, u.shape[1] - 1):
            u[i, j] = (u[i - 1, j + 1] + u[i - 1, j] + u[i, j - 1] + u[i, j + 1] + u[i + 1, j - 1]) % 1009


def relax(u, steps):
    for _ in range(steps):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                u[i, j] = (u[i - 1, j] + u[i, j - 1] + u[i, j + 1] + u[i + 1, j]) % 1009


def relax_line(u, steps):
    for _ in range(steps):
        for i in range(2, len(u) - 2):
            u[i] = (u[i - 2] + u[i - 1] + u[i] + u[i + 2]) % 1009


def there_and_back(u, steps):
    for _ in range(steps):
        for i in range(1, u.shape[0]):
            for j in range(1, u.shape[1]):
                u[i, j] = (u[i, j] + u[i - 1, j] + u[i, j - 1]) % 1009
        for i in range(u.shape[0] - 2, -1, -1):
            for j in range(u.shape[1] - 2, -1, -1):
                u[i, j] = (u[i, j] + u[i + 1, j] + u[i, j + 1]) % 1009


def cube(u):
    for i in range(1, u.shape[0]):
        for j in range(1, u.shape[1]):
            for k in range(1, u.shape[2]):
                u[i, j, k] = (u[i - 1, j, k] + u[i, j - 1, k] + u[i, j, k - 1] + u[i - 1, j - 1, k - 1]) % 1009


def batch(u):
    for n in range(u.shape[0]):
        for i in range(1, u.shape[1]):
            for j in range(1, u.shape[2]):
                u[n, i, j] = (u[n, i - 1, j] + u[n, i, j - 1]) % 1009


def triangle(u):
    for i in range(len(u) - 2, -1, -1):
        for j in range(i + 1, len(u)):
            u[i, j] = (u[i + 1, j] + u[i, j - 1] + u[i + 1, j - 1]) % 1009


def every_other(u):
    for i in range(2, u.shape[0], 2):
        for j in range(2, u.shape[1] - 2, 2):
            u[i, j] = (u[i - 2, j + 2] + u[i, j - 2]) % 1009


def numbers(*shape, below=1000, dtype=np.int32):
    return np.random.default_rng(shape).integers(0, below, shape).astype(dtype)


def tables(m, n):
    return numbers(m, below=4), numbers(n, below=4), numbers(m + 1, n + 1, below=9)


def agrees(function, module, *arguments):
    """The count of the run, after comparing its arguments and results with the plain function's."""
    ours, theirs = ([x.copy("K") if isinstance(x, np.ndarray) else x for x in arguments] for _ in range(2))
    traffic, expected = module.traffic(*ours), function(*theirs)
    np.testing.assert_equal((ours, traffic.result), (theirs, expected))
    return traffic


def tiled(function, *arguments):
    schedule = ps.trace(function, *arguments).auto(device=DEVICE)
    assert any(step.name == "stage" for step in schedule.steps), schedule.notes
    assert not [note for note in schedule.notes if any(x in note for x in ("wavefront", "stays in", "pivots"))]
    return schedule


CASES = {
    "edit_distance": (edit_distance, *tables(150, 131)),
    "common_suffixes": (common_suffixes, *tables(70, 131)[:2]),
    "local_alignment": (local_alignment, *tables(70, 131)[:2], numbers(4, 4, below=7) - 3),
    "warping": (warping, numbers(67, 130, dtype=np.float64), numbers(67, 130, dtype=np.float64)),
    "sweep": (sweep, numbers(131, 140)),
    "sweep_by_columns": (sweep, numbers(131, 70).T),
    "relax": (relax, numbers(45, 75), 11),
    "relax_line": (relax_line, numbers(200), 70),
    "there_and_back": (there_and_back, numbers(70, 67), 2),
    "cube": (cube, numbers(11, 35, 70)),
    "batch": (batch, numbers(3, 70, 67)),
    "triangle": (triangle, numbers(140, 140)),
    "every_other": (every_other, numbers(140, 150)),
}


@pytest.mark.parametrize("name", CASES)
def test_a_recurrence_runs_in_staged_tiles(name):
    function, *arguments = CASES[name]
    assert agrees(function, tiled(function, *arguments).compile(target="sim"), *arguments).launches <= 16


def test_one_program_serves_every_size():
    module = tiled(edit_distance, "i32[M]", "i32[N]", "i32[P,Q]").compile(target="sim")
    for m, n in (0, 5), (1, 1), (63, 65), (64, 64), (65, 1), (129, 67):
        assert agrees(edit_distance, module, *tables(m, n)).launches <= -(-m // 64) + -(-n // 64)


def test_descending_loops_serve_every_size():
    module = tiled(common_suffixes, "i32[M]", "i32[N]").compile(target="sim")
    for m, n in (0, 0), (1, 70), (64, 65), (130, 3):
        agrees(common_suffixes, module, *tables(m, n)[:2])


def test_a_time_loop_serves_every_size_and_count():
    module = tiled(relax, "i32[M,N]", "T").compile(target="sim")
    for m, n, steps in (3, 3, 1), (40, 9, 0), (35, 67, 9), (5, 40, 17):
        agrees(relax, module, numbers(m, n), steps)


def test_a_table_is_written_once_and_only_the_halos_are_read():
    arguments = tables(256, 256)
    traffic = agrees(edit_distance, tiled(edit_distance, *arguments).compile(target="sim"), *arguments)
    assert (traffic.launches, traffic.stored_bytes) == (7, 4 * 256 * 256)
    assert traffic.loaded_bytes == 16 * 4 * (65 + 64 + 2 * 64)
    assert 32 * traffic.transactions < 1.5 * traffic.stored_bytes
    # No pitch suits both a diagonal and a column, so each of a tile's two warps stores the left halo in two passes.
    assert traffic.bank_conflicts == 16 * 2


def test_steep_tiles_of_three_axes_stay_in_global_memory():
    def steep(u, steps):
        for _ in range(steps):
            for i in range(2, u.shape[0] - 2):
                for j in range(2, u.shape[1] - 2):
                    u[i, j] = (u[i - 1, j + 2] + u[i, j - 1] + u[i + 2, j - 2] + u[i, j + 2]) % 1009

    schedule = ps.trace(steep, "i32[M,N]", "T").auto(device=DEVICE)
    assert any("slant too steeply" in note for note in schedule.notes)
    assert agrees(steep, schedule.compile(target="sim"), numbers(45, 70), 9).launches < 30


def test_the_steps_replay():
    program = ps.trace(sweep, "i32[M,N]")
    schedule = program.auto(device=DEVICE)
    assert program.replay(schedule.steps.to_json()).compile().source == schedule.compile().source


def test_a_diagonal_that_is_too_shallow_is_refused():
    tiles = ps.trace(sweep, "i32[M,N]").schedule().tile(i=64).skew("j", by="i.point").tile(j=64)
    tiles = tiles.reorder("i.tile", "j.tile", "i.point", "j.point")
    tiles.skew("j.tile", by="i.tile", factor=2).reorder("j.tile", "i.tile").bind({"i.tile": "block.x"})
    with pytest.raises(ps.IllegalSchedule, match="dependence on u"):
        tiles.skew("j.tile", by="i.tile").reorder("j.tile", "i.tile").bind({"i.tile": "block.x"})


def test_a_small_device_gets_small_tiles():
    arguments = tables(40, 50)
    schedule = ps.trace(edit_distance, *arguments).auto(device=ps.Device(shared_bytes=2048))
    assert 0 < schedule.compile().kernels[0].shared_bytes <= 2048
    agrees(edit_distance, schedule.compile(target="sim"), *arguments)


def rows(u):
    for i in range(1, u.shape[0]):
        for j in range(1, u.shape[1]):
            u[i, j] = u[i - 1, j] + u[i - 1, j - 1]


def narrow_sums(u):
    return u.sum(axis=(1, 2))


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (rows, "i32[M,N]"),
        (narrow_sums, "i32[M,N,3]"),
        (sweep, "i32[M,8]"),
        (batch, np.ones((40, 40, 500), np.int32).T),
    ],
)
def test_a_nest_with_better_parallelism_or_hardly_any_is_left_alone(function, argument):
    assert all(step.name != "skew" for step in ps.trace(function, argument).auto(device=DEVICE).steps)


@pytest.mark.parametrize("seed", range(8))
def test_random_offsets(seed):
    random = np.random.default_rng(seed)
    (a, b), (c, d), (e, f) = random.integers(-2, 3, (3, 2)).tolist()
    m, n = random.integers(20, 140, 2).tolist()
    rows, columns = (range(2, k - 2)[:: random.choice([1, -1]).item()] for k in (m, n))

    def recurrence(u):
        for i in range(rows.start, rows.stop, rows.step):
            for j in range(columns.start, columns.stop, columns.step):
                u[i, j] = (u[i - 1, j] + u[i, j - 1] + u[i + a, j + b] + 2 * u[i + c, j + d] - u[i + e, j + f]) % 1009

    agrees(recurrence, tiled(recurrence, numbers(m, n)).compile(target="sim"), numbers(m, n))
