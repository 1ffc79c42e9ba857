"""The host's threads: how many there are, and that a loop ends whoever runs its shares."""

import ctypes
import os
import platform
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import polysched as ps
from polysched.process import machine
from tests.support.processes import run_alone


def affine(x):
    return 3 * x + 1


def triangle(x):
    for i in range(len(x)):
        for j in range(i):
            x[i, j] += i


def workers():
    tasks = Path("/proc/self/task").iterdir()
    return [int(task.name) for task in tasks if (task / "comm").read_text() == "polysched\n"]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def call_both():
    x = np.arange(300_000.0)
    np.testing.assert_array_equal(ps.jit(affine, target="cpu")(x), affine(x))
    module = ps.trace(triangle, "f64[N,N]").schedule().bind(i="block.x").compile(target="cpu")
    assert "schedule(dynamic)" in module.source
    for n in 0, 1, 2, 301:
        module(x := np.ones((n, n)))
        np.testing.assert_array_equal(x, 1 + np.tril(np.arange(n)[:, None] * np.ones(n), -1))


def count_workers(expected):
    call_both()
    assert len(workers()) == int(expected)
    assert "libgomp" not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("threads", [1, 7])
def test_the_variable_sets_the_number_of_threads(threads):
    run_alone(count_workers, threads - 1, threads=threads)


def follow_the_mask():
    cores = os.sched_getaffinity(0)
    for mask in cores, {max(cores)}, cores:
        os.sched_setaffinity(0, mask)
        time.sleep(0.02)
        call_both()
        until(lambda: len(workers()) == machine.usable_cores() - 1)
        assert all(os.sched_getaffinity(worker) == mask for worker in workers())


def test_threads_follow_the_affinity_mask():
    run_alone(follow_the_mask, threads="")


def heed_a_quota():
    machine.quota_cores = lambda: 1
    count_workers(0)


def test_threads_heed_a_quota():
    run_alone(heed_a_quota, threads="")


def end_with_their_caller():
    (caller := threading.Thread(target=count_workers, args=[2])).start()
    caller.join()
    until(lambda: not workers())


def test_workers_end_with_their_calling_thread():
    run_alone(end_with_their_caller)


def go_on_without_the_workers():
    """A handler that never returns stands in for a core that another process has taken."""
    libc = ctypes.CDLL(None)
    call_both()
    libc.signal(signal.SIGUSR1, libc.pause)
    tgkill = {"x86_64": 234, "aarch64": 131}[platform.machine()]
    for worker in workers():
        assert libc.syscall(tgkill, os.getpid(), worker, signal.SIGUSR1) == 0
    until(lambda: all("SigPnd:\t" + "0" * 16 in Path(f"/proc/self/task/{x}/status").read_text() for x in workers()))
    call_both()


def test_a_loop_does_not_wait_for_workers_that_are_off_their_cores():
    run_alone(go_on_without_the_workers)


def share_the_rounding_mode():
    x, function = np.arange(1, 3_000_000) / 7, ps.jit(affine, target="cpu")
    nearest = function(x)
    ctypes.CDLL("libm.so.6").fesetround({"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()])  # Upwards.
    assert (affine(x) != nearest)[-1000:].any()
    for _ in range(5):
        np.testing.assert_array_equal(function(x), affine(x))


def test_workers_round_as_the_calling_thread_does():
    run_alone(share_the_rounding_mode)


def many_short_loops():
    def sweeps(a, b, steps):
        for _ in range(steps):
            b[1:] = a[:-1] + 1
            a[1:] = b[:-1] + 1

    function = ps.jit(sweeps, target="cpu")
    a, b = np.zeros((2, 40_000), np.int64)
    function(a, b, 10_000)
    assert "#pragma omp parallel for" in function.module(a, b, 10_000).source
    np.testing.assert_array_equal(a, np.minimum(np.arange(40_000), 20_000))


def test_no_share_is_lost_or_run_twice_among_more_threads_than_cores():
    run_alone(many_short_loops, threads=9)
