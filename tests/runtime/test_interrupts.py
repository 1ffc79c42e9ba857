"""Ctrl-C stops a call on the host. Each of these calls would take an age, so one that is not stopped is a hang."""

import _thread
import ctypes
import os
import signal
import threading
import time

import numpy as np
import pytest

import polysched as ps
from polysched.codegen.cpu import printer
from polysched.lower.cpu import polls
from tests.support.processes import run_alone

ENDLESS = 10**13


def serial(x, n):
    s = x[0]
    for _ in range(n):
        s = 1 / (s + 1)
    x[0] = s


def sweeps(a, b, n):
    for _ in range(n):
        b[1:-1] = (a[2:] + a[:-2]) / 2
        a[1:-1] = (b[2:] + b[:-2]) / 2


def nest(x, n):
    for i in range(len(x)):
        for _ in range(n):
            x[i] = 1 / (x[i] + 1)


def all_but_the_first(x, n):
    """With an element for each thread, the calling one has nothing to do."""
    for i in range(len(x)):
        for _ in range(min(min(i, 1) * ENDLESS, n)):
            x[i] = x[i] * 0.5 + 1


def with_a_temporary(x, n):
    row = np.empty(x.shape[1])
    for i in range(len(x)):
        row[:] = x[i]
        for _ in range(n):
            for j in range(1, len(row)):
                x[i, j] = x[i, j - 1] * 0.5 + row[j]


def ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def compiled(function, target, *specs):
    return ps.trace(function, *specs).auto(target=target).compile(target=target)


def check(module, function, *arguments):
    expected = [np.copy(x) if isinstance(x, np.ndarray) else x for x in arguments]
    wanted, found = function(*expected), module(*arguments)
    np.testing.assert_equal((found, *arguments), (wanted, *expected))


def interrupt(module, *arguments, how=ctrl_c, raises=KeyboardInterrupt):
    with pytest.raises(raises):
        (timer := threading.Timer(0.1, how)).start()
        module(*arguments)
    timer.join()


def stop_each_shape(target):
    for function in serial, nest:
        module = compiled(function, target, "f64[N]", "size")
        check(module, function, np.arange(6.0), 3)
        interrupt(module, np.ones(600), ENDLESS)
        check(module, function, np.arange(600.0), 3)

    module = compiled(sweeps, target, "f64[N]", "f64[N]", "size")
    check(module, sweeps, np.arange(9.0), np.ones(9), 2)
    length, steps = (40_000, ENDLESS) if target == "cpu" else (2_000_000, 3_000)
    interrupt(module, a := np.arange(length) % 7.0, np.ones(length), steps)
    left = a.copy()
    check(module, sweeps, np.arange(40_000) % 7.0, np.ones(40_000), 2)
    np.testing.assert_array_equal(a, left, "a thread ran on")


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_any_shape_of_loops_stops_and_the_next_call_is_right(target):
    run_alone(stop_each_shape, target)


def stop_another_threads_share():
    module = ps.trace(all_but_the_first, "f64[N]", "size").schedule().bind(i="block.x").compile(target="cpu")
    assert "#pragma omp parallel for schedule(static)" in module.source
    check(module, all_but_the_first, np.arange(6.0), 3)
    interrupt(module, np.ones(3), ENDLESS)
    check(module, all_but_the_first, np.arange(600.0), 3)


def test_a_loop_stops_though_the_calling_thread_has_done_its_share():
    run_alone(stop_another_threads_share)


def stop_a_product():
    def product(a, b):
        """Windows of a vector make huge operands out of little memory."""
        out = np.zeros((1000, 1000))
        for i in range(1000):
            for j in range(1000):
                for k in range(len(a) - 1000):
                    out[i, j] += a[i + k] * b[j + k]
        return out

    module = compiled(product, "cpu", "f64[N]", "f64[N]")
    assert (module(np.ones(1005), np.ones(1005)) == 5).all()
    interrupt(module, np.zeros(10**8), np.zeros(10**8))
    assert (module(np.ones(1007), np.ones(1007)) == 7).all()


