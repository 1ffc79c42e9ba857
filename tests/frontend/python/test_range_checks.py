"""A number that an integer dtype cannot hold raises just where NumPy raises, and wraps where NumPy wraps it."""

import numpy as np
import pytest

import polysched as ps
from polysched.analysis.folds import update_anywhere
from polysched.model.expressions import Checked, postorder
from polysched.testing import interpret
from tests.support.numbers import assert_equal_values, outcome
from tests.support.tracing import state_of


def element(a, x):
    for i in range(len(x)):
        a[i] = x[i]


def all_at_once(a, x):
    a[:] = x[1]


def filled(a, x):
    a.fill(x[1])


def padded(a, x):
    return np.pad(a, 1, constant_values=x[1])


def from_a_list(a, x):
    a[:2] = [x[0], x[1]]


def made_from_a_list(a, x):
    return np.array([[x[0]], [x[1]]], a.dtype)


def comprehended(a, x):
    return np.array([+v for v in x], dtype=a.dtype)


def comprehended_floats(a, x):
    return np.array([float(v) for v in x], dtype=a.dtype)


def listed_floats(a, x):
    a[:2] = [1, float(x[1])]


def through_a_0d_index(a, x):
    a[np.zeros((), int)] = x[1]


def in_a_branch(a, x):
    for i in range(len(x)):
        if -100 < x[i] < 100:
            a[i] = x[i]


def clamped_below(a, x):
    for i in range(len(x)):
        a[i] = max(x[i], 0)


def added(a, x):
    for i in range(len(x)):
        a[i] += x[i]


def as_an_array(a, x):
    a[:] = x


def through_indices(a, x):
    a[np.arange(2)] = x[1]


def through_a_mask(a, x):
    a[a > 0] = x[1]


def from_rows(a, x):
    return np.array([x[i : i + 1] for i in range(len(x))], a.dtype), np.array([x, x], a.dtype)


def converted(a, x):
    return np.array(x[1], a.dtype), a.dtype.type(x[1]), np.asarray(np.asarray([+v for v in x]), a.dtype)


CHECKED = [element, all_at_once, filled, padded, from_a_list, made_from_a_list, comprehended, comprehended_floats]
CHECKED += [listed_floats, through_a_0d_index, in_a_branch, clamped_below, added]
VALUES = {
    "i8": [127, 128, -128, -129, -1, 300],
    "u8": [127, 2**63],
    "f4": [127.9, 128, -128.9, -129, np.nan, np.inf],
    "f2": [-np.inf, 100],
}


@pytest.mark.parametrize("function", [*CHECKED, as_an_array, through_indices, through_a_mask, from_rows, converted])
@pytest.mark.parametrize(("into", "source"), [("i1", "i8"), ("u1", "i8"), ("i8", "u8"), ("i1", "f4"), ("i4", "f2")])
def test_it_raises_where_numpy_does(function, into, source):
    a, x = np.ones(10, into), np.ones(10, source)
    state = state_of(function, a, x)
    for x[1] in VALUES[source]:
        try:
            expected = outcome(function, (a, x))
        except (OverflowError, ValueError):
            with pytest.raises(ps.DataError):
                outcome(lambda *arguments: interpret(state, *arguments), (a, x))
        else:
            assert_equal_values(outcome(lambda *arguments: interpret(state, *arguments), (a, x)), expected)


@pytest.mark.parametrize(("source", "bad"), [("i8", 2**31), ("f4", 2.0**31), ("f8", np.nan)])
def test_kernels_check_each_element(target, source, bad):
    store, a = ps.jit(element, target=target), np.zeros(70, np.int32)
    x = np.linspace(-(2**31), 2**31 - 128, 70).astype(source)
    store(a, x)
    assert a.tolist() == [int(value) for value in x]
    x[66] = bad
    with pytest.raises(ps.DataError, match="does not fit int32"):
        store(a, x)


def test_a_scalar_argument_is_checked_before_anything_is_written():
    def both(a, value):
        a[0] = 5
        a[1] = value

    a = np.ones(2, np.int8)
    with pytest.raises(ps.DataError, match="does not fit int8"):
        ps.jit(both, target="sim")(a, np.int64(200))
    assert a.tolist() == [1, 1]


def test_nothing_is_checked_that_fits():
    def stores(out, a, x, pixels):
        for i in range(1, len(a)):
            out[i, 0] = min(out[i - 1, 0] + 1, a[i] + a[i - 1] + (a[i] != 3))
            out[i, 1] = x[i] % 1000
            out[i, 2] = pixels[i] * 0.3
            out[i, 3] = min(max(x[i], -5), 5)

    state = state_of(stores, "i32[N,4]", "i32[N]", "i64[N]", "u8[N]")
    nodes = postorder(statement.body.value for statement in state.statements.values())
    assert not [node.message for node in nodes if isinstance(node, Checked) and "a value of type" in node.message]


def test_a_sum_into_a_narrower_integer_stays_a_reduction():
    def sums(rows, bins, x, at):
        for i in range(x.shape[0]):
            for j in range(x.shape[1]):
                rows[i] += x[i, j]
                bins[at[j]] += x[i, j]

    state = state_of(sums, "i32[M]", "i32[8]", "i64[M,N]", "i64[N]")
    assert all(update_anywhere(statement.body) for statement in state.statements.values())
