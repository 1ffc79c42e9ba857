"""Python's containers where data picks the item, `math`'s composite functions, and floats that decide sizes."""

import itertools
import math

import numpy as np
import pytest

import polysched as ps
from polysched.testing import interpret
from tests.support.tracing import agrees, assert_same, check, sample, state_of

MOVES = [(0, 1), (1, 0), (-1, 0.5)]
WEIGHTS = {1: 0.5, 2: 0.25, 0: 1.0}
KEYS = np.array([2, 0, -1, 1, 2, -3])


def walk(x, k):
    across, up = 0, 0.0
    for step in k:
        right, rise = MOVES[step]
        across, up = across + right, up + rise * WEIGHTS[step % 3]
    return across, up, [x[:2], x[2:4], x[4:]][k[0]] + 0


CASES = {
    "walk": walk,
    "membership": lambda x, k: (1 in k, 7 in k, k[0] in WEIGHTS, k[2] in WEIGHTS, k[1] not in KEYS),
    "keys": lambda x, k: (max(range(6), key=lambda i: x[i]), min(x, key=abs), max(range(6), key=lambda i: k[i])),
    "tuples": lambda x, k: (min((k[i], x[i]) for i in range(6)), max([(k[0], 1), (k[4], 2)]), max([], default=3)),
    "distances": lambda x, k: (math.hypot(x[0], k[0], 2), math.hypot(x[2]), math.dist(x[:3], (0, 1, k[2]))),
    "parts": lambda x, k: (math.modf(x[0]), math.frexp(x[1] * 9)),
    "closeness": lambda x, k: [math.isclose(x[0], b, rel_tol=0.1) for b in (x[0] * 1.05, x[0] * 1.2, math.inf)],
    "divisors": lambda x, k: (math.gcd(k[0] * 6, k[5] * 9, 30), math.lcm(k[0] * 2, k[5] * 2), math.lcm(k[1], k[1])),
    "roots": lambda x, k: [math.isqrt(int(k[3]) * n) for n in (0, 15, 16, 3037000499**2 - 1, 2**63 - 1)],
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_python(name):
    check(CASES[name], sample(6, dtype=np.float64), KEYS)


@pytest.mark.parametrize("function", [lambda k: MOVES[k[0] + 1], lambda k: WEIGHTS[k[2]]])
def test_a_missing_item_is_a_fault(function):
    with pytest.raises(ps.DataError, match=r"out of bounds for a list|not in the dict"):
        interpret(state_of(function, KEYS), KEYS)


def test_a_float_argument_may_decide_a_size():
    def decay(rate, end, dt):
        y = np.ones(int(end / dt) + 1)
        for n in range(len(y) - 1):
            y[n + 1] = y[n] * (1 - rate * dt)
        return np.arange(0, end, dt), y

    jitted = ps.jit(decay, target="cpu")
    for arguments in (0.5, 1.0, 0.1), (0.7, 1.0, 0.1), (0.5, 2.0, 0.25):
        assert_same(jitted(*arguments), decay(*arguments))
    schedule = ps.trace(decay, 0.5, 1.0, 0.1).schedule()
    assert any("holds the value of end, dt" in note for note in schedule.notes)
    module = schedule.compile(target="cpu")
    assert_same(module(0.7, 1.0, 0.1), decay(0.7, 1.0, 0.1))
    with pytest.raises(ps.ArgumentError, match=r"specialised on 1\.0"):
        module(0.7, 2.0, 0.1)


def test_any_other_float_argument_stays_data():
    with pytest.raises(ps.Unsupported, match="sorted"):
        ps.trace(lambda a, b: sorted([a, b]), 1.0, 2.0)


def signs(x, k):
    out = np.zeros(300)
    for i in range(300):
        if x[i % 6] > 0:
            sign = 1.0
        elif k[i % 6] <= 2:
            sign = -x[i % 6]
        out[i] = sign * i
    if k[0] > 0:
        row = x * 2
    for _ in itertools.repeat(None, 300):
        out[0] += 1
    return out, row[0] if k[0] > 1 else 0.0


def test_a_variable_that_not_every_branch_assigns():
    x = sample(6, dtype=np.float64)
    state = check(signs, x, KEYS)
    agrees(state, signs, x, -KEYS)  # From its second iteration on, `sign` may be that of the one before.
    with pytest.raises(ps.DataError, match="`sign` is read before it is assigned"):
        interpret(state, -abs(x), KEYS + 1)


def test_a_list_times_one_of_numpys_integers_is_repeated():
    def repeated(x, count):
        return [x[0], 2.0] * count, count * (1,)

    x = sample(6, dtype=np.float64)
    agrees(state_of(repeated, x, np.int64(3)), repeated, x, np.int64(3))
    with pytest.raises(ps.Unsupported, match="depends on data"):
        state_of(lambda k: [1, 2] * k[0], KEYS)
