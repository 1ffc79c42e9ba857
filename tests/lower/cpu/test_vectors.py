"""What keeps a loop out of vectors, and how the host gets round it: wraps, conditions, short loops and checks."""

import math

import numpy as np
import pytest

import polysched as ps
from benchmarks.time_programs import floyd_by_slices


def on_the_host(function, *specifications):
    return ps.trace(function, *specifications).auto(target="cpu").compile(target="cpu")


def numbers(*shape, dtype=np.int32):
    return np.random.default_rng(0).integers(1, 99, shape).astype(dtype)


def vector_loops(module):
    """The text of each innermost loop that is to run in vectors, from after its head."""
    return [part.split("{", 1)[1].split("}")[0] for part in module.source.split("#pragma omp simd")[1:]]


def rolled(x):
    return np.roll(x, 3, 1) - np.roll(x, -1, 1)


def clamped(x):
    y = np.empty_like(x)
    for i in range(len(x)):
        for j in range(x.shape[1]):
            y[i, j] = x[i, max(j - 2, 0)] - x[i, min(j + 1, x.shape[1] - 1)]
    return y


def padded(x):
    return np.pad(x, ((0, 0), (2, 3)))


def off_the_diagonal(x):
    y = np.ones_like(x)
    for i in range(len(x)):
        for j in range(x.shape[1]):
            if i != j:
                y[i, j] = x[i, j]
    return y


def within_the_edges(x):
    y = np.zeros_like(x)
    for i in range(len(x)):
        for j in range(x.shape[1]):
            for b in range(j - 1, j + 2):
                if 0 <= b < x.shape[1]:
                    y[i, j] += x[i, b]
    return y


@pytest.mark.parametrize("function", [rolled, clamped, padded, off_the_diagonal, within_the_edges])
def test_the_interior_of_a_row_tests_nothing(function):
    module = on_the_host(function, "i32[M,N]")
    reading = [text for text in vector_loops(module) if "x[" in text]
    assert any(not any(sign in text for sign in ("%", "mod", "?", "if", "min", "max")) for text in reading)
    for n in 1, 2, 3, 4, 5, 67:
        np.testing.assert_array_equal(module(x := numbers(7, n)), function(x))


def test_a_window_inside_the_edges_of_a_fixed_size_has_no_loop():
    module = on_the_host(within_the_edges, x := numbers(3, 67))
    assert "for (long long b" not in module.source
    np.testing.assert_array_equal(module(x), within_the_edges(x))


def test_rows_of_three_run_side_by_side():
    def shares(x):
        return x / x.sum(1, keepdims=True), x.max(0)

    schedule = ps.trace(shares, "f64[N,3]").auto(target="cpu")
    assert "unroll" in {step.name for step in schedule.steps}
    for target, n in ("cpu", 1), ("cpu", 4099), ("sim", 67):
        x = numbers(n, 3, dtype=float)
        for found, expected in zip(schedule.compile(target=target)(x), shares(x), strict=True):
            np.testing.assert_allclose(found, expected, 1e-15)


def test_a_gathered_row_is_checked_once():
    module = on_the_host(lambda table, at: table[at], "i32[5,N]", "i64[M]")
    assert any("table[" in text and "ps::checked" not in text for text in vector_loops(module))
    table = numbers(5, 37)
    np.testing.assert_array_equal(module(table, np.array([4, -5, 2])), table[[4, -5, 2]])
    with pytest.raises(ps.DataError):
        module(table, np.array([4, 5]))


def follow(x):
    for _ in range(1, len(x)):
        x[0] = x[x[0]]


def test_a_subscript_that_the_loop_changes_is_checked_each_time():
    x = np.array([1, 2, 3, 4, 9])
    on_the_host(follow, "i64[N]")(x)
    assert x[0] == 9


def test_any_byte_but_zero_is_true():
    a, b = np.random.default_rng(0).choice(np.uint8([0, 1, 2, 128]), (2, 3, 67))
    both, count = ps.jit(lambda a, b: (a & b, (a | b).sum(1)), target="cpu")(a.view(bool), b.view(bool))
    np.testing.assert_array_equal(both, (a > 0) & (b > 0))
    np.testing.assert_array_equal(count, ((a > 0) | (b > 0)).sum(1))


