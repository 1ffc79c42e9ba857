"""Long recurrences get a thread for each chunk, with coalesced accesses."""

import numpy as np

import polysched as ps
from polysched.analysis.recurrences.transition import recurrence_in
from polysched.auto.gpu.serial.recurrence_nests import as_one_recurrence
from polysched.auto.plan import Plan


def average(x, alpha):
    y = np.zeros_like(x)
    y[0] = x[0]
    for t in range(1, len(x)):
        y[t] = alpha * x[t] + (1 - alpha) * y[t - 1]
    return y


def returns(rewards, done):
    out, total = np.empty_like(rewards), np.zeros(rewards.shape[1], np.float32)
    for t in reversed(range(len(rewards))):
        total = rewards[t] + np.where(done[t], np.float32(0), 0.9 * total)
        out[t] = total
    return out


def test_one_long_recurrence_reads_its_input_twice():
    module = ps.trace(average, "f32[N]", "f32").auto(device=ps.Device()).compile("sim")
    x, alpha = np.random.default_rng(0).uniform(1, 2, 20011).astype(np.float32), np.float32(0.01)
    counted = module.traffic(x, alpha)
    np.testing.assert_allclose(counted.result, average(x, alpha), rtol=1e-5)
    assert counted.launches == 5 and 32 * counted.transactions < 1.6 * 2 * x.nbytes

    # An unstable filter overflows where the loop does, and is then NaN.
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(module(x, np.float32(2.5)), average(x, np.float32(2.5)), rtol=1e-4)


def test_enough_columns_keep_their_blocks_and_read_once():
    random = np.random.default_rng(0)
    rewards, done = random.uniform(1, 2, (1001, 19)).astype(np.float32), random.random((1001, 19)) < 0.01
    counted = (
        ps.trace(returns, rewards, done).auto(device=ps.Device(multiprocessors=1)).compile("sim").traffic(rewards, done)
    )
    np.testing.assert_allclose(counted.result, returns(rewards, done), rtol=1e-5)
    assert counted.launches == 2 and counted.global_bytes < 1.05 * (2 * rewards.nbytes + done.nbytes)


def test_without_reassociation_the_loop_stays():
    schedule = ps.trace(average, "f32[N]", "f32").auto(device=ps.Device(), reassociate=False)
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
