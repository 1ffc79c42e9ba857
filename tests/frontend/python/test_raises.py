"""`assert` and `raise` on data raise just where Python does, with its exception's name, message and line."""

import os
import pickle
import traceback

import numpy as np
import pytest

import polysched as ps
from polysched.frontend.trace import trace
from polysched.testing import interpret
from tests.support.tracing import all_symbolic, assert_same, state_of


class Drought(Exception):
    pass


def fail(why):
    raise Drought(why)


def positive(value):
    if value <= 0:
        raise ValueError("not positive")
    return value


def whole_array(x):
    assert (x > 0).all(), "dry"
    return np.sqrt(x)


def nothing_reads_it(x):
    for value in x:
        positive(value)


def branch_not_taken(x):
    for i in range(len(x)):
        if x[i] < 2:
            assert x[i] != 0, "zero"
        elif i > 1:
            raise RuntimeError("large and late")
        x[i] += 1


def last_of_a_chain(x):
    for i in range(len(x)):
        if x[i] > 2:
            weight = 2.0
        elif x[i] > 0:
            weight = 0.5
        else:
            raise NotImplementedError
        x[i] *= weight


def instead_of_a_return(x):
    if x[0] > 0:
        return x * 2
    raise ArithmeticError("first")


def around_a_list(x):
    rows = []
    for scale in 1, 2:
        if x[scale] > 0:
            rows.append(x * scale)
        else:
            error = TypeError("made first")
            raise error
    return np.stack(rows)


def after_a_search(x):
    for i in range(len(x)):
        if x[i] < 0:
            break
    else:
        raise RuntimeError("no root")
    return x[i]


def in_expressions(x):
    first = x[0] if x[0] > 0 else fail("first")
    if x[1] > 0 or fail("second"):
        first += 1
    x[2] > 0 or fail("third")
    return first


def partly_affine(x):
    total = 0.0
    for i in range(1, len(x)):
        if i > 0 and x[i - 1] != 0:
            step = x[i] / x[i - 1]
        else:
            raise ZeroDivisionError("ratio")
        total += step
    return total


def both_sides(x):
    if x.min() <= 0:
        if x.min() < 0:
            raise FloatingPointError("negative")
        raise OverflowError("zero")
    return x + 1


def before_an_index(x):
    for i in range(len(x)):
        at = int(x[i]) + 1
        assert at < len(x), "far"
        x[i] = x[at]


FUNCTIONS = [
    whole_array, nothing_reads_it, branch_not_taken, last_of_a_chain, instead_of_a_return, after_a_search,
    in_expressions, partly_affine, both_sides, before_an_index, around_a_list,
]  # fmt: skip
DATA = [[1.5, 1, 0.5], [3, 1, 1], [1, 0, 1], [1, 1, -1], [-1, 1, 1], [1, 1, 3], [0, -1, 3]]


def behaves_alike(function, run, data):
    """Returns whether Python has raised."""
    ours, theirs = np.array(data, float), np.array(data, float)
    try:
        expected = function(theirs)
    except Exception as error:
        line = traceback.extract_tb(error.__traceback__)[-1].lineno
        name, message = type(error).__name__, str(error).partition("\n")[0]  # pytest adds lines to an assertion's.
        with pytest.raises(ps.DataError) as caught:
            run(ours)
        assert str(caught.value) == f"{name}{message and ': '}{message}, at {os.path.basename(__file__)}:{line}"
        assert isinstance(caught.value, type(error)) or type(error) is Drought
        return True
    assert_same(run(ours), expected)
    assert_same(ours, theirs)
    return False


@pytest.mark.parametrize("function", FUNCTIONS)
def test_it_raises_where_python_does(function):
    example = (np.ones(3),)
    for symbolic in frozenset(), all_symbolic(function, example):
        state = trace(function, example, {}, symbolic=symbolic, specs=False).state
        raised = [behaves_alike(function, lambda x, state=state: interpret(state, x), data) for data in DATA]
        assert set(raised) == {False, True}


