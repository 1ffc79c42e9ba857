"""Python's ints are exact or an error, and cost nothing where they are known to fit."""

import math
import random
import sys
from fractions import Fraction

import numpy as np
import pytest

import polysched as ps
from polysched.analysis.folds import update_of
from polysched.model.arithmetic.wide import words
from polysched.model.expressions import Apply, Checked, postorder
from polysched.testing import interpret
from tests.support.numbers import assert_equal_values, outcome, traced_three_ways
from tests.support.tracing import state_of

EXACT = []
LARGE = np.array([2**63 - 1, 2**62 + 1, -(2**63), 2**63 - 5, 2**53 + 1, 7])


def exact(*arguments):
    def add(function):
        EXACT.append(pytest.param(function, arguments, id=function.__name__))
        return function

    return add


@exact(np.ones(6))
def fourth_powers(x):
    for i in range(1, len(x) + 1):
        x[i - 1] /= (i * 100_000) ** 4


@exact(np.array([5.0, 10.0]), 45)
def over_factorials(x, terms):
    factorial = 1
    for k in range(1, terms):
        factorial *= k
        x += k / factorial
    return factorial


@exact(np.arange(1, 20, dtype=np.uint8))
def hashes(data):
    modular, masked, unbounded = 0, 0xCBF29CE484222325, 0
    for byte in data:
        modular = (modular * 1000003 + int(byte)) % (2**61 - 1)
        masked = (masked ^ int(byte)) * 0x100000001B3 & (2**64 - 1)
        unbounded = unbounded * 2**20 + int(byte)
    return modular, masked, unbounded % 2**32


@exact(LARGE)
def sums(x):
    total = squares = 0
    for i in range(len(x)):
        if x[i] != 7:
            total -= int(x[i])
        for j in range(i):
            squares += int(x[j]) // 4 * (int(x[i]) >> 2)
    return total, squares, total / 3, float(squares), abs(total) > 2**64


@exact(np.array([2**64 - 1, 2**63, 5], np.uint64))
def unsigned(x):
    for i in range(len(x)):
        x[i] = (int(x[i]) * 3 + 1) // 4
    return int(x[0]) + 2**70, x < int(x[1]) * 2, x[0].item() * -1


@exact(LARGE)
def against_floats(x):
    out = np.zeros((len(x), 3))
    for i in range(len(x)):
        n = int(x[i])
        out[i, 0] = n > float(n)
        out[i, 1] = float(n) == 2**53 + 1
        out[i, 2] = n / 3
    return out


@exact(np.ones(3, np.float32), 2**60 + 2**36 + 1)
def through_float64(x, k):
    return x * k, x * (k * k), np.float32(k + len(x) - 3)


@exact(np.zeros(4), 3**35)
def of_sizes(x, k):
    n = len(x)
    x += (k * k + n) % 1000 + k**3 / n + (k << 50) + (k**2 > 2**100)
    return k**8 * n, -(k**2) // 7


@exact(np.array([1e19, -2.5, 1e300, -0.5]))
def fractions(x):
    for i in range(len(x)):
        x[i] = x[i] - math.floor(x[i]) + 1 / math.copysign(2, float(int(x[i])))


@exact(np.zeros(5, np.int64))
def counters(x):
    k = 2**62
    for i in range(len(x)):
        k += 2**62
        x[i] = k % 1001 + max(k, i) // 2**60 + x[(i * 6364136223846793005 + 1) % 5]
    return k


@exact(np.arange(7), 2**61 + 1)
def subscripts(x, k):
    for i in range(len(x)):
        if (k * 31 + i) % 7 > 2:
            x[i] = x[k * 31 % 7]


@exact(np.arange(5), sys.maxsize)
def limited(x, limit):
    least = limit
    for i in range(min(len(x), limit)):
        least = min(least, i + 3 if x[i] and len(x) < limit else limit)
    return least


@exact(np.array([2]))
def looked_up(x):
    return (2**63, 5, 2**64 - 1)[x[0]] * 4


@exact(np.ones(300))
def halving(x):
    for i in range(len(x)):
        x[i] = 2**-i


@exact(np.array([3, 70, 0, 100]))
def traced_counts(x):
    for i in range(len(x)):
        x[i] = ((1 << int(x[i])) + (-2) ** int(x[i])) % 1009


@exact(np.arange(200, 240, dtype=np.uint8), np.zeros((40, 4), np.int64))
def bit_fields(data, out):
    bits, seed = 0, 1
    for i in range(len(data)):
        bits = bits << 8 | int(data[i])
        seed = seed * 1103515245 + 12345
        out[i, 0], out[i, 1] = (bits >> 4) & 63, seed // 65536 % 32768
        out[i, 2], out[i, 3] = 0xFF & (seed ^ (seed >> 20 >> 36)), -bits >> (int(data[i]) & 7) & 0xFFFF


