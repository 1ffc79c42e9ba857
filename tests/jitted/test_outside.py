"""`jit` when what the function reads from outside changes between calls, or shares memory with the call."""

import collections
import copy
import functools
import pickle
import subprocess
import sys
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest

import polysched as ps
from tests.support.outside import define

equal = functools.partial(np.testing.assert_array_equal, strict=True)


def test_each_call_sees_what_python_would(target):
    table, history = np.ones(3), collections.deque([1.0])
    times_table, x = functools.partial(np.multiply, table), np.arange(3.0)

    def scaled(x):
        return times_table(x) + sum(history) / len(history)

    jitted = ps.jit(scaled, target=target)
    for change in table.sum, lambda: table.fill(2), lambda: history.append(9.0):
        change()
        equal(jitted(x), scaled(x))


def weighted(weights, x, shift=0.0):
    return x * weights[0] + shift


def test_what_the_jitted_callable_itself_holds_is_watched():
    weights, table, x = [2], np.arange(3.0), np.arange(3.0)
    held = functools.partial(weighted, weights, shift=1.0)
    functions = held, functools.partial(np.multiply, table), functools.partial(np.clip, a_min=table, a_max=9)
    jitted = [ps.jit(function, target="sim") for function in functions]
    for change in weights.copy, lambda: (weights.insert(0, 3), table.fill(2)), lambda: held.keywords.update(shift=4.0):
        change()
        for ours, theirs in zip(jitted, functions, strict=True):
            equal(ours(x), theirs(x))


def test_an_array_that_a_partial_names_is_an_argument():
    shift, x = np.arange(300.0), np.ones(300)
    jitted = ps.jit(functools.partial(weighted, [2], shift=shift), target="sim")
    module = jitted.module(x)
    shift += 1
    equal(jitted(x), 2 + shift)
    assert jitted.module(x) is module


@pytest.mark.parametrize("weights", [[2], {0: 2}, collections.deque([2]), bytearray([2]), collections.UserList([2])])
def test_a_constant_argument_may_change_between_calls(weights):
    jitted, x, weights = ps.jit(weighted, target="sim"), np.arange(3.0), copy.copy(weights)
    for weights[0] in 2, 3, 2:
        equal(jitted(weights, x), weighted(weights, x))


def test_a_module_refuses_a_constant_that_has_changed():
    weights, x = [2], np.arange(3.0)
    module = ps.trace(weighted, weights, x).auto().compile(target="sim")
    equal(module(weights, x), 2 * x)
    weights[0] = 3
    with pytest.raises(ps.ArgumentError, match=r"specialised on \[2\]"):
        module(weights, x)


def test_a_module_refuses_an_object_whose_attributes_have_changed():
    config, x = SimpleNamespace(layer=SimpleNamespace(gain=2), unread=0), np.arange(3.0)
    module = ps.trace(lambda x, config: x * config.layer.gain, x, config).auto().compile(target="sim")
    config.unread = 1
    equal(module(x, config), 2 * x)
    copied, its_config = pickle.loads(pickle.dumps((module, config)))
    equal(copied(x, its_config), 2 * x)
    config.layer.gain = 3
    with pytest.raises(ps.ArgumentError, match="config has changed"):
        module(x, config)


STEPS = """
state = np.zeros(4)
holder = types.SimpleNamespace(parts={"state": state})

def after(x):
    x += 1
    return state * 2

def through_objects(x):
    before = holder.parts["state"].sum()
    x += 1
    return before + holder.parts["state"][::-1]

def running(x):
    for i in range(1, len(x)):
        x[i] = state[i - 1] + 1

def same(x):
    return x + (x is state)

def first(x):
    x += 1
    return x + state[0] + len(state)
"""


@pytest.mark.parametrize("name", ["after", "through_objects", "running", "same"])
def test_an_argument_may_also_be_a_global(name):
    ours, theirs = define(STEPS), define(STEPS)
    jitted = ps.jit(ours[name], target="sim")
    for is_global in False, True, True, False:
        mine, pythons = (names["state"] if is_global else np.zeros(4) for names in (ours, theirs))
        equal(jitted(mine), theirs[name](pythons))
        equal(mine, pythons)


