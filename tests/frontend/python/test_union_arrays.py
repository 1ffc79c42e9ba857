"""An array that is made from numbers whose types depend on data has the dtype that NumPy gives it for that data."""

import runpy

import numpy as np
import pytest

import polysched as ps
from polysched.testing import interpret
from tests.support.numbers import traced_three_ways
from tests.support.tracing import state_of

POSITIVE = np.float32([0.3, 1.7, 0.2, 5.1, 0.9, 0.7, 2.3, 0.6, 1.1, 4.9])
MIXED = POSITIVE * np.float32([1, -1] * 5)


def relu(x):
    return np.array([max(v, 0.0) for v in x])


def arithmetic(x):
    y = relu(x)
    return y * 0.1 + y / 3, np.sqrt(y), y > 0.3, (y * x).astype(np.float32), np.zeros_like(y), -y.max() / 3


def views(x):
    y = relu(x)
    return (y[1:] - y[:-1]) / 3, y[2] / 3, y.T[::2], np.concatenate([y, x]) / 3, len(y), y.shape[0]


def written(x):
    y, out = relu(x), np.ones(len(x))
    y *= 0.1
    y[1:][0] = 0.7
    for i in range(1, len(x)):
        y[i] = y[i - 1] / 3 + y[i]
    out += y
    out[:2] = y[:2] / 7
    return y, out


def gone_through(x):
    total = 0.0
    for i, value in enumerate(relu(x)):
        total = total / 3 + value * i
    return np.array([total], np.float64)


def appended(x):
    items = [x[0]]
    for value in x:
        items.append(value if value > 0 else 0.1)
    return np.array(items) / 3


def nested(x):
    return np.array([[max(u * v, 0) for u in x] for v in x]) / 3


def short(x):
    return np.array([max(x[1], 0.1), x[2]]) / 3, np.max([max(x[1], 0.0), x[3]]) / 3, np.stack([max(v, 0.0) for v in x])


def two_lists(x):
    return relu(x) / 3 + relu(-x) / 7, relu(x) / relu(x + 9)


def integers(x):
    return np.array([max(v, 0) for v in (x * 20).astype(np.int8)]) * 100


def with_a_dtype(x):
    return np.array([max(v, 0.1) for v in x], dtype=np.float32) / 3, np.array([max(v, 0.1) for v in x], float) / 3


def with_a_mask(x):
    y = relu(x)
    y[y > 1] = 0.1
    return y


def read_through_a_mask(x):
    y = relu(x)
    y[x > 2] /= 3
    return (y[y > 1] / 3).max(), y


def carried(x):
    y = before = relu(x)
    for _ in range(len(x)):
        y, before = y / 3 + before, y
    return y, before


def descent(x):
    w = x.copy()
    for i in range(len(x)):
        w = w - max(0.1, np.float64(-x[i])) * x
    return w


def branched(x):
    y = relu(x)
    if x[0] > 0:
        y = y / 3
    return y, (y if x[2] > 1 else x) / 7


def as_rows(x):
    k, rows = (x * 9).astype(np.int16), [x]
    for value in x:
        rows.append(k * max(value, 0.1))
    return np.array(rows) / 3, np.stack([np.full(2, max(v, 0.1)) for v in x]) / 3


def many(x):
    return np.append(x, [max(v, 0.1) for v in x[:8]]) / 3, x[:2] + [max(x[1], 0.0), max(x[3], 0.0)]  # noqa: RUF005


def assert_same(found, expected):
    for ours, theirs in zip(*(x if isinstance(x, tuple) else (x,) for x in (found, expected)), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    "function",
    [relu, arithmetic, views, written, gone_through, appended, nested, short, two_lists, integers, with_a_dtype,
     with_a_mask, read_through_a_mask, carried, descent, branched, as_rows,
     many],
)  # fmt: skip
def test_the_dtype_is_numpys_for_the_data(function):
    for state in traced_three_ways(function, (MIXED,), ways=(0, 2)):
        for x in MIXED, POSITIVE:
            assert_same(interpret(state, x), function(x))


def test_kernels_give_it_too(target):
    compiled = ps.jit(written, target=target)
    for x in MIXED, POSITIVE:
        assert_same(compiled(x), written(x))