@exact(np.arange(200, 212, dtype=np.uint8))
def fields_across_words(data):
    bits = 0
    for byte in data:
        bits = bits << 8 | int(byte)
    return (bits >> 57) & 255, (bits >> 56) & 255, (bits >> 30 >> 30) % 32, bits // 3 & 7


@exact(np.arange(200, 230, dtype=np.uint8))
def field_shifted_back(data):
    bits = 0
    for byte in data:
        bits = bits * 257 + int(byte)
    return ((bits >> 8) << 2) & 255


@exact(np.zeros(90, np.int64))
def clamped_on_one_side(x):
    rising, falling = 1, -1
    for i in range(len(x)):
        rising, falling = min(rising * 2, 1024), min(falling * 2, 1024)
        x[i] = rising + falling % 1001


@pytest.mark.parametrize(("function", "arguments"), EXACT)
def test_the_answer_is_pythons(function, arguments):
    expected = outcome(function, arguments)
    for state in traced_three_ways(function, arguments, [0, 1] if function is of_sizes else [0, 1, 2]):
        assert_equal_values(outcome(lambda *given, state=state: interpret(state, *given), arguments), expected)


@pytest.mark.parametrize(("function", "arguments"), [case for case in EXACT if case.id in ("hashes", "of_sizes")])
def test_compiled_code_gives_it_too(function, arguments, target):
    assert_equal_values(outcome(ps.jit(function, target=target), arguments), outcome(function, arguments))


def every_operation(words, out):
    for i in range(len(words)):
        a = int(words[i, 0]) * 2**64 + int(words[i, 1]) % 2**64
        b = int(words[i, 2]) << int(words[i, 3])
        count = int(words[i, 3])
        results = a // b, a % b, a >> count * 2, (a >> 1) - b + (a >> 2), (a >> 64) * (b >> count), (b % 9 - 4) ** count
        for column in 0, 1, 2, 3, 4, 5:
            out[i, column] = results[column] % 1000003 + (results[column] >> 100)
        out[i, 6], out[i, 7], out[i, 8] = a / b, float(a), (a > float(a)) - (a < float(a))


def test_each_operation_on_two_words(target):
    draw = random.Random(1)

    def word():
        power = 2 ** draw.randrange(63)
        return draw.choice([power, power - 1, draw.randrange(power), draw.randrange(2**63) >> 10 << 10])

    rows = [[draw.choice([0, -1, word(), -word()]), word(), ~word() | 1, draw.randrange(63)] for _ in range(300)]
    rows += [[-(2**63), 0, 3, 1], [2**63 - 1, -1, 2**63 - 1, 62], [0, 2**53 + 1, 1, 0], [0, 2**53 + 3, -1, 0]]
    arguments = np.array(rows), np.zeros((len(rows), 9))
    assert_equal_values(outcome(ps.jit(every_operation, target=target), arguments), outcome(every_operation, arguments))


def quotients(words, out):
    for i in range(len(words)):
        a, b = (int(words[i, n]) * 2**64 + int(words[i, n + 1]) % 2**64 for n in (0, 2))
        out[i, 0] = a / b
        out[i, 1] = int(words[i, 1]) / (int(words[i, 3]) | 1)
        out[i, 2] = int(words[i, 1]) / 384


def test_a_quotient_next_to_a_tie_is_rounded_once(target):
    draw, rows = random.Random(2), []
    while len(rows) < 4000:
        # Of the fractions with such a denominator, the nearest to the midpoint of two doubles, and its neighbours.
        midpoint = Fraction(draw.getrandbits(53) | 2**53 | 1) * Fraction(2) ** draw.randrange(-150, 70)
        near = midpoint.limit_denominator(2 ** draw.randrange(1, 127))
        factor = draw.choice([1, 1, 3, -384, draw.getrandbits(draw.randrange(1, 70)) + 1])
        a, b = near.numerator * factor + draw.choice([0, 0, 1, -1]), near.denominator * abs(factor)
        if max(abs(a), b) < 2**127:
            rows.append([*words(a), *words(b * draw.choice([1, -1]))])
    arguments = np.array(rows), np.zeros((len(rows), 3))
    assert_equal_values(outcome(ps.jit(quotients, target=target), arguments), outcome(quotients, arguments))


def slope(y):
    n = len(y)
    sx, sxx = n * (n - 1) // 2, (n - 1) * n * (2 * n - 1) // 6
    return (n * (np.arange(n) * y).sum() - sx * y.sum()) / (n * sxx - sx * sx)


def zeta(x):
    total = 0.0
    for i in range(1, len(x) + 1):
        total += x[i - 1] / i**4
    return total


@pytest.mark.parametrize("function", [slope, zeta])
def test_a_size_that_has_become_a_symbol_may_grow(function):
    jitted = ps.jit(function, target="cpu")
    for length in 11, 13, 200_001:
        y = 1 + 2.0 * np.arange(length)
        assert jitted(y) == pytest.approx(function(y), rel=1e-9)


def product(x):
    total = 1
    for value in x:
        total *= int(value)
    return total


