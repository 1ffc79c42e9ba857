"""Chains of folds in one pass give what NumPy gives, also for rows that are infinite, NaN or huge."""

import numpy as np
import pytest

import polysched as ps
from polysched.analysis.chains import repairs
from polysched.analysis.chains.prospects import prospects
from polysched.auto.chains import fuse_chain, prepared
from polysched.auto.plan import Plan
from polysched.testing import interpret

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def softmax(s):
    e = np.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def centred(x):
    return x - x.mean(1, keepdims=True)


def shifted(x):
    return x - x.max(1, keepdims=True)


def moments(x, y):
    d = centred(x)
    return (d**2).sum(1), (d**4).sum(1)


def cross_entropy(x, y):
    z = shifted(x)
    return (np.abs(y) * (np.log(np.exp(z).sum(1, keepdims=True)) - z)).sum(1)


def entropy(x, y):
    z = shifted(x)
    total = np.exp(z).sum(1, keepdims=True)
    return -(np.exp(z) / total * (z - np.log(total))).sum(1)


def guarded_partition(x, y):
    m = x.max(1, keepdims=True)
    return np.exp(x - np.where(np.isfinite(m), m, 0)).sum(1)


def scaled_norm(x, y):
    m = np.abs(x).max(1)
    return m * np.sqrt(((x / m[:, None]) ** 2).sum(1))


def chosen_partition(x, y):
    chosen = y > 0
    m = np.where(chosen, x, -np.inf).max(1, keepdims=True)
    return np.where(chosen, np.exp(x - m), 0).sum(1)


OF_ROWS = {
    "variance": lambda x, y: x.var(1),
    "nanvar": lambda x, y: np.nanvar(x, axis=1),
    "another centre": lambda x, y: ((x + x.mean(1, keepdims=True)) ** 2).sum(1),
    "covariance": lambda x, y: (centred(x) * centred(y)).sum(1),
    "soft minimum": lambda x, y: np.exp((x.min(1, keepdims=True) - x) / 0.7).sum(1),
    "weighted mean": lambda x, y: (softmax(x) * y).sum(1),
    "argmin": lambda x, y: x.argmin(1),
    "argmax of columns": lambda x, y: x.argmax(0),
    "ties": lambda x, y: (x == x.max(1, keepdims=True)).sum(1),
    **{f.__name__: f for f in (moments, cross_entropy, entropy, guarded_partition, scaled_norm, chosen_partition)},
}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def harsh_rows():
    x, y = normal(16, 19), normal(16, 19, seed=1)
    x[0], x[1, :10], x[2, 7], x[3, 12], x[4, 3] = -np.inf, -np.inf, np.nan, np.inf, -np.inf
    x[5], x[6], x[7], x[8] = x[5] * 1e30, x[6] * 1e-30, np.abs(x[7]) * 1e38, np.round(x[8])
    x[9], x[10], x[11], x[12, :9], y[13] = 0, 0.1, np.nan, np.finfo(np.float32).min, -1
    return x, y


def in_one_pass(function, *specifications, size=4, chunk=None, rows=2):
    start = ps.trace(function, *specifications).schedule()
    plan = Plan(start._state, {})
    fuse_chain(plan, prepared(plan, prospects(plan.state)[0]), size, chunk, rows)
    return start.apply(*plan.steps)


def assert_agrees(schedule, function, *args, rtol=1e-4, atol=1e-5):
    found, wanted = (x if isinstance(x, tuple) else (x,) for x in (interpret(schedule, *args), function(*args)))
    for one, other in zip(found, wanted, strict=True):
        np.testing.assert_allclose(one, other, rtol=rtol, atol=atol)


@pytest.mark.parametrize("chunk", [None, 2])
@pytest.mark.parametrize("name", OF_ROWS)
def test_harsh_rows_give_what_numpy_gives(name, chunk):
    x, y = harsh_rows()
    assert_agrees(in_one_pass(OF_ROWS[name], x, y, chunk=chunk), OF_ROWS[name], x, y)


def test_a_variance_keeps_its_bits_far_from_zero_and_is_never_negative():
    x = np.stack([normal(300) + 1e5, np.r_[1e4, normal(299)], np.full(300, 0.1), np.full(300, 7.3)]).astype(np.float32)
    found = interpret(in_one_pass(lambda x: x.var(1), x, size=16, chunk=4), x)
    np.testing.assert_allclose(found, x.astype(float).var(1), rtol=2e-3, atol=1e-10)
    assert (found >= 0).all()


@pytest.mark.parametrize("columns", [0, 1, 3, 4, 5, 9])
def test_any_number_of_columns(columns):
    def partition(x):
        return np.exp(x - x.max(1, keepdims=True, initial=-np.inf)).sum(1)

    assert_agrees(in_one_pass(partition, "f32[M,N]", chunk=2), partition, normal(2, columns))


def attention(work):
    return lambda q, k, v: softmax(work(q @ k.T, np.arange(len(q))[:, None], np.arange(len(k)))) @ v


def regression(q, k, v):
    w = np.exp(-((q[:, None] - k) ** 2).sum(-1))
    return (w / w.sum(-1, keepdims=True)) @ v


# Each with the share of the table's elements that is computed, for 12 rows and 16 columns.
FED = {
    "plain": (attention(lambda s, i, j: s / 2), 1),
    "causal": (attention(lambda s, i, j: np.where(j <= i, s, -np.inf)), 1 / 2),
    "window": (attention(lambda s, i, j: np.where(np.abs(i - j) < 2, s, -np.inf) * 0.5), 11 / 24),
    "empty rows": (attention(lambda s, i, j: np.where(j > i - 5, -np.inf, s)), 1 / 4),
    "added mask": (attention(lambda s, i, j: s + np.where(j <= i, 0, -np.inf).astype(s.dtype)), 1),
    "finite mask": (attention(lambda s, i, j: np.where(j < i, s, -1e9)), 1),
    "sigmoid": (lambda q, k, v: np.tril(1 / (1 + np.exp(-q @ k.T))) @ v, 1 / 2),
    "regression": (regression, 1),
}