def test_a_product_stops():
    run_alone(stop_a_product)


def stop_and_free():
    def allocated():
        heap = ctypes.CFUNCTYPE(type("Heap", (ctypes.Structure,), {"_fields_": [("n", ctypes.c_size_t * 10)]}))
        counts = heap(("mallinfo2", ctypes.CDLL(None)))().n
        return counts[4] + counts[7]  # In mapped blocks, and in the arenas.

    schedule = ps.trace(with_a_temporary, "f64[N,M]", "size").schedule().privatize("row").bind(i="block.x")
    module = schedule.compile(target="cpu")
    assert "ps::Scratch<double>" in module.source
    check(module, with_a_temporary, np.ones((3, 5)), 2)
    x, before = np.ones((3, 1 << 20)), allocated()
    interrupt(module, x, 10**9)
    assert allocated() - before < x[0].nbytes


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
def test_a_stopped_call_frees_its_temporaries():
    run_alone(stop_and_free)


def heed_handlers(target):
    module = compiled(nest, target, "f64[N]", "size")
    check(module, nest, np.arange(6.0), 3)
    endless = np.ones(600), ENDLESS
    interrupt(module, *endless, how=_thread.interrupt_main)  # As a notebook's kernel may.

    def on_the_second(number, _):
        heard.append(number)
        if len(heard) == 2:
            raise SystemExit
        threading.Timer(0.01, ctrl_c).start()

    heard = []
    signal.signal(signal.SIGINT, on_the_second)
    interrupt(module, *endless, raises=SystemExit)
    assert heard == [signal.SIGINT] * 2 and signal.getsignal(signal.SIGINT) is on_the_second

    def ignored_and_then_a_time_out():
        ctrl_c()
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGALRM)

    def time_out(*_):
        if target == "sim":
            with pytest.raises(ps.ToolError, match="in the middle of a kernel"):
                module(np.ones(6), 3)
        else:
            check(module, nest, np.arange(6.0), 3)
        raise TimeoutError

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, time_out)
    interrupt(module, *endless, how=ignored_and_then_a_time_out, raises=TimeoutError)

    # A call on another thread goes on, and does not keep the process from ending.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    (worker := threading.Thread(target=module, args=endless, daemon=True)).start()
    interrupt(time.sleep, 1000)
    worker.join(0.3)
    assert worker.is_alive()


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_the_handlers_of_signals_decide(target):
    run_alone(heed_handlers, target)


def stop_cuda_text():
    module = ps.trace(nest, "f64[N]", "size").auto(target="sim").compile(target="cpu")
    assert "__global__" in module.source
    check(module, nest, np.arange(6.0), 3)
    interrupt(module, np.ones(600), ENDLESS)
    check(module, nest, np.arange(6.0), 3)


def test_a_schedule_for_a_gpu_stops_on_the_host():
    run_alone(stop_cuda_text)


def test_a_short_program_has_no_polls():
    assert "_meter" not in ps.jit(lambda x: np.exp(x).sum(axis=0), target="cpu").module(np.ones((50, 50))).source


@pytest.mark.parametrize("seed", range(3))
def test_strips_run_each_iteration_once_and_in_order(seed, monkeypatch):
    random = np.random.default_rng(seed)
    start, step = int(random.integers(0, 9)), seed + 1

    def mixed(x, y, n):
        for i in range(start, len(x), step):
            y[i] += x[i] * 3
        for t in range(n):
            for i in range(start + 1, len(x) - t, step):
                x[i] = (x[i - 1] * 31 + x[i] + t) % 1009

    for module in polls, printer:
        monkeypatch.setattr(module, "QUANTUM", 256)
    module = ps.trace(mixed, "i64[N]", "i64[N]", "size").auto(target="cpu").compile(target="cpu")
    assert "_from = " in module.source
    for length in [*range(12, 80), *random.integers(80, 600, 10).tolist()]:
        check(module, mixed, random.integers(0, 1000, length), random.integers(0, 1000, length), 3)
