"""A loop is unrolled for an int only if it would raise otherwise, and never at the price of a refusal."""

import math

import numpy as np
import pytest

import polysched as ps
from polysched.frontend.limits import LIMITS
from polysched.frontend.trace import trace
from polysched.testing import interpret


def binomial(n, k):
    result = 1
    for i in range(k):
        result = result * (n - i) // (i + 1)
    return result


def test_binomial_coefficients_of_any_size():
    jitted = ps.jit(binomial, target="cpu")
    for n, k in (10, 3), (20, 8), (52, 26):
        assert jitted(n, k) == math.comb(n, k)
    traced = trace(binomial, (200, 100), {}, symbolic=frozenset({("n", None), ("k", None)}), specs=False)
    assert interpret(traced.state, 200, 100) == math.comb(200, 100)


def test_an_index_stops_growing():
    def nested(n):
        result = 1
        for i in tuple(range(26)):
            result = result * (n - i) // (i + 1)
        return result

    state = trace(nested, (52,), {}, symbolic=frozenset({("n", None)}), specs=False).state
    assert interpret(state, 52) == math.comb(52, 26)


def capped(x):
    delay = 1
    for i in range(len(x)):
        x[i] *= delay
        delay = min(delay * 2, 1024)


def cycling(x):
    delay = 1
    for i in range(len(x)):
        x[i] *= delay
        delay = delay * 2 if delay < 100 else 1


def shift_register(x):
    state = 0xACE1
    for i in range(len(x)):
        state <<= 1
        if state & 0x10000:
            state ^= 0x1100B
        x[i] *= state & 1


def congruential(x):
    seed = 1
    for i in range(len(x)):
        seed = seed * 1103515245 + 12345
        x[i] = seed >> 16 & 0x7FFF


def polynomial_hash(x):
    total = 0
    for i in range(len(x)):
        total += int(x[i]) * 31**i
    x[0] = total % 2**32


@pytest.mark.parametrize("function", [capped, cycling, shift_register, congruential, polynomial_hash])
@pytest.mark.parametrize("length", [40, 200])
def test_a_loop_that_can_do_it_stays_a_loop_of_any_length(function, length):
    x, expected = np.arange(1, length + 1), np.arange(1, length + 1)
    traced = trace(function, (x,), {}, symbolic=frozenset({("x", 0)}), specs=False)
    assert not traced.notes
    interpret(traced.state, x)
    function(expected)
    assert x.tolist() == expected.tolist()


def over_factorials(x):
    factorial = 1
    for k in range(len(x)):
        factorial *= k + 1
        x[k] /= factorial


def over_powers(x):
    for k in range(len(x) - 1, -1, -1):
        for _ in range(2):
            x[k] /= 7**k * 3**k


def listed(x):
    x[:] = np.array([x[k] / 10**k for k in range(len(x))])


def either_sign(x):
    for k in range(len(x)):
        x[k] *= 2 ** (20 - k)


@pytest.mark.parametrize("function", [over_factorials, over_powers, listed, either_sign])
def test_a_loop_is_unrolled_once_it_is_long_enough_to_overflow(function):
    jitted = ps.jit(function, target="cpu")
    for length in 5, 6, 40:
        x, expected = np.ones(length), np.ones(length)
        jitted(x)
        function(expected)
        assert x.tolist() == expected.tolist()


def test_the_loop_stands_if_unrolling_is_over_a_limit(monkeypatch):
    def some_terms(x):
        factorial = 1
        for k in range(len(x)):
            factorial *= k + 1
            if x[k]:
                x[k] /= factorial

    monkeypatch.setitem(LIMITS, "statements", 20)
    state = trace(some_terms, (np.ones(50),), {}).state
    with pytest.raises(ps.DataError, match="128 bits"):
        interpret(state, np.ones(50))