@pytest.mark.parametrize("chunk", [None, 2])
@pytest.mark.parametrize("name", FED)
def test_masked_tiles_are_left_out_only_where_that_keeps_the_result(name, chunk):
    (function, share), (q, k, v) = FED[name], (normal(12, 2), normal(16, 2), normal(16, 4))
    v[1, 0], v[10, 1], v[:, 2] = np.nan, np.inf, 3e38 if name != "sigmoid" else 1
    schedule = in_one_pass(function, q, k, v, chunk=chunk)
    assert_agrees(schedule, function, q, k, v)
    start = next(one for name, one in schedule._state.statements.items() if name.endswith("_table"))
    assert start.domain.count_val().to_python() == round(share * 12 * 16)


def test_an_exponential_is_taken_from_the_extreme_that_bounds_it():
    def from_the_middle(x):
        return np.exp(x - (x.min(1, keepdims=True) + x.max(1, keepdims=True)) / 2).sum(1)

    x = np.linspace(-60, 60, 18, dtype=np.float32).reshape(9, 2).T.copy()
    assert_agrees(in_one_pass(from_the_middle, x), from_the_middle, x)


def test_a_quotient_that_picks_a_bias_keeps_its_bits_beside_halves():
    def bucketed(q, k, v, distance, bias):
        return softmax(q @ k.T + bias[(distance / 41).astype(np.int64)]).astype(np.float16) @ v

    q, k, v, bias = normal(3, 2), normal(6, 2), normal(6, 4).astype(np.float16), normal(3)
    arguments = q, k, v, np.arange(38, 44, dtype=np.float32), bias
    assert_agrees(in_one_pass(bucketed, *arguments), bucketed, *arguments, atol=2e-3)


@pytest.mark.parametrize(
    "weighted",
    [
        lambda p, gain, v: (p * gain) @ v,
        lambda p, gain, v: (p * (gain > 0) / 0.75) @ v,
        lambda p, gain, v: p @ v.astype(np.float32),
    ],
    ids=["outside the rounding", "inside it", "beside floats"],
)
def test_weights_of_float16_keep_their_range_under_a_scale(weighted):
    def function(x, gain, v):
        return weighted(softmax(x).astype(np.float16), gain, v)

    x, gain, v = np.full((2, 1 << 18), -np.inf, np.float32), np.full(1 << 18, 1e-7, np.float32), normal(1 << 18, 2)
    x[:, :3], v[0] = (0, -3, -5), 0
    arguments = x, gain, v.astype(np.float16)
    found = in_one_pass(function, *arguments, size=64).compile("cpu")(*arguments)
    np.testing.assert_allclose(found, function(*arguments), rtol=5e-3)


def test_loops_over_a_triangle_are_a_chain_too():
    def partitions(x, top, total):
        for i in range(len(x)):
            for j in range(i):
                top[i] = max(top[i], x[i, j])
            for j in range(i):
                total[i] += np.exp(x[i, j] - top[i])

    x, found, wanted = normal(9, 9), normal(2, 9), normal(2, 9)
    interpret(ps.trace(partitions, x, *found).schedule().fuse_folds("S0", "S1", size=4), x, *found)
    partitions(x, *wanted)
    np.testing.assert_allclose(found, wanted, rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: np.abs(x - x.mean(1, keepdims=True)).sum(1), "no repair for absolute"),
        (lambda x: np.exp(x - x.mean(1, keepdims=True)).sum(1), "not taken from an extreme"),
        (lambda x: (x * (x - x.mean(1, keepdims=True)) ** 2).sum(1), "would cancel"),
        (lambda x: (x / x.sum(1, keepdims=True)).max(1), "no repair for the maximum"),
        (lambda x: np.exp(x - x.max(1)[::-1, None]).sum(1), "cannot tell which rows"),
        (lambda x: np.exp(x[:, 1:] - x.max(1, keepdims=True)).sum(1), "the same rows and columns"),
    ],
)
def test_a_chain_of_another_kind_is_refused(function, reason):
    with pytest.raises(ps.IllegalSchedule, match=reason):
        ps.trace(function, "f32[5,7]").schedule().fuse_folds("S1", "S3", size=4)


def test_an_operand_that_changes_between_the_folds_is_refused():
    def overwritten(x):
        m = x.max(1, keepdims=True)
        x[0] = m[0]
        return np.exp(x - m).sum(1)

    with pytest.raises(ps.IllegalSchedule, match="reverses a dependence on x"):
        ps.trace(overwritten, "f32[5,7]").schedule().fuse_folds("S1", "S4", size=4)


@pytest.mark.parametrize("function", [OF_ROWS["variance"], cross_entropy])
def test_the_verifier_catches_a_wrong_repair(function, monkeypatch):
    step = repairs.Basis.step.fget
    monkeypatch.setattr(repairs.Basis, "step", property(lambda basis: repairs.apply("add", step(basis), step(basis))))
    with pytest.raises(ps.InternalError, match="on a trial row"):
        in_one_pass(function, "f32[2,7]", "f32[2,7]")


def test_the_verifier_catches_repairs_out_of_order(monkeypatch):
    read = repairs._sums_read
    monkeypatch.setattr(repairs, "_sums_read", lambda repair: -read(repair))
    with pytest.raises(ps.InternalError, match="on a trial row"):
        in_one_pass(moments, "f32[2,7]", "f32[2,7]")
