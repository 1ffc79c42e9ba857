"""Python loops, conditions and helper functions."""

import functools
import itertools
import math

import islpy as isl
import numpy as np
import pytest

from polysched.errors import ArgumentError, DataError
from polysched.frontend.trace import trace
from polysched.model.dtypes import FLOAT32
from polysched.testing.interpreter import interpret
from tests.support.tracing import agrees, check, sample, state_of

CASES = []


def case(function):
    """A function of two vectors of one length, which must trace with that length left open and no loop unrolled."""
    CASES.append(function)
    return function


@case
def descending(x, y):
    for i in range(len(x) - 2, -1, -1):
        x[i] += x[i + 1]


@case
def strided(x, y):
    for i in range(1, len(x), 3):
        y[i] = x[i - 1] * i
    for i in range(len(x) - 1, 0, -2):
        y[i] += y[i - 1]
    for i in reversed(range(0, len(x), 2)):
        x[i] += x[0]


@case
def wrapping(x, y):
    for i in range(len(x)):
        y[i] = x[i - 1] + x[-1 - i] + x[(i - 2) % len(x)] + x[i // 2]


@case
def triangular(x, y):
    for i in range(len(x)):
        for j in range(i + 1, min(i + 3, len(x))):
            y[j] -= x[i] * y[i]
        y[i] += x[:i] @ y[:i]
        part = x[i + 1 :] * 2
        y[i + 1 :] += part


@case
def tiles(x, y):
    for i in range(0, len(x), 2):
        y[i : i + 2] += x[i : i + 2].sum()


@case
def windows(x, y):
    for i in range(len(x)):
        y[i] = x[max(i - 1, 0) : i + 2].mean()


@case
def scalars(x, y):
    total, count = 0.0, 0
    for i in range(len(x)):
        old = total
        for j in range(i):
            total += x[j]
            count += 1
        y[i] = total - old + count
    return count


@case
def recurrence(x, y):
    a, b = 0, 1
    for i in range(len(x)):
        a, b = b, a + b
        y[i] = a


@case
def affine_conditions(x, y):
    for i in range(len(x)):
        if i == 0 or i == len(x) - 1:
            y[i] = 0
        elif i % 2:
            y[i] = x[i - 1]
        else:
            y[i] = x[i + 1]
        y[i] += x[i - 1] if 1 <= i <= 3 else 0
        if i > 1:
            near = i - 2
            value = x[i - 2]
        else:
            near = i
            value = 1
        y[i] *= x[near] + value


@case
def data_conditions(x, y):
    best, at = -np.inf, -1
    for i in range(len(x)):
        if x[i] > best:
            best = x[i]
            at = i
        if x[i] < 0:
            x[i] = -x[i]
            if y[i] > 0 and not x[i] > 1:
                y[i] = 5
        elif y[i] > 0 or x[i] > 1:
            y[i] = best
        else:
            for j in range(i):
                y[j] += at


@case
def short_circuits(x, y):
    for i in range(len(x)):
        if i + 1 < len(x) and x[i + 1] > 0:
            y[i + 1] += 1
        if i + 2 >= len(x) or x[i + 2] > 0:
            y[i] *= 2
        else:
            y[i + 2] *= 3
        flag = i + 1 < len(x) and x[i + 1] < 0
        y[i] += flag + (i in (1, 3))


@case
def skipping(x, y):
    total = 0
    for i in range(len(x)):
        if i == 1:
            continue
        total += 1
        if x[i] < 0:
            y[i] = 0
            continue
        total += x[i]
        y[i] = total


@case
def compaction(x, y):
    k = 0
    for value in x:
        if value > 0:
            y[k] = value
            k += 1
    return k


def clamp(value, low=-1, *, high=1):
    if value < low:
        return low
    if value > high:
        return high
    return value


def fetch(x, i):
    if i < 0 or i >= len(x):
        return 0
    return x[i]


def prefix(x, n):
    total = 0
    for i in range(n):
        total += x[i]
    return total


@case
def helpers(x, y):
    def twice(f, value):
        return f(f(value))

    for i in range(len(x)):
        y[i] = clamp(x[i], high=1.5) + fetch(x, i - 1) + prefix(x + 1, i) + twice(lambda v: v * x[i], 1)  # noqa: B023


@case
def builtins(x, y):
    for i, (a, b) in enumerate(zip(x, reversed(x.copy()), strict=True)):
        y[i] = max(a, b, 0) + min(a, 1) + abs(b) + math.exp(a) + math.floor(b) + round(a) + (-1) ** i + i / 2
    for i, j in enumerate(range(2, len(x), 2), 1):
        y[j] += sum(x[k] * i for k in range(j) if k != 1)


@case
def carried_arrays(x, y):
    u, v = x, y * 2
    for _ in range(len(x)):
        u, v = v - u[::-1], u
    return u + v


@case
def fresh_arrays(x, y):
    u = x.copy()
    for t in range(3):
        u[::2] = t
        new = u.copy()
        new[1:] += u[:-1]
        u = new
    u *= 2
    return u


@case
def swapping(x, y):
    for t in range(len(x)):
        y[1:] = x[:-1] + t
        x, y = y, x
    return x + 2 * y


@case
def rotating(x, y):
    z = np.ones_like(x)
    for _ in range(4):
        z[:] = 2 * y - x
        x, y, z = y, z, x
    x[:] += 1
    return z


@case
def tuples(x, y):
    parts = []
    for weight, shift in zip((0.25, 0.5), [1, 2], strict=True):
        parts.append(weight * x + shift)
    first, *rest = parts
    for a, b in itertools.product((1, 2), repeat=2):
        first = first * a + b
    return {"sum": functools.reduce(lambda a, b: a + b, [first, *rest]), "list": [part * 2 for part in map(abs, rest)]}


@case
def by_size(x, y):
    if len(x) > 2:
        y[2] = x[1]
    scale = 1 / len(x) if len(x) else 0.0
    return x * scale


@case
def on_whole_arrays(x, y):
    if x.sum() > 0:
        y += 1
        z = x * 2
    else:
        z = y
    with np.errstate(all="ignore"):
        return z + 1 if (z > 1).any() else z - 1


@case
def last_match(x, y):
    found = -1
    for i in range(len(x)):
        if x[i] > 0:
            found = i
    return found


@case
def assigned_under_a_flag(x, y, flag=False):
    for i in range(len(x)):
        if flag:
            extra = x[i]
        for j in range(2):
            t = x[i] + j
        y[i] = t + extra if flag else t


@case
def counters(x, y):
    k, back, pairs = 0, len(x), 0
    for i in range(len(x) // 2):
        back = back - 1
        for _ in range(2):
            y[k] += x[back]
            k += 1
        for _ in range(i):
            pairs += 1
        y[k - 2 : k] *= 2
    return k, back, pairs


@case
def grids(x, y):
    total = 0.0
    for i, j in itertools.product(range(len(x)), repeat=2):
        total += x[j]
        y[i] += total
    for at in np.ndindex(x.shape):
        x[at] += 1


@case
def numpy_integers(x, y):
    for i in np.arange(len(x)):
        y[i] = x[np.minimum(i + 1, len(x) - 1)] + x[np.clip(i - 1, 0, None)] + (1.5, 2.5, 4.0)[i % 3]
    for tile in range(int(np.ceil(len(x) / 4))):
        y[4 * tile] += x[: int(len(x) / 2)].sum() + math.floor(-len(x) / 3)


@case
def permuting(x, y):
    order = np.arange(len(x))
    for i in range(1, len(x)):
        y[i] = x[order[i - 1]]
        order[i - 1], order[i] = order[i], order[i - 1]
    return x[order]


@pytest.mark.parametrize("function", CASES)
def test_at_any_size(function):
    traced = trace(function, ("f32[N]", "f32[N]"), {})
    assert not traced.notes
    for n in range(7):
        agrees(traced.state, function, sample(n), sample(n, seed=1))
    check(function, sample(6, seed=2), sample(6, seed=3))


@pytest.mark.parametrize("function", [numpy_integers, grids, lambda x, y: x[np.arange(len(x)) - 1]])
def test_positions_that_no_data_decides_are_affine(function):
    state = state_of(function, "f32[N]", "f32[N]")
    elements = [access.element for statement in state.statements.values() for access in statement.accesses]
    assert elements and not any(element.children for element in elements)


def test_the_previous_value_of_a_carried_array_outlives_the_loop():
    def residual(x):
        for _ in range(len(x)):
            previous = x
            tail = x[1:]
            x = x[::-1] * 2
        return x - previous, tail + 1

    check(residual, sample(3))


def test_a_formula_is_not_trusted_past_a_write_or_past_its_loop():
    def count_into(counts, x):
        for i in range(len(x)):
            x[i] = x[counts[0]]
            counts[0] += 1

    def function(x):
        count_into(np.zeros(1, int), x[::-1])
        position = np.array(0)
        for i in range(len(x)):
            x[i] += x[position]
            position[()] = i
            before = np.maximum(i - 1, 0)
        return x[before]

    agrees(state_of(function, "f32[N]"), function, sample(4))


def test_loops_keep_their_names_and_values():
    def nest(A, i):
        for j in range(8, 1, -3):
            A[j] = i
        for j in range(2):
            for i in range(1):
                A[j, i] = 1

    state = state_of(nest, "f32[9,i]", 3)
    assert list(state.loops) == ["j", "A.0", "j#2", "i"]
    assert state.statements["S0"].domain.is_equal(
        isl.Set("[i] -> { S0[j, k] : j mod 3 = 2 and 2 <= j <= 8 and 0 <= k < i }")
    )
    assert state.statements["S1"].iterators == ("j", "i_2")


def test_an_accumulator_is_one_plain_scalar():
    def rows(A, y):
        for i in range(A.shape[0]):
            s = 0.0
            for j in range(A.shape[1]):
                s += A[i, j]
            y[i] = s

    state = check(rows, sample(2, 3), sample(2))
    assert (state.arrays["s"].dtype, state.arrays["s"].shape) == (FLOAT32, ())
    assert [statement.body.target.array for statement in state.statements.values()] == ["s", "s", "y"]


def test_a_value_that_changes_kind_has_its_first_iteration_peeled():
    def grow(A):
        total, best = 0, None
        for row in A:
            total += row
            best = row.copy() if best is None else np.maximum(best, row)
        for i in range(len(A)):
            if i > 0:
                A[i, 0] += previous  # noqa: F821
            previous = A[i, 1]  # noqa: F841
        return total, best * 1

    check(grow, sample(3, 2))
    with pytest.raises(ArgumentError, match="first iteration"):
        interpret(state_of(grow, "f32[M,2]"), sample(0, 2))


def test_names_outlive_their_loop():
    def last(x):
        for i in range(0, len(x), 2):
            row = x[i]
            for j in range(i + 1):
                t = row[0] * j
        return i, j, t, row + 1

    check(last, sample(6, 2))
    with pytest.raises(ArgumentError, match="after its loop"):
        interpret(state_of(last, "f32[M,2]"), sample(0, 2))


def test_a_loop_that_needs_its_index_in_python_is_unrolled():
    def taps(x):
        weights, parts = (1.0, -2.0, 1.0), []
        for k in range(3):
            parts.append(weights[k] * x[k : len(x) - 2 + k] / 2**k)
        stride = 1
        while stride < 4:
            x = x[::2] + x[1::2]
            stride *= 2
        return sum(parts), x

    check(taps, sample(8))
    (note,) = trace(taps, ("f32[8]",), {}).notes
    assert "unrolled" in note and "test_loops.py" in note


def test_bounds_become_requirements():
    def copy(x, y):
        for i in range(len(y)):
            y[i] = x[i + 1]

    state = state_of(copy, "f32[M]", "f32[N]")
    agrees(state, copy, sample(4), sample(3))
    agrees(state, copy, sample(0), sample(0))
    with pytest.raises(ArgumentError, match=r"a subscript at test_loops.py:\d+ needs"):
        interpret(state, sample(3), sample(3))
    for size in "N", "4":
        with pytest.raises(DataError, match=r"index i \+ 1 is out of bounds"):
            state_of(copy, f"f32[{size}]", f"f32[{size}]")


def test_no_fault_on_a_branch_that_is_not_taken():
    def lookup(x, at, y):
        for i in range(len(at)):
            if 0 <= at[i] < len(x):
                y[at[i]] += x[at[i]] + 2 ** at[i]
            if x[i] > 0:
                y[i] += x[i + 1]
            y[i] += x[at[i]] if i == 0 else 1

    x, at = np.array([1.0, 2, -3]), np.array([2, 99, -7])
    state = check(lookup, x, at, sample(3))
    with pytest.raises(DataError):
        interpret(state, abs(x), at, sample(3))


def test_rows_chosen_by_data():
    def histogram(A, at, out):
        for i in range(len(at)):
            row = out[at[i]]
            at[i] = 0
            row += A[i]
            row[0] = 1

    check(histogram, sample(3, 2), np.array([1, -1, 0]), sample(2, 2))


def test_flat_subscripts():
    def flat(x, y):
        for i in range(y.shape[0]):
            for j in range(y.shape[1]):
                y[i, j] = x[i * y.shape[1] + j] + (i * j > 2)
        for f in range(y.size):
            if f * f % 3 == 1:
                x[f] = 0

    check(flat, sample(12), sample(3, 4))
    state = state_of(flat, "f32[P]", "f32[M,N]")
    agrees(state, flat, sample(6), sample(2, 3))
    with pytest.raises(DataError):
        interpret(state, sample(5), sample(2, 3))


def test_assertions_become_requirements():
    def even(x, y):
        assert x.shape == y.shape, "shapes differ"
        if len(x) % 2:
            raise ValueError(f"{len(x)} is odd")
        return x[::2] + y[1::2]

    state = state_of(even, "f32[M]", "f32[N]")
    agrees(state, even, sample(4), sample(4))
    for sizes in (3, 3), (2, 4):
        with pytest.raises(ArgumentError):
            interpret(state, *map(sample, sizes))
    with pytest.raises(ArgumentError, match="is odd"):
        state_of(even, "f32[3]", "f32[3]")


def write_to_the_argument_then_rebind(x, y):
    for _ in range(len(x)):
        x[0] = 0
        x = x + 1


def write_to_a_shared_array(x, y):
    u = v = x + 1
    for _ in range(len(x)):
        u = u * 2
    u[0] = 0
    return u, v


def write_after_a_choice(x, y):
    z = x if x[0] > 0 else y
    z[0] = 0


def write_under_a_choice(x, y):
    z = x if x[0] > 0 else y
    y[0] = 0
    return z + 1


def write_through_two_copies(x, y):
    u = x + 1
    for i in range(len(x)):
        z = u if x[0] > 0 else y
        z = z if x[i] > 0 else x + 1
        z[0] = 0


def one_buffer_twice(x, y):
    new = np.empty_like(x)
    for _ in range(len(x)):
        new[:] = x[::-1]
        new[0] += x[0]
        x = new
    return x


@pytest.mark.parametrize(
    "function",
    [
        write_to_the_argument_then_rebind,
        write_to_a_shared_array,
        write_after_a_choice,
        write_under_a_choice,
        write_through_two_copies,
        one_buffer_twice,
    ],
)
def test_a_write_to_a_copy_reaches_the_array_that_it_stands_for(function):
    state = state_of(function, "f32[N]", "f32[N]")
    for sign in 1, -1:
        agrees(state, function, sample(5) * sign, sample(5, seed=1))
