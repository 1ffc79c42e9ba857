"""Long recurrences get a thread for each chunk, with coalesced accesses."""

from dataclasses import replace

import numpy as np

import polysched as ps
from benchmarks.cliff_programs import ema
from polysched.analysis.recurrences.transition import recurrence_in
from polysched.auto.gpu.serial.recurrence_nests import as_one_recurrence
from polysched.auto.plan import Plan

H100 = ps.Device(architecture=90, multiprocessors=132)


def returns(rewards, done):
    out, total = np.empty_like(rewards), np.zeros(rewards.shape[1], np.float32)
    for t in reversed(range(len(rewards))):
        total = rewards[t] + np.where(done[t], np.float32(0), 0.9 * total)
        out[t] = total
    return out


def test_one_long_recurrence_reads_its_input_twice():
    module = ps.trace(ema, "f32[N]", "f32").auto(device=ps.Device()).compile("sim")
    x, alpha = np.random.default_rng(0).uniform(1, 2, 20011).astype(np.float32), np.float32(0.01)
    counted = module.traffic(x, alpha)
    np.testing.assert_allclose(counted.result, ema(x, alpha), rtol=1e-5)
    assert counted.launches == 5 and 32 * counted.transactions < 1.6 * 2 * x.nbytes

    # An unstable filter overflows where the loop does, and is then NaN.
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(module(x, np.float32(2.5)), ema(x, np.float32(2.5)), rtol=1e-4)


def test_enough_columns_keep_their_blocks_and_read_once():
    random = np.random.default_rng(0)
    rewards, done = random.uniform(1, 2, (1001, 19)).astype(np.float32), random.random((1001, 19)) < 0.01
    counted = (
        ps.trace(returns, rewards, done).auto(device=ps.Device(multiprocessors=1)).compile("sim").traffic(rewards, done)
    )
    np.testing.assert_allclose(counted.result, returns(rewards, done), rtol=1e-5)
    assert counted.launches == 2 and counted.global_bytes < 1.05 * (2 * rewards.nbytes + done.nbytes)


def test_without_reassociation_the_loop_stays():
    schedule = ps.trace(ema, "f32[N]", "f32").auto(device=ps.Device(), reassociate=False)
    assert "`reassociate` is off" in schedule.notes[0]


def test_a_running_sum_is_left_to_the_scan_that_keeps_it_from_falling():
    schedule = ps.trace(np.cumsum, "f32[1024]").auto(device=ps.Device())
    assert schedule.steps[0].name == "carry"


def test_interleaved_recurrences_are_columns():
    def echo(x, y):
        for t in range(40, len(x)):
            y[t] = x[t] + y[t - 20] / 2 - y[t - 40] / 4

    schedule = ps.trace(echo, "f32[8000]", "f32[8000]").schedule(device=ps.Device())
    plan = Plan(schedule._state, {})
    loop = as_one_recurrence(plan, plan.state.loop("t"))
    assert len(recurrence_in(plan.state, loop).variables) == 2 and plan.iterations(["t.point"]) == 20


def test_the_sum_of_a_sliding_window_is_cut():
    def window(x):
        y, total = np.empty_like(x), np.float32(0)
        for t in range(len(x)):
            total += x[t]
            if t >= 20:
                total -= x[t - 20]
            y[t] = total
        return y

    x = np.random.default_rng(0).uniform(1, 2, 1001).astype(np.float32)
    schedule = ps.trace(window, x).auto(device=ps.Device())
    assert "split_recurrence" in [step.name for step in schedule.steps]
    np.testing.assert_allclose(schedule.compile("sim")(x), window(x), rtol=1e-5)


def test_a_note_names_the_variable_that_is_not_linear():
    def kalman(z, out):
        x, variance = np.float32(0), np.float32(1)
        for t in range(len(z)):
            x += variance * (z[t] - x)
            variance /= 1 + variance
            out[t] = x

    assert "unlike that of variance" in ps.trace(kalman, "f32[999]", "f32[999]").auto(device=ps.Device()).notes[0]


def names(function, *specification, device=H100):
    return [step.name for step in ps.trace(function, *specification).auto(device=device).steps]


def test_a_short_recurrence_is_cut_only_where_launches_are_cheap():
    slow = replace(H100, launch_nanoseconds=50_000)
    assert "split_recurrence" in names(ema, "f32[1000]", "f32")
    assert "split_recurrence" not in names(ema, "f32[1000]", "f32", device=slow)


def test_the_time_of_many_recurrences_has_no_jump():
    programs = (ps.trace(returns, f"f32[1000,{n}]", f"bool[1000,{n}]") for n in (16000, 17000))
    fewer, more = (program.auto(device=H100).estimate().seconds for program in programs)
    assert more < 1.25 * fewer


def test_the_zeros_that_a_recurrence_overwrites_are_trimmed():
    def decay(x):
        y = np.zeros_like(x)
        for t in range(1, len(x)):
            y[t] = x[t] + y[t - 1] / 2
        return y

    x = np.random.default_rng(0).uniform(1, 2, 2001).astype(np.float32)
    schedule = ps.trace(decay, x).auto(device=H100)
    assert "trim" in [step.name for step in schedule.steps]
    np.testing.assert_allclose(schedule.compile("sim")(x), decay(x), rtol=1e-5)
