"""A number that has one type on some paths and another on the rest is, on each, what Python makes it."""

import math

import numpy as np
import pytest

import polysched as ps
from polysched.analysis.folds import update_of
from polysched.model.expressions import postorder
from polysched.passes.rewrites.locate import search_in
from polysched.testing import interpret
from tests.support.numbers import assert_equal_values, outcome, traced_three_ways
from tests.support.tracing import state_of

f32 = np.float32
TIMES = 1700000000123456789 + np.arange(3)
CASES = []


def case(*arrays):
    def add(function):
        CASES.extend(pytest.param(function, x, id=f"{function.__name__}-{n}") for n, x in enumerate(arrays))
        return function

    return add


@case(f32([0]), f32([0.3]))
def tiny(p):
    return math.sqrt(p[0] if p[0] > 0 else 1e-300), (p[0] or 1e-300) * 3


@case(TIMES, TIMES[:0], np.array([-(2**63)] * 2))
def latest(times):
    best, at = -np.inf, -1
    for i in range(len(times)):
        if times[i] > best:
            best, at = times[i], i
    return at, best


@case(np.uint8([3, 200, 7]), np.uint8([]), np.uint64([2**64 - 1, 5]))
def brightest(x):
    best = -1
    for value in x:
        if value > best:
            best = value
    return best, best * 2


@case(f32([0.05, 0.7, 0.1]), np.float16([0.05, 0.7]), np.int8([-3, 100]))
def floored(x):
    out = np.zeros((len(x), 4))
    for i in range(len(x)):
        least = max(x[i], 0.1)
        out[i, 0], out[i, 1], out[i, 2] = least * 3, np.sqrt(least) if x.dtype != np.int8 else 0, int(least * 10)
        out[i, 3] = isinstance(least, float) + (least > 0.1)
    return out


@case(f32([1.5, 2.5]), f32([]), f32([-1]))
def from_a_tenth(x):
    always = sometimes = 0.1
    for value in x:
        always = always * 0.7 + value
        if value > 0:
            sometimes += value
    return always, always / 3, sometimes, sometimes * 3


@case(np.array([1, 1, 0, 1]), np.array([1, 1]))
def an_int_becomes_a_float(x):
    total = 2**53
    for value in x:
        total += 1 if value else 0.5
    return total, total % 2


@case(f32([1, 0.1]), f32([-1, 0.1]))
def two_dtypes(x):
    chosen = x[1] if x[0] > 0 else np.float64(x[1])
    out = np.zeros(2)
    out[:] = x * chosen
    return chosen * 0.3, chosen.item(), out


@case(np.uint8([3, 200]))
def bools_of_both_kinds(x):
    for i in range(len(x)):
        large = max(x[i], 100) > 50
        x[i] = large + large


@case(f32([0.5, -1]), f32([-1, 0.5]))
def left_by_a_loop(x):
    for i in range(2 if len(x) < 9 else len(x)):
        last = max(x[i], 0.1)
        x[i] = 0
    return last * 3


@pytest.mark.parametrize(("function", "x"), CASES)
def test_the_answer_is_pythons(function, x):
    expected = outcome(function, [x])
    for state in traced_three_ways(function, [x]):
        assert_equal_values(outcome(lambda x, state=state: interpret(state, x), [x]), expected)


def test_a_result_has_the_type_of_its_path(target):
    def chosen(x):
        return max(x[0], 0.1), -1 if x[1] else np.uint8(200)

    jitted = ps.jit(chosen, target=target)
    for x in f32([0.5, 0]), f32([0, 1]):
        assert [(type(value), value) for value in jitted(x)] == [(type(value), value) for value in chosen(x)]


def summed(x, scale):
    total = 0.0
    for i in range(len(x)):
        total += max(x[i], 0.0) * scale
    return total


def largest(x, scale):
    best = -math.inf
    for i in range(len(x)):
        best = max(best, x[i])
    return best


def peak(x, scale):
    best = 0.0
    for i in range(len(x)):
        if abs(x[i]) > best:
            best = abs(x[i])
    return scale / best


def counted(x, scale):
    count = 0
    for i in range(len(x)):
        count += x[i] > scale
    return count


