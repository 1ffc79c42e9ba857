"""Temporaries take turns in their buffers."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import polysched as ps
from polysched.lower.buffer_reuse import assign_buffers
from polysched.module import Module
from tests.support.handwritten import array, executable
from tests.support.tracing import sample


def relay(x, y):
    n = len(x)
    a, b, c, d, e = np.empty_like(x), np.empty_like(x), np.empty_like(x), np.empty_like(x), np.empty_like(x)
    for i in range(n):
        a[i] = x[i] + 1
    for i in range(n):
        b[i] = a[n - 1 - i] + a[i] * 2
    for i in range(n):
        c[i] = b[n - 1 - i] - b[i] * 3
    for i in range(n):
        d[i] = c[n - 1 - i] + c[i] * 2
    for i in range(n):
        e[i] = d[n - 1 - i] - d[i] * 3
    for i in range(n):
        y[i] = e[n - 1 - i] + e[i] * 2


def sweeps(x):
    n = len(x)
    a, b, total = np.empty_like(x), np.empty_like(x), np.zeros_like(x)
    for _ in range(3):
        for i in range(n):
            total[i] += x[i]
        for i in range(n):
            x[i] += total[n - 1 - i]
        for i in range(n):
            a[i] = x[n - 1 - i] + 1
        for i in range(n):
            x[i] -= a[n - 1 - i] * 2
        for i in range(n):
            b[i] = x[n - 1 - i] * 3
        for i in range(n):
            x[i] += b[n - 1 - i]


def kernel_by_kernel(function, *specs, target="sim"):
    """Each loop over `i` is a kernel, so that every temporary stays in global memory."""
    schedule = ps.trace(function, *specs).schedule()
    loops = [name for name in schedule.loops() if name != "_"]
    return schedule.bind(dict.fromkeys(loops, "block.x")).compile(target=target)


@pytest.mark.parametrize(("spec", "n"), [("i32[100]", 100), ("i32[N]", 0), ("i32[N]", 1), ("i32[N]", 37)])
def test_a_chain_of_five_temporaries_takes_the_memory_of_two(spec, n):
    x, y, expected = sample(n, dtype="i4"), np.empty(n, "i4"), np.empty(n, "i4")
    relay(x, expected)
    module = pickle.loads(pickle.dumps(kernel_by_kernel(relay, spec, spec)))
    assert module.traffic(x, y).temporary_bytes == 2 * x.nbytes
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("spec", ["i32[50]", "i32[N]"])
def test_in_a_host_loop_only_what_dies_in_each_iteration_is_shared(spec):
    x, expected = sample(50, dtype="i4"), sample(50, dtype="i4")
    sweeps(expected)
    assert kernel_by_kernel(sweeps, spec).traffic(x).temporary_bytes == 2 * x.nbytes
    np.testing.assert_array_equal(x, expected)


def test_every_target_gives_the_result(target):
    x, expected = sample(50, dtype="i4"), sample(50, dtype="i4")
    sweeps(expected)
    kernel_by_kernel(sweeps, "i32[N]", target=target)(x)
    np.testing.assert_array_equal(x, expected)


def test_the_driver_is_asked_for_two_buffers_and_the_arguments(mock):
    x, y = sample(1000, dtype="i4"), np.empty(1000, "i4")
    kernel_by_kernel(relay, x, y, target="cuda")(x, y)
    assert mock["cuMemAlloc"] == 4


def test_the_largest_of_those_that_take_turns_gives_the_size():
    lives = {"a": range(2), "b": range(1, 3), "c": range(2, 4), "d": range(3, 5)}
    assert assign_buffers({"a": 10, "b": 30, "c": 80, "d": 20}, lives) == {"a": "c", "b": "b", "c": "c", "d": "b"}


def two_in_one_buffer(second):
    source = f"""extern "C" __global__ void k0(float* large) {{ large[threadIdx.x] = 1; }}
    extern "C" __global__ void k1(float* small, float* y) {{ {second} }}"""
    arrays = [array("y", 32), array("large", 32, role="temporary"), array("small", 8, role="temporary")]
    return Module(replace(executable(source, arrays, "y"), lifetimes={"large": range(1), "small": range(1, 2)}), "sim")


def test_an_overrun_is_caught_though_the_buffer_goes_on():
    with pytest.raises(ps.SimulationError, match="small"):
        two_in_one_buffer("small[threadIdx.x] = 1;")(np.ones(32, "f4"))


def test_a_new_tenant_does_not_see_what_the_last_one_left():
    y = np.ones(32, "f4")
    assert two_in_one_buffer("y[threadIdx.x] = small[threadIdx.x % 8];").traffic(y).temporary_bytes == 128
    assert np.isnan(y).all()


@pytest.mark.parametrize("edge_blocks", [None, 4])
def test_traffic_is_counted_by_array_though_buffers_are_shared(edge_blocks):
    x, y = sample(100, dtype="i4"), np.empty(100, "i4")
    traffic = kernel_by_kernel(relay, x, y).traffic(x, y, edge_blocks=edge_blocks)
    assert traffic.bytes_by_array == {"x": 400, "y": 400, **dict.fromkeys("abcde", 1200)}
    assert traffic.transactions_by_array == {"x": 100, "y": 100, **dict.fromkeys("abcde", 300)}