def test_what_cannot_follow_the_dtype_asks_for_one(target):
    for function in (
        lambda x: np.ones(3, relu(x).dtype),
        lambda x: np.ones(3, np.result_type(max(x[1], 0.0))),
        lambda x: np.apply_along_axis(relu, 0, x[:, None]),
    ):
        compiled = ps.jit(function, target=target)
        assert_same(compiled(POSITIVE), function(POSITIVE))
        with pytest.raises(ps.DataError, match="dtype="):
            compiled(MIXED)


def test_a_write_is_seen_through_a_copy_or_refused():
    def stale(x):
        y = relu(x)
        z = y if x[0] > 0 else x
        y[0] = 9
        return z * 1

    with pytest.raises(ps.Unsupported):
        state_of(stale, MIXED)


def test_one_dtype_costs_nothing_more():
    plain = state_of(lambda x: np.array([abs(v) for v in x]), "f64[N]")
    assert len(state_of(relu, "f64[N]").statements) == len(plain.statements)


# Each is of a float32 array, a float16 one, an int16 one and a uint8 one, a float32 or a float, and a uint8 or an int.
USES = [
    "np.full(4, c) + u", "np.where(u > 128, c, 0) * 20", "np.linspace(0, m, 7)", "np.array(m) / 3", "np.append(x, m)",
    "np.append(u, c) * 2", "np.concatenate([x, [m]])", "np.hstack([m, x, c])", "np.dot(x, m)", "np.outer(u, c)",
    "np.diff(x, prepend=m)", "np.tile(m, 3)", "np.repeat(c, 3) * 9", "np.broadcast_to(m, (2, 3)) / 3",
    "np.atleast_1d(m)", "np.zeros_like(m) + 0.1", "np.nan_to_num(m) / 3", "np.round(m / 3, 2)", "np.clip(h, -m, m)",
    "np.clip(k, 0, m)", "np.select([x > 0], [h], m)", "np.where(x > 0, m, -m)", "np.where(x > 0, m, c)", "k * m / 3",
    "(y := k * m)[1:] / 3 - y[:-1]", "(k * m).astype(np.int16)", "(h * m / 3).max()", "h * m + k * m", "u + c * h",
    "np.multiply(k, m, out=np.zeros(4)) / 3", "np.multiply(h, m, out=h.copy())", "np.maximum(h, m) > 0.7",
    "(k * m)[k > 7].max() / 3", "np.append(x.astype(float), m)", "np.sum([m, h[0], m]) / 3",
    "np.full(2, round(max(x[0], 0.125), 2))",
]  # fmt: skip


@pytest.mark.parametrize("use", USES)
def test_an_array_has_the_dtype_of_its_numbers_path(use, tmp_path):
    source = tmp_path / "use.py"
    source.write_text(f"def f(x, h, k, u):\n    m, c = max(x[0], 0.7), min(u[0], 180)\n    return {use}\n")
    function = runpy.run_path(str(source), {"np": np})["f"]
    k, h = np.int16([1000, 3001, 7, -20001]), MIXED[:4].astype(np.float16)
    state = state_of(function, MIXED[:4], h, k, np.zeros(4, np.uint8))
    for first in 0.1, 0.8:
        for pixel in 3, 200:
            arguments = np.float32([first, 0.3, -0.7, 0.9]), h, k, np.uint8([pixel, 200, 7, 90])
            assert_same(interpret(state, *arguments), function(*arguments))


def test_kernels_follow_a_numbers_path(target):
    def gain(x, k):
        y = k * max(x[1], 0.7)
        y[0] = 0.1
        out = np.zeros_like(x)
        out[:] = y / 3
        return y, out, np.full(len(x), min(k[1], 180)) * 200

    compiled = ps.jit(gain, target=target)
    for x in MIXED, POSITIVE:
        k = (x * 200).astype(np.int16)
        assert_same(compiled(x, k), gain(x, k))


def test_an_empty_loop_decides_a_dtype():
    def spread(x):
        total = 0
        for value in x:
            total += value
        return np.full(3, total) + np.uint8(200)

    state = state_of(spread, "u8[N]")
    for x in np.uint8([]), np.uint8([90, 9]):
        assert_same(interpret(state, x), spread(x))


def test_a_number_that_leaves_the_dtype_alone_costs_nothing_more():
    def clipped(x, top):
        return np.where(x > 0, top, np.clip(x, -top, top)) * top

    mixed, plain = (state_of(f, "f32[9]") for f in (lambda x: clipped(x, max(x[0], 0.1)), lambda x: clipped(x, x[0])))
    assert [sum(bool(s.iterators) for s in state.statements.values()) for state in (mixed, plain)] == [1, 1]