def test_more_than_128_bits_is_an_error(target):
    jitted = ps.jit(product, target=target)
    assert jitted(np.array([-(2**63), 2**63 - 1, 2])) == -(2**64) * (2**63 - 1)
    with pytest.raises(ps.DataError, match="128 bits"):
        jitted(np.array([-(2**63), -(2**63), 2]))


def stored(x, out):
    for i in range(len(x)):
        out[i] = int(x[i]) * 4


@pytest.mark.parametrize(
    ("value", "dtype"), [(2**61, "i8"), (2**62, "u8"), (-1, "u8"), (64, "u1"), (math.nan, "i8"), (-math.inf, "f8")]
)
def test_an_int_that_does_not_fit_is_an_error(value, dtype):
    arguments = np.array([1, value]), np.zeros(2, dtype)
    with pytest.raises((OverflowError, ValueError)):
        stored(*arguments)
    with pytest.raises(ps.DataError):
        interpret(state_of(stored, *arguments), *arguments)


def everyday(x, out):
    count = run = longest = checksum = 0
    delay = 1
    for i in range(len(x)):
        out[i] = (i * i + 3 * i) % 7 + i / len(x)
        if x[i] > 0:
            count += 1
        run = run + 1 if x[i] else 0
        longest = max(longest, run)
        checksum = (checksum * 31 + int(x[i])) & 0xFFFFFFFF
        delay = min(delay * 2, 1024) if x[i] else max(delay >> 1, 1)
    return count, longest, checksum, delay


@pytest.mark.parametrize("length", ["1000", "N"])
def test_ints_that_fit_need_no_check_and_no_second_word(length):
    statements = state_of(everyday, f"i32[{length}]", f"f64[{length}]").statements.values()
    nodes = postorder(statement.body.value for statement in statements)
    assert not [node for node in nodes if isinstance(node, Checked)]
    assert not [node for node in nodes if isinstance(node, Apply) and node.operation.startswith("wide")]


def test_a_sum_past_64_bits_is_still_a_fold():
    def total(x):
        return sum(int(value) for value in x)

    state = ps.trace(total, "i64[N]")._state
    carried = [s.body for s in state.statements.values() if s.iterators and not s.body.target.subscripts]
    assert len(carried) == 2 and all(map(update_of, carried))
    assert interpret(state, LARGE) == total(LARGE)


def test_a_mean_of_the_neighbours_that_exist_needs_no_check():
    def smooth(x, out, first):
        for i in range(len(x)):
            total, count = 0.0, 0
            for offset in range(first, 2):
                if 0 <= i + offset < len(x):
                    total += x[i + offset]
                    count += 1
            out[i] = total / count

    x, out = np.arange(5, dtype=np.float32), np.zeros(5)
    statements = state_of(smooth, x, out, -1).statements.values()
    assert not [node for node in postorder(s.body.value for s in statements) if isinstance(node, Checked)]
    with pytest.raises(ps.DataError, match="divided by zero"):
        interpret(state_of(smooth, x, out, 1), x, out, 1)


def moments(x):
    squares = weighted = 0
    for i in range(len(x)):
        squares += int(x[i]) * int(x[i]) * (1 if i % 2 else -1)
        if x[i] != 7:
            weighted -= i * int(x[i])
    return squares, weighted


def squares(x):
    return sum(int(value) * int(value) for value in x)


def test_a_sum_of_wide_terms_is_still_a_fold():
    state = ps.trace(squares, "i64[N]")._state
    carried = [s.body for s in state.statements.values() if s.iterators and not s.body.target.subscripts]
    assert len(carried) == 4 and all(map(update_of, carried))


def test_a_sum_of_wide_terms_is_exact_or_an_error(target):
    x = np.random.default_rng(0).integers(-(2**57), 2**57, 3001)
    for function, values in (moments, LARGE), (moments, x), (squares, x):
        assert ps.jit(function, target=target)(values) == function(values)
    with pytest.raises(ps.DataError, match="128 bits"):
        ps.jit(squares, target=target)(np.full(3001, 2**58))


def test_a_sum_that_is_added_to_itself_keeps_its_carries():
    def doubled(x):
        total = 0
        for value in x:
            total = total + total + int(value) * 3
        return total

    x = np.random.default_rng(0).integers(-(2**62), 2**62, 60)
    assert interpret(ps.trace(doubled, "i64[N]")._state, x) == doubled(x)


def test_a_loop_bound_with_a_large_factor_does_not_wrap():
    def halve(x, n):
        for i in range(len(x)):
            for _ in range(min(10**13, i * 10**13, n)):
                x[i] /= 2

    module, x = ps.trace(halve, "f64[N]", "size").schedule().compile(target="cpu"), np.full(3, 8.0)
    module(x, 2)
    assert x.tolist() == [8, 2, 2]
    x = np.full(10**6, 8.0)  # The last products are past 64 bits.
    module(x, 2)
    assert x[0] == 8 and (x[1:] == 2).all()