def in_turn(x):
    nothing_reads_it(x[:1])
    y = whole_array(x + 1)
    last_of_a_chain(x[1:])
    branch_not_taken(x)
    return y, partly_affine(x - 1.25)


def test_kernels_report_the_first_check_to_fail(target):
    run = ps.trace(in_turn, "f64[N]").auto(target=target).compile(target=target)
    data = [[1, 1, 1], [0, -2, 1], [1, -2, 1], [1, 0, 3], [1, 1, 3], [0.25, 1, 1], [1, 3, 1]]
    assert [behaves_alike(in_turn, run, each) for each in data] == [False, True, True, True, True, True, False]


@pytest.mark.parametrize("target", ["cuda", "cpu"])
def test_a_check_leaves_a_loop_parallel_and_takes_no_memory(target):
    schedule = ps.trace(last_of_a_chain, "f64[N]").auto(target=target)
    assert all(any(loop.binding for loop in place.loops) for place in schedule._state.places)
    assert list(schedule.compile(target="sim" if target == "cuda" else target).executable.arrays) == ["x"]


def collatz(starts):
    for i in range(len(starts)):
        n = np.int64(starts[i])
        assert n > 0, "never reaches 1"
        while n != 1:
            n = n // 2 if n % 2 == 0 else n + 1
            starts[i] += 1


def until_it_overflows(x):
    while True:
        x *= 2
        if x.max() > 1000:
            raise OverflowError("too large")


def test_a_raise_ends_a_loop_that_nothing_else_would(target):
    run = ps.jit(collatz, target=target)
    assert [behaves_alike(collatz, run, data) for data in ([7, 1, 9], [7, 0, 9])] == [False, True]
    assert behaves_alike(until_it_overflows, ps.jit(until_it_overflows, target=target), [1, 2])


def formatted(x, name):
    assert x[0] > 0, f"{name!r} of {len(x):03} has {x[0]:.2f}"
    if x[1] < 0:
        message = f"{name} has {x[1]}"
        raise ValueError(message)
    assert x[2] > 0, "%s has %g" % (name, x[2])  # noqa: UP031
    assert x[3] > 0, name + " has " + str(x[3])
    assert x[4] > 0


def test_a_message_keeps_the_source_of_what_only_the_run_knows():
    state = state_of(formatted, "f64[5]", "the sea")
    messages = "'the sea' of 005 has {x[0]}", "the sea has {x[1]}", "%s has %g", "the sea has {str(x[3])}"
    for at, message in enumerate([*messages, "`x[4] > 0` is false"]):
        with pytest.raises(ps.DataError) as caught:
            interpret(state, np.where(np.arange(5) == at, -1.0, 1.0), "the sea")
        assert f"Error: {message}, at " in str(caught.value)


def test_a_message_of_traced_values_has_no_other_use():
    def keyed(x):
        key = f"w{x[0]}"
        return x * {"w1.0": 2}.get(key, 3)

    with pytest.raises(ps.Unsupported, match="formats a traced value"):
        state_of(keyed, "f64[2]")


def test_a_check_of_scalars_comes_before_any_write():
    def scale(x, factor):
        x *= factor
        assert factor > 0

    x = np.ones(3)
    with pytest.raises(AssertionError) as caught:
        ps.jit(scale, target="cpu")(x, -2.0)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), x.tolist()) == (type(caught.value), str(caught.value), [1, 1, 1])


def test_a_message_stays_text_in_exported_code(tmp_path):
    def odd(x, alpha):
        assert alpha > 0, '*/ "\n#error ??/ \\'
        assert x[0] > 0, "'''\n#error é {0} %s \\"

    files = ps.trace(odd, "f64[2]", "f64").auto().compile(target="sim").export(tmp_path)
    for file in files:
        assert "\n#error" not in file.read_text()
        if file.suffix == ".py":
            compile(file.read_text(), file.name, "exec")
