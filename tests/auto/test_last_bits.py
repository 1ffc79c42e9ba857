"""Products, running sums and long sums that threads share differ from NumPy's in their last bits only."""

import math

import ml_dtypes
import numpy as np
import pytest

import polysched as ps
from polysched.passes.step import Step
from polysched.testing.interpreter import interpret

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# Enough for several chunks, and no multiple of anything.
LONG = 36_002


def is_parallel(schedule):
    return any(step.name in ("map_rows", "bind") for step in schedule.steps)


def product(x):
    return x.prod()


def swings(rng, length, dtype):
    """Signed powers of two, whose products are exact. A few throw the product far up or down, or are 0, inf or NaN."""
    limits = ml_dtypes.finfo(dtype)
    x = np.resize([2.0, 0.5], length) * rng.choice([1, -1], length)
    # Near its least, NumPy's product would lose bits. These steps leap over that.
    far = 2.0 ** (limits.maxexp * 3 // 4)
    odd = rng.choice([far, 1 / far, 0, np.inf, np.nan], rng.integers(7), p=[0.45, 0.45, 0.05, 0.04, 0.01])
    start = rng.integers(length // 2 - 40)
    places = start + rng.choice(rng.choice([40, length // 2 - start]), len(odd), replace=False)
    x[2 * places], x[2 * places + 1] = odd, 1
    return x.astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_product_overflows_where_numpys_does_and_nowhere_else(target, dtype):
    schedule = ps.trace(product, np.ones(LONG, dtype)).auto(target)
    assert is_parallel(schedule)
    module, rng = schedule.compile(target), np.random.default_rng(0)
    rising = np.arange(LONG, dtype=dtype)
    inputs = [
        rising,
        rising[::-1].copy(),
        1 / rising,
        *(swings(rng, LONG, dtype) for _ in range(2 if target == "cuda" else 25)),
    ]
    for x in inputs:
        np.testing.assert_array_equal(module(x), x.prod())
    x = rng.lognormal(0, 0.01, LONG).astype(dtype)
    assert module(x) == pytest.approx(float(x.astype(np.longdouble).prod()), rel=500 * float(np.finfo(dtype).eps))


@pytest.mark.parametrize("target", ["sim", "cpu"])
def test_products_along_each_axis(target):
    def products(x):
        return x.prod(1), x.T.prod(0), np.cumprod(x, 1), np.nanprod(x, 1)

    rng = np.random.default_rng(1)
    x = np.stack([swings(rng, 300, np.float32) for _ in range(40)])
    for found, expected in zip(ps.jit(products, target=target)(x), products(x), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_running_product_in_chunks():
    x = swings(np.random.default_rng(2), LONG, np.float32)
    module = ps.trace(np.cumprod, x).auto("sim").compile("sim")
    for seed in range(8):
        x = swings(np.random.default_rng(seed), LONG, np.float32)
        np.testing.assert_array_equal(module(x), np.cumprod(x))


@pytest.mark.parametrize("target", ["sim", "cpu"])
def test_a_product_goes_through_memory_as_numpys_does(target):
    x = np.tile(np.float32([2, 0.5]), (200, 1)).T
    assert ps.jit(product, target=target)(x) == x.prod() == 1


@pytest.mark.parametrize("target", ["sim", "cpu"])
def test_the_factors_of_several_statements_stay_in_order(target):
    def factors(a, b):
        p = np.float32(1e-30)
        for i in range(len(a)):
            p = p * a[i] * a[i]
            p *= b[i]
            p *= b[i]
        return p

    a, b = (np.full(LONG, 2.0**power, np.float32) for power in (70, -70))
    jitted = ps.jit(factors, target=target)
    assert jitted(a, b) == factors(a, b) == np.float32(1e-30)
    assert is_parallel(jitted.schedule(a, b))


def test_products_by_index():
    def scaled(totals, bins, x):
        np.multiply.at(totals, bins, x)

    totals, bins = np.float32([2.0**-100] * 2), np.arange(4000) % 2
    x = np.ones(4000, np.float32)
    x[2000:2004], x[3000:3004] = 2.0**100, 2.0**-100
    jitted = ps.jit(scaled, target="sim")
    jitted(totals, bins, x)
    assert totals.tolist() == [2.0**-100] * 2
    assert "split_reduction" in {step.name for step in jitted.schedule(totals, bins, x).steps}


def in_turn(x, p):
    for j in range(len(x)):
        p[0] *= x[j]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("axis", ["thread.x", "thread.y"])
def test_a_product_that_is_bound_by_hand(axis, dtype):
    x, p = np.resize([2, 0.5], 8192).astype(dtype), np.full(1, 3, dtype)
    cut = ps.trace(in_turn, x, p).schedule().reduce("j").split("j", 32, names=["pass", "lane"])
    cut.bind(lane=axis).compile("sim")(x, p)
    assert p[0] == 3


def by_columns(x, p):
    for j in range(x.shape[1]):
        for i in range(x.shape[0]):
            p[0] *= x[i, j]


def even_columns(rows, columns):
    """Each column multiplies to 1, and each row overflows or becomes 0."""
    return np.tile(np.float32([[2], [0.5]]), (rows // 2, columns))


# Saved by an `auto` that went through memory row by row, whatever the order of the loops.
ROW_BY_ROW = [
    Step("fuse_rows", {"S0": [], "S1": ["i", "j"]}, rows=0),
    Step("split_reduction", "column", 4096),
    Step("distribute", "row", before=["S1_start", "S1_finish"]),
    Step("fuse_rows", {"S0": [], "S1_finish": ["column.chunk#2"]}, rows=0),
    Step("map_rows", "column.chunk", "row#2", block=[1, 4096], step=[1, 4], thread=[1, 256]),
    Step("stage", "p_partial", at="column.chunk*row#2.block", scope="register"),
    Step("map_rows", "row", block=[4, 64], step=[1, 4], thread=[4, 8]),
    Step("stage", "p", at="row.thread", scope="register"),
]


def test_saved_steps_that_interchange_the_loops_of_a_product_replay(target):
    def whole(x):
        p = np.float32(1)
        for j in range(x.shape[1]):
            for i in range(x.shape[0]):
                p *= x[i, j]
        return p

    x = even_columns(300, 500)
    x[7, 7] = -3
    program = ps.trace(whole, x)
    saved = program.schedule().apply(*ROW_BY_ROW).steps.to_json()
    assert program.replay(saved).compile(target)(x) == whole(x) == -6


def test_auto_shares_out_a_product_against_memory_in_the_sources_order():
    x, p = even_columns(300, 500), np.ones(1, np.float32)
    schedule = ps.trace(by_columns, x, p).auto("sim")
    assert is_parallel(schedule)
    module = schedule.compile("sim")
    module(x, p)
    assert p[0] == 1
    x[:, 3], x[:, 4] = 2, 0.5
    module(x, p)
    assert p[0] == np.inf


@pytest.mark.parametrize("target", ["sim", "cpu"])
@pytest.mark.parametrize(
    "then",
    [
        [],
        [Step("split_tail", "i", 7)],
        [Step("split_reduction", "i", 3)],
        [Step("split", "j", 32, names=["pass", "lane"]), Step("bind", {"lane": "thread.x"})],
    ],
    ids=["serial", "tail", "chunks", "threads"],
)
def test_a_product_out_of_order_has_no_overflow_of_its_own(target, then):
    x, p = even_columns(20, 320), np.full(1, 3, np.float32)
    schedule = ps.trace(by_columns, x, p).schedule().reduce("j").reorder("i", "j").apply(*then)
    schedule.compile(target)(x, p)
    assert p[0] == 3


@pytest.mark.parametrize("target", ["sim", "cpu"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_rows_of_products_backwards(target, dtype):
    def down(a, b, p):
        for i in range(len(a)):
            for j in range(len(p)):
                p[j] *= a[i, j]
            for k in range(1, len(p)):
                p[k] *= b[i, k]

    # The source falls and rises again, so backwards it would overflow.
    large = 2.0 ** (np.finfo(dtype).maxexp - 2)
    a = np.repeat([[1 / large], [1], [large]], 5, 1).astype(dtype)
    b = np.float32([[1], [1], [1]]).repeat(5, 1).astype(dtype)
    b[1], a[2, 2], a[1, 3] = -0.5, 0, np.inf
    p, expected = np.full(5, large, dtype), np.full(5, large, dtype)
    down(a, b, expected)
    ps.trace(down, a, b, p).schedule().reduce("i").reverse("i").compile(target)(a, b, p)
    np.testing.assert_array_equal(p, expected)


def test_only_a_declared_product_that_nothing_reads_goes_out_of_order():
    with pytest.raises(ps.IllegalSchedule, match="reverses a dependence on p"):
        ps.trace(in_turn, "f32[14]", "f32[1]").schedule().reverse("j")

    def prefixes(x, y, p):
        for j in range(len(x)):
            p[0] *= x[j]
            y[j] = p[0]

    with pytest.raises(ps.IllegalSchedule, match="reverses a dependence on p"):
        ps.trace(prefixes, "f32[14]", "f32[14]", "f32[1]").schedule().reduce("j").reverse("j")


def test_chunks_take_factors_that_only_some_iterations_have():
    def factors(a, b, p):
        for i in range(len(a)):
            p[1] *= b[i]
            if i < 70:
                p[0] *= a[i]
            if i >= 40:
                p[0] *= b[i]

    rng, program = np.random.default_rng(8), ps.trace(factors, "f32[N]", "f32[N]", "f32[2]")
    module = program.schedule().split_reduction("i", 16).compile("cpu")
    for a, b in ((swings(rng, 120, np.float32), swings(rng, 120, np.float32)) for _ in range(50)):
        found, expected = np.ones(2, np.float32), np.ones(2, np.float32)
        module(a, b, found)
        factors(a, b, expected)
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_product_that_wanders_to_the_ends_of_its_range(dtype):
    """Powers of two that stay exact until they overflow or become 0, in runs that pass a thread's plain doubles."""
    limits, rng = np.finfo(dtype), np.random.default_rng(9)
    chunks = ps.trace(in_turn, np.ones(300, dtype), np.ones(1, dtype)).schedule().split_reduction("j", 70)
    module, ends = chunks.compile("cpu"), set()
    for turn in range(200):
        reach = limits.maxexp // rng.choice([4, 8, 16])
        x = np.ldexp(rng.choice([1, -1], 300), rng.integers(-reach, reach + 1, 300)).astype(dtype)
        found, interpreted, expected = (np.ones(1, dtype) for _ in range(3))
        module(x, found)
        in_turn(x, expected)
        assert found.tobytes() == expected.tobytes()
        if turn < 5:
            interpret(chunks, x, interpreted)
            assert interpreted == expected
        ends.add((bool(np.isinf(expected[0])), bool(expected[0])))
    assert len(ends) == 3


def test_the_interpreter_follows_partial_results():
    rng = np.random.default_rng(3)
    chunks = ps.trace(product, "f32[100]").schedule().split_reduction("out.r0", 7)
    for x in (swings(rng, 100, np.float32) for _ in range(20)):
        np.testing.assert_array_equal(interpret(chunks, x), x.prod())
    x = rng.standard_normal(100)
    assert interpret(ps.trace(np.sum, x).schedule().widen("out.r0"), x) == math.fsum(x)


def weights(rng, shape, dtype):
    """Mostly zeros, and the rest of many magnitudes."""
    return np.where(rng.random(shape) < 0.3, rng.random(shape) ** 12, 0).astype(dtype)


def assert_rises_only_with_its_terms(sums, terms, axis=0):
    steps = np.diff(sums, axis=axis)
    assert (steps >= 0).all()
    assert not steps[np.delete(terms, 0, axis) == 0].any()
    exact = np.cumsum(terms.astype(np.longdouble), axis)
    np.testing.assert_allclose(sums, exact, rtol=2 * np.finfo(sums.dtype).eps)


@pytest.mark.parametrize("target", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_a_distribution_never_falls(target, dtype):
    length = 2 * LONG  # Fewer would stay in one block.
    schedule, rng = ps.trace(np.cumsum, np.ones(length, dtype)).auto(target), np.random.default_rng(4)
    assert "split_reduction" in {step.name for step in schedule.steps}
    module = schedule.compile(target)
    for w in (weights(rng, length, dtype) for _ in range(1 if target == "cuda" else 5)):
        assert_rises_only_with_its_terms(module(w), w)
        assert_rises_only_with_its_terms(-module(-w), w)


@pytest.mark.parametrize(("shape", "axis"), [((9, 1001), 1), ((3000, 64), 0)])
def test_running_sums_along_an_axis_never_fall(shape, axis):
    w = weights(np.random.default_rng(5), shape, "f4")
    assert_rises_only_with_its_terms(ps.jit(lambda w: np.cumsum(w, axis), target="sim")(w), w, axis)


def running(x, y, s):
    for j in range(len(x)):
        s[0] += x[j]
        y[j] = s[0]


@pytest.mark.parametrize(("target", "dtype"), [("sim", "f4"), ("cpu", "f8")])
def test_a_running_sum_that_is_split_by_hand(target, dtype):
    w = weights(np.random.default_rng(6), 1000, dtype)
    y, s = np.empty_like(w), np.zeros(1, dtype)
    ps.trace(running, w, y, s).schedule().split_reduction("j", 16).compile(target)(w, y, s)
    assert_rises_only_with_its_terms(y, w)
    assert s[0] == y[-1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("length", [1000, LONG])
def test_a_running_sum_has_no_overflow_of_its_own(dtype, length):
    large = 2.0 ** (np.finfo(dtype).maxexp - 1)
    x = np.resize(np.array([-large, large, large, -large], dtype), length)
    x = np.roll(np.pad(x[: length // 4 * 4 - 4], (0, 4 + length % 4)), 3)
    np.testing.assert_array_equal(ps.jit(np.cumsum, target="sim")(x), np.cumsum(x))


def error(found, exact):
    return np.max(np.abs(np.asarray(found, np.longdouble) / exact - 1))


@pytest.mark.parametrize("target", ["sim", "cpu"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_without_reassociation_numpys_sums_lose_no_more_than_in_numpy(target, dtype):
    def sums(x):
        return x.mean(), np.linalg.norm(x), x.sum(1), x @ x.T

    x = np.full((8, 20_000), 0.1, dtype)
    found, exact = ps.jit(sums, target=target, reassociate=False)(x), sums(x.astype(np.longdouble))
    for ours, theirs, right in zip(found, sums(x), exact, strict=True):
        assert error(ours, right) <= max(error(theirs, right), 2 * np.finfo(dtype).eps)


@pytest.mark.parametrize("target", ["sim", "cpu"])
def test_without_reassociation_what_goes_in_turn_has_pythons_bits(target):
    def in_order(x, halves):
        total = np.float16(0)
        for half in halves:
            total += half
        return total, x.sum(0), np.cumsum(x, 1), x.prod(1)

    rng = np.random.default_rng(7)
    arguments = rng.lognormal(0, 0.1, (300, 300)).astype("f4"), rng.random(5000).astype("f2")
    found = ps.jit(in_order, target=target, reassociate=False)(*arguments)
    for ours, theirs in zip(found, in_order(*arguments), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("target", ["sim", "cpu"])
def test_a_long_sum_is_accurate_under_a_schedule_by_hand(target):
    x = np.full(1 << 19, 0.1, np.float32)
    plain = ps.trace(np.sum, x).schedule()
    in_a_warp = plain.reduce("out.r0").split("out.r0", 32, names=["pass", "lane"]).bind(lane="thread.x")
    for schedule in [plain, in_a_warp] if target == "sim" else [plain]:
        assert error(schedule.compile(target)(x), float(x[0]) * x.size) < 2e-7


@pytest.mark.parametrize("target", ["sim", "cpu"])
def test_a_product_of_matrices_stays_accurate_when_a_later_call_is_deep(target):
    jitted = ps.jit(lambda a, b: a @ b, target=target)
    for depth in 40, 100_000:
        a, b = np.full((16, depth), 0.1, np.float32), np.full((depth, 24), 0.1, np.float32)
        assert error(jitted(a, b), float(a[0, 0]) ** 2 * depth) < 1e-5


def test_widen_needs_a_sum_that_nothing_reads():
    with pytest.raises(ps.IllegalSchedule, match="needs serial loops that add floats to one element"):
        ps.trace(running, "f32[8]", "f32[8]", "f32[1]").schedule().widen("j")