def in_turn(x, at):
    for j in range(1, len(x)):
        if x[j - 1] > x[j]:
            x[j] = x[j - 1] - 7
        else:
            x[j] = 2 * x[j] - x[j - 1]
    for j in range(len(x)):
        x[j] += 1
        x[j] += x[at[j]]


def test_stores_join_unless_a_read_between_them_may_meet_the_first():
    found, expected, at = numbers(37), numbers(37), np.arange(37) // 2 * 2
    module = on_the_host(in_turn, found, at)
    module(found, at)
    in_turn(expected, at)
    assert module.source.count("x[j] =") == 1
    np.testing.assert_array_equal(found, expected)


def test_a_sweep_that_overwrites_its_pivots_needs_no_second_array():
    module = on_the_host(floyd_by_slices, "i32[N,N]")
    assert "tmp" not in module.executable.arrays
    module(found := numbers(37, 37))
    floyd_by_slices(expected := numbers(37, 37))
    np.testing.assert_array_equal(found, expected)


def test_an_exponential_that_is_read_twice_is_computed_once():
    def softmax(x):
        e = np.exp(x)
        return e / e.sum(1, keepdims=True)

    module = on_the_host(softmax, x := numbers(3, 65, dtype=float))
    assert module.source.count("::exp(x[") == 1
    np.testing.assert_allclose(module(x), softmax(x), 1e-13)


def leaky_sum(a, b):
    total = np.float32(0)
    for i in range(len(a)):
        for j in range(2):
            for k in range(6):
                total += 0 if a[i, j, k] > 0 else a[i, j, k] * b[i, j, k]
    return total


def chosen_pairs(a, b):
    y = np.empty_like(b)
    for i in range(len(a)):
        for j in range(2):
            for k in range(6):
                y[i, j, k] = 0 if a[i, j, k] > 0 else b[i, 1 - j, 5 - k]
    return y


@pytest.mark.parametrize("function", [leaky_sum, chosen_pairs])
@pytest.mark.parametrize("rows", [4, 67])
def test_interleaved_loads_that_a_choice_needs_reach_their_own_lanes(function, rows):
    a, b = numbers(rows, 4, 6, dtype=np.float32) - 50, numbers(rows, 2, 6, dtype=np.float32)
    program = ps.trace(function, a, b)
    for schedule in program.schedule(), program.auto(target="cpu"):
        np.testing.assert_array_equal(schedule.compile(target="cpu")(a, b), function(a, b))


def test_a_check_leaves_a_loop_in_vectors():
    def roots(x, out):
        for i in range(len(x)):
            out[i] = math.log(math.sqrt(x[i]))

    module = ps.trace(roots, "f64[N]", "f64[N]").auto(target="cpu").compile(target="cpu")
    innermost = module.source.rsplit("for (", 1)[1].split("}")[0]
    assert "sqrt" in innermost and "ps::checked" not in innermost and "asm" not in innermost
    x, out = np.arange(1.0, 5004), np.zeros(5003)
    module(x, out)
    np.testing.assert_allclose(out, np.log(x) / 2, rtol=1e-14)
    for at, value, name in (0, -1, "sqrt"), (5002, -1, "sqrt"), (4097, 0, "log"):
        with pytest.raises(ps.DataError, match=name):
            module(np.where(np.arange(5003) == at, value, x), out)


@pytest.mark.parametrize("specification", ["f64[70,5]", "f64[M,N]"])
def test_a_short_row_is_checked_without_lanes(specification):
    def roots(x):
        out = np.empty_like(x)
        for i in range(x.shape[0]):
            for j in range(x.shape[1]):
                out[i, j] = math.sqrt(x[i, j])
        return out

    module, x = on_the_host(roots, specification), numbers(70, 5, dtype=float)
    assert "lanes" not in module.source
    np.testing.assert_array_equal(module(x), np.sqrt(x))
    for row, column in enumerate(range(5), 65):
        bad = x.copy()
        bad[row, column] = -1
        with pytest.raises(ps.DataError, match="sqrt"):
            module(bad)


def test_a_loop_in_vectors_with_a_long_body_has_no_poll_inside():
    def waves(x):
        return np.sin(np.cos(np.tanh(x)))

    x = np.linspace(0, 1, 9 * 49).reshape(9, 7, 7)
    module = ps.trace(waves, "f64[N,7,7]").schedule().unroll("out.1").unroll("out.2").compile(target="cpu")
    np.testing.assert_allclose(module(x), waves(x), atol=1e-12)
