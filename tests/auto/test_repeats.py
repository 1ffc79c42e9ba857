"""Code that a trace writes out many times is scheduled once: copies as a loop, and layers as calls of a routine."""

import os
import pickle

import numpy as np
import pytest

import polysched as ps
from benchmarks.whole_programs import gpt2, gpt2_inputs, kmeans_by_means
from polysched.testing import interpret

RANDOM = np.random.default_rng(0)


def names(schedule):
    return [step.name for step in schedule.steps]


def network(x, picks, *weights):
    for w in weights:
        x = np.tanh(x @ w)[:, picks] + x.sum(1)[:, None] / 64
    return x


def network_inputs(rows, layers=8):
    weights = RANDOM.normal(size=(layers, 6, 6)).astype(np.float32) / 3
    return RANDOM.normal(size=(rows, 6)).astype(np.float32), np.array([5, 0, 1, 1, 3, 2]), *map(np.copy, weights)


def test_the_clusters_of_a_k_means_become_a_loop(target):
    points = RANDOM.normal(size=(37, 3))
    fast, arguments = ps.jit(kmeans_by_means, target=target), (points, points[:5].copy(), 3)
    for found, expected in zip(fast(*arguments), kmeans_by_means(*arguments), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-12)
    assert names(fast.schedule(*arguments))[0] == "roll"


def test_layers_call_one_routine_at_any_size_and_report_their_faults(target):
    fast = ps.jit(network, target=target)
    for rows in 5, 1, 0, 19:
        arguments = network_inputs(rows)
        np.testing.assert_allclose(fast(*arguments), network(*arguments), rtol=1e-4, atol=1e-5)
    kernels = [kernel.name for kernel in fast.module(*arguments).kernels]
    assert "extract" in names(fast.schedule(*arguments)) and len(set(kernels)) <= len(kernels) / 2

    arguments[1][2] = 6
    with pytest.raises(ps.DataError, match=r"test_repeats\.py"):
        fast(*arguments)
        ps.synchronize()


def test_a_routine_may_hold_a_loop_that_data_ends(target):
    def settle(x, *weights):
        for w in weights:
            x = x @ w
            while np.abs(x).max() > 1:
                x = x / 2
        return x

    x, _, *weights = network_inputs(300, 6)
    fast, weights = ps.jit(settle, target=target), [w * 9 for w in weights]
    np.testing.assert_allclose(fast(x, *weights), settle(x, *weights), rtol=1e-3, atol=1e-5)
    assert fast.schedule(x, *weights).routines


def test_each_layer_and_head_of_a_transformer_is_compiled_once(monkeypatch):
    arguments = gpt2_inputs(5, width=16, tokens=5, words=11)
    schedule = ps.trace(gpt2, *arguments, heads=4).auto("cpu")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})  # Three compilers share the routines.
    module = schedule.compile("cpu")
    assert names(schedule)[:2] == ["roll", "extract"]
    assert repr(schedule).count("maximum(") == 1
    np.testing.assert_allclose(module(*arguments, heads=4), gpt2(*arguments, heads=4), rtol=1e-4, atol=1e-5)


def test_a_schedule_of_routines_replays_pickles_shows_and_goes_further():
    arguments = network_inputs(5)
    program = ps.trace(network, *arguments)
    schedule = program.auto(device=ps.Device())
    source = schedule.compile("sim").source
    for again in program.replay(schedule.steps.to_json()), pickle.loads(pickle.dumps(schedule)):
        assert again == schedule and again.compile("sim").source == source
    assert repr(schedule).count("def routine") == len(schedule.routines) < 8
    assert str(schedule.steps[-1]).startswith(f"within({len(schedule.routines) - 1}, ")

    cut = program.schedule().apply(schedule.steps[0])
    loop = next(iter(cut.routines[1].loops()))
    further = cut.split(loop, 2)
    assert further == cut.within(1, "split", [loop, 2]) != cut
    assert further.made["outer"][0] in further.routines[1].loops()
    np.testing.assert_allclose(further.compile("sim")(*arguments), network(*arguments), rtol=1e-4, atol=1e-5)
    with pytest.raises(ps.ArgumentError, match="names parts of 0 routines"):
        cut.split("absent", 2)


def test_copies_that_write_apart_in_one_array_are_rolled():
    def row_sums(x, y):
        for k in (0, 1, 2, 3):
            y[:, 2 * k : 2 * k + 2] = (x[3 - k] > k).sum(1)[:, None]

    x = RANDOM.integers(5, size=(4, 3, 7))
    found, expected = np.full((2, 3, 8), -1)
    rolled = ps.trace(row_sums, x, found).schedule().roll({"tmp.0": 2})
    assert len(rolled.made["copies"]) == 2
    interpret(rolled, x, found)
    row_sums(x, expected)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("step", "reason"), [(1, "finds no independent copy"), (2, "would let copies overtake one another at y")]
)
def test_copies_that_depend_on_one_another_are_refused(step, reason):
    def chain(x, y):
        for k in (0, 1, 2, 3):
            y[k + step] = (x * y[k]).sum()

    with pytest.raises(ps.IllegalSchedule, match=reason):
        ps.trace(chain, "f32[8]", "f32[6]").schedule().roll({"S0": 3})