@pytest.mark.parametrize("length", ["100", "N"])
@pytest.mark.parametrize(
    ("function", "dtype"),
    [(summed, "f32"), (summed, "f64"), (largest, "f32"), (largest, "i32"), (largest, "i64"), (counted, "f32")],
)
def test_the_usual_loops_are_one_fold(function, dtype, length):
    state = state_of(function, f"{dtype}[{length}]", 0.5)
    (body,) = [statement.body for statement in state.statements.values() if statement.iterators]
    assert update_of(body)


def test_a_running_maximum_needs_no_flag_for_its_type():
    state = state_of(peak, "f32[N]", 0.5)
    assert sum(not s.body.target.subscripts for s in state.statements.values() if s.iterators) == 1
    assert interpret(state, f32([1, -3]), 0.1) == peak(f32([1, -3]), 0.1)
    with pytest.raises(ps.DataError, match="divided by zero"):
        interpret(state, f32([0, 0]), 0.1)


@pytest.mark.parametrize("argument", ["f32[N]", "i64[N]", "i64[100]", "u8[N]"])
def test_a_search_from_infinity_is_recognised(argument):
    state = ps.trace(latest, argument)._state
    assert search_in(state, state.loop("i"))


def test_arrays_are_made_of_the_values_of_the_path():
    def made(x):
        least = max(x[0], 0.1)
        return np.array([max(value, 0.1) for value in x]), np.array([least, 1], f32), np.full(2, least, float)

    x = f32([0.05, 0.7])
    for state in traced_three_ways(made, [x]):
        assert_equal_values(outcome(lambda x, state=state: interpret(state, x), [x]), outcome(made, [x]))


def test_a_long_chain_of_clamps_has_a_statement_for_each():
    def leaking(x):
        level = x[0]
        for loss in [0.1 * n for n in range(1, 50)]:
            level = max(level * 0.9 - loss, 0.0)
        return level

    assert len(state_of(leaking, "f32[1]").statements) == 50


def test_a_clamp_between_round_numbers_stays_in_float32():
    def quantised(x):
        for i in range(len(x)):
            x[i] = min(max(x[i], 0.0), 1.0) * 255 + 0.5

    (statement,) = state_of(quantised, "f32[N]").statements.values()
    assert not [node for node in postorder([statement.body.value]) if node.dtype == np.float64]


def test_a_position_chooses_between_a_bool_and_an_int():
    def flags(x):
        out = np.zeros((len(x), 4), np.int64)
        for i in range(len(x)):
            flag, larger = True if i % 2 else 3, max(i > 2, 0 if i else -1)
            out[i, 0], out[i, 1] = flag + (x[i] > 0), isinstance(flag, bool)
            out[i, 2], out[i, 3] = larger + (x[i] > 0), min(i > 1, i > 2) + (x[i] > 0)
        return out

    x = np.arange(1.0, 21)
    for state in traced_three_ways(flags, (x,)):
        np.testing.assert_array_equal(interpret(state, x), flags(x))


def test_a_sum_of_nothing_is_its_start():
    def sums(x):
        return sum(x) + 0.1, sum(x, 0.1) * 3, sum(x[1:], np.float16(2)) / 3, isinstance(sum(x), int)

    state = state_of(sums, "f32[N]")
    for x in f32([]), f32([0.5]), f32([0.5, 2]):
        assert_equal_values(outcome(lambda x: interpret(state, x), (x,)), outcome(sums, (x,)))


def test_a_sum_of_rows_needs_one():
    module = ps.trace(lambda a: sum(a), "f32[N,3]").auto().compile(target="sim")
    assert module(np.ones((2, 3), f32)).tolist() == [2, 2, 2]
    with pytest.raises(ps.ArgumentError, match="N >= 1"):
        module(np.ones((0, 3), f32))


@pytest.mark.parametrize("start", [0, 0.0, -0.0, f32(-0.0)])
def test_a_sum_keeps_the_sign_of_its_zero(start):
    x = np.array([-0.0])
    assert np.signbit(interpret(state_of(lambda x: sum(x, start), x), x)) == np.signbit(sum(x, start))