@pytest.mark.parametrize("has_source", [True, False])
def test_a_global_that_is_the_argument_is_not_compiled_in(target, has_source):
    names = define(STEPS, has_source=has_source)
    jitted, state = ps.jit(names["after"], target=target), names["state"]
    module = jitted.module(state)
    for count in 1, 2:
        equal(jitted(state), np.full(4, 2.0 * count))
    assert jitted.module(state) is module


def test_a_written_argument_may_be_a_view_of_a_global_unless_a_program_keeps_that():
    ours, theirs = define(STEPS), define(STEPS)
    jitted = ps.jit(ours["after"], target="sim")
    for argument in "np.zeros(4)", "state[:]", "state[1:]", "np.zeros(4)":
        equal(jitted(eval(argument, ours)), theirs["after"](eval(argument, theirs)))
    with pytest.raises(ps.ArgumentError, match="x is written, but shares memory"):
        ps.trace(ours["after"], ours["state"])


def test_a_written_view_of_a_constant_is_refused_on_any_call():
    state = np.arange(4.0)

    def function(x):
        x += 1
        return x[0] + np.sort(state)

    jitted = ps.jit(function, target="sim")
    for _ in range(2):
        equal(jitted(np.zeros(3)), state + 1)
        with pytest.raises(ps.ArgumentError, match="x is written, but shares memory"):
            jitted(state[:3])
        state = state.copy()


def test_a_part_of_a_global_that_is_not_read_may_be_written():
    names = define(STEPS)
    equal(ps.jit(names["first"], target="sim")(names["state"][2:]), np.full(2, 5.0))


def test_a_result_is_a_view_of_a_global_where_pythons_is(target):
    holder = SimpleNamespace(table=np.arange(4.0))

    def parts(x):
        return x + 1, {"all": holder.table, "back": np.flip(holder.table), "new": holder.table.copy()}

    jitted = ps.jit(parts, target=target)
    for _ in range(2):
        for _ in range(2):
            total, found = jitted(np.ones(2))
            equal(total, np.full(2, 2.0))
            assert found["all"] is holder.table and not np.shares_memory(found["new"], holder.table)
            assert np.shares_memory(found["back"], holder.table) and found["back"].flags.writeable
        holder.table = holder.table.copy()


def test_a_result_that_is_part_of_a_global_stays_a_view_at_other_sizes():
    table = np.arange(6.0)
    jitted = ps.jit(lambda x: table[: len(x)], target="sim")
    for n in 2, 3, 4:
        equal(found := jitted(np.ones(n)), table[:n])
        assert np.shares_memory(found, table)


@pytest.mark.parametrize("has_source", [True, False])
def test_a_pickled_function_watches_its_own_copies(has_source):
    text = (
        "import collections, time\nG = collections.deque([2])\ndef f(x): return x * G[0]\ndef g(x): return time.time()"
    )
    names = define(text, {"__name__": "__main__"}, has_source=has_source)
    f, g, held = cloudpickle.loads(
        cloudpickle.dumps((ps.jit(names["f"], target="sim"), ps.jit(names["g"], target="sim"), names["G"]))
    )
    for held[0] in 2, 3:
        equal(f(np.arange(3.0)), np.arange(3.0) * held[0])
    with pytest.raises(ps.Unsupported, match="time"):
        g(np.ones(3))


def test_a_command_line_gets_pythons_answer_or_a_refusal():
    code = """
import numpy as np, polysched as ps
print(ps.jit(lambda x: x * 2 if isinstance(x, np.ndarray) else x, target="sim")(np.arange(3.0)).tolist())
try:
    ps.trace(lambda x: x + np.random.normal(size=2), "f64[2]")
except ps.Unsupported as error:
    print(error.construct)
"""
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert lines[0] == "[0.0, 2.0, 4.0]" and lines[1].endswith("normal")
