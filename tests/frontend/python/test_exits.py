"""`break`, `return` and `while` in traced loops, against Python itself."""

from random import Random

import numpy as np
import pytest

import polysched as ps
from polysched.frontend.trace import trace
from polysched.testing.random_programs import function_of
from tests.support.tracing import agrees, check, sample, state_of


def escape_times(x, y):
    for i in range(len(x)):
        z = 0.0
        for count in range(300):  # noqa: B007
            z = z * z + x[i]
            if abs(z) > 2:
                break
        y[i] = count


def escape_times_by_while(x, y):
    for i in range(len(x)):
        z, count = 0.0, 0
        while abs(z) <= 2 and count < 300:
            z = z * z + x[i]
            count += 1
        y[i] = count


def first_negative(x, y):
    for i, value in enumerate(x):
        if value < 0:
            return i
    return -1


def first_close_pair(x, y):
    for i in range(len(x)):
        for j in range(i + 1, len(x)):
            if abs(x[i] - x[j]) < 0.3:
                return i, j
    return -1, -1


def insertion_sort(x, y):
    for i in range(1, len(x)):
        key, j = x[i], i - 1
        while j >= 0 and x[j] > key:
            x[j + 1] = x[j]
            j -= 1
        x[j + 1] = key


def until_converged(x, y):
    for _ in range(300):
        better = (y + x) / 2
        if np.abs(better - y).sum() < 1e-2:
            break
        y = better
    else:
        x[:] = 0
    return y


def counted(x, y):
    i = len(x) - 1
    while i >= 0:
        y[i] += x[i]
        i -= 2
    return i


@pytest.mark.parametrize(
    "function",
    [escape_times, escape_times_by_while, first_negative, first_close_pair, insertion_sort, until_converged, counted],
)
def test_one_trace_serves_any_length(function):
    traced = trace(function, ("f64[N]", "f64[N]"), {})
    assert not any("unrolled" in note for note in traced.notes)
    for n in 0, 1, 6:
        agrees(traced.state, function, sample(n, dtype="f8"), sample(n, dtype="f8", seed=1))


def test_a_counted_while_is_a_plain_loop():
    schedule = ps.trace(counted, "f64[N]", "f64[N]").schedule()
    assert schedule.loops()["i"].parallel and not schedule.notes


def test_a_loop_that_stops_is_private_to_its_thread():
    x, found, expected = sample(40, dtype="f8") / 2, np.zeros(40), np.zeros(40)
    jitted = ps.jit(escape_times, target="sim")
    jitted(x, found)
    escape_times(x, expected)
    assert found.tolist() == expected.tolist()
    assert any(loop.binding for loop in jitted.schedule(x, found).loops().values())


def test_a_loop_on_constants_gives_constants():
    def padded(x):
        size = factorial = 1
        for k in range(1, 30):
            factorial *= k
            size += size < 7
        for k in range(100):
            if 3 * k > 10:
                break
        return np.zeros((size, k)) + x[0] / float(factorial)

    check(padded, sample(3, dtype="f8"))


def test_a_while_whose_bound_grows_is_not_counted_ahead():
    def grows(x):
        parts, i = [x], 0
        while i < len(parts):
            if i < 3:
                parts.append(parts[i] + 1)
            i += 1
        return parts

    check(grows, sample(3))


def random_block(rng, counters, depth):
    def element():
        return f"x[{rng.choice(counters or ['0'])}]"

    def test():
        return rng.choice([f"{element()} > {rng.randint(-6, 6)}", f"{rng.choice(counters or ['s'])} > 1", "s % 3 == 0"])

    def nested(head, inner, *tail):
        return [head, *(f" {line}" for line in [*random_block(rng, inner, depth - 1), *tail])]

    lines = []
    for _ in range(rng.randint(1, 3)):
        kind, name = rng.choice(["for", "while", "if", "exit", "exit", "plain"]), f"i{depth}"
        if depth and kind in ("for", "while"):
            stop = rng.choice(["len(x)", "3", *counters])
            if kind == "for":
                lines += nested(f"for {name} in {rng.choice([f'range({stop})'] * 3 + ['(2, 0)'])}:", [*counters, name])
            else:
                head = rng.choice([f"{stop} > {name}", f"{name} < {stop} and x[{name}] != {rng.randint(-3, 3)}"])
                loop = nested(f"while {head}:", [*counters, name], f"{name} += {rng.randint(1, 2)}")
                lines += [f"{name} = 0", *(line.replace("continue", "break") for line in loop)]
            lines += nested("else:", counters) if rng.random() < 0.2 else []
            lines += [f"s += {name}"] * (stop == "3" or kind == "while")
        elif depth and kind == "if":
            lines += nested(f"if {test()}:", counters)
        elif kind == "exit" and counters:
            lines.append(f"if {test()}: {rng.choice(['break', 'break', 'continue', f'return s + {counters[-1]}'])}")
        else:
            lines.append(rng.choice([f"s += {element()}", f"{element()} -= s % 5", "s += 1"]))
    return lines


@pytest.mark.parametrize("seed", range(25))
def test_random_control_flow(seed):
    lines = ["s = x[0]", *random_block(Random(seed), [], 3), "return s"]
    function = function_of("def f(x):\n" + "".join(f" {line}\n" for line in lines))
    state = state_of(function, "i64[N]")
    for data in range(3):
        agrees(state, function, sample(5, dtype="i8", seed=data))
