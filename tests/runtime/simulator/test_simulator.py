"""Each fault is planted in a kernel, beside a variant without it that must give the right answer."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from polysched.arguments.buffers import describe
from polysched.errors import InternalError, SimulationError
from polysched.model.dtypes import INT64
from polysched.model.signature import ArrayResult
from polysched.module import Module
from tests.support.handwritten import array, executable, numbers

HEAD = """
struct alignas(16) Four { float v[4]; };
extern "C" __global__ void __launch_bounds__(128) k(const float* __restrict__ x, float* __restrict__ y) {
  const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
"""


def layout(name, value, **fields):
    strides = [stride // 4 for stride in value.strides]
    return array(name, *value.shape, strides=strides, misalignment=describe(value).misalignment, **fields)


def module(body, x, y, blocks=1, threads=64, target="sim", **fields):
    arrays = [layout("x", x, **fields), layout("y", y, **fields)]
    return Module(executable(f"{HEAD}{body}\n}}", arrays, "y", (blocks,), (threads,)), target)


def run(body, x=None, y=None, **options):
    x, y = numbers(64) if x is None else x, np.full(64, np.nan, np.float32) if y is None else y
    module(body, x, y, **options)(x, y)
    return y


def fault(body, *arrays, **options):
    with pytest.raises(SimulationError) as caught:
        run(body, *arrays, **options)
    assert caught.value.kernel == "k"
    return f"{caught.value.kind}: {caught.value.detail}"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y[i] = x[i + 1];", "thread (63, 0, 0) of block (0, 0, 0) reads 4 bytes at byte 256 of x, which spans 256"),
        ("y[i - 1] = x[i];", "writes 4 bytes at byte -4 of y"),
        ("y[i] = x[i + (1LL << 40)];", "reads 4 bytes"),
        ("((float*)x)[i] = 1;", "of x, which the program only reads"),
        ("__shared__ float s[63]; s[t] = 1;", "subscript 63 of an array of type 'float [63]', at line 5"),
        ("__shared__ float s[32]; __shared__ float u[32]; float* p = s; p[t] = u[0];", "at byte 128 of shared s"),
        ("float r[4] = {}; r[t % 5] = x[i]; y[i] = r[0];", "thread (4, 0, 0) of block (0, 0, 0) uses subscript 4"),
        ("float r[2][2] = {}; y[i] = r[1][t - 1];", "uses subscript -1"),
    ],
)
def test_an_access_out_of_bounds_is_caught_before_it_happens(body, expected):
    memory = np.zeros(72, np.float32)
    found = fault(body, numbers(64), memory[4:68])
    assert found.startswith("out-of-bounds access") and expected in found
    assert not memory[:4].any() and not memory[68:].any()


def test_the_gaps_of_a_strided_view_are_out_of_bounds():
    x = numbers(512).reshape(16, 32)[::-2, 4:20:2]
    np.testing.assert_array_equal(run("y[i] = x[-64 * (i / 8) + 2 * (i % 8)];", x), x.ravel())
    assert "between its elements" in fault("y[i] = x[1];", x)
    assert "between its elements" in fault("y[i] = x[-64 + 16];", x)
    assert "between its elements" in fault("Four f = *(const Four*)x; y[i] = f.v[t % 4];", x)


def test_a_misaligned_vector_is_caught():
    body = "if (i < 16) *(Four*)(y + 4 * i) = *(const Four*)(x + 4 * i);"
    np.testing.assert_array_equal(run(body), numbers(64))
    assert fault(body, numbers(65)[1:]).startswith("misaligned access: thread (0, 0, 0) of block (0, 0, 0) reads 16")
    assert "writes 16" in fault(body, numbers(64), numbers(66)[2:])
    assert "of shared s" in fault("__shared__ __align__(16) float s[8]; if (!t) *(Four*)(s + 1) = *(const Four*)x;")


def test_a_vector_that_ends_outside_is_caught():
    assert "reads 16 bytes at byte 240 of x" in fault("if (!t) *(Four*)y = *(const Four*)(x + 60);", numbers(63))


REVERSE = "__shared__ float s[64]; s[t] = x[i]; %s y[i] = s[63 - t];"


@pytest.mark.parametrize("target", ["sim", "cpu"])
def test_a_barrier_orders_shared_memory(target):
    y = run(REVERSE % "__syncthreads();", numbers(192), numbers(192), blocks=3, target=target)
    np.testing.assert_array_equal(y, numbers(192).reshape(3, 64)[:, ::-1].ravel())


@pytest.mark.parametrize(
    ("body", "blocks", "expected"),
    [
        (REVERSE % "", 1, "of shared s, which thread (31, 0, 0) read with no barrier between"),
        (REVERSE % "__syncwarp();", 1, "of shared s"),
        (REVERSE % "__syncthreads();" + "s[t] = 0;", 1, "of shared s"),
        ("y[0] = 1;", 1, "thread (1, 0, 0) of block (0, 0, 0) writes 4 bytes at byte 0 of y, which thread (0, 0, 0)"),
        ("if (t < 2) y[0] += x[i];", 1, "which thread (0, 0, 0) wrote"),
        ("if (t == 0) y[0] += 1;", 2, "of block (1, 0, 0) reads 4 bytes at byte 0 of y, which another block wrote"),
        ("float v = y[1]; __syncthreads(); if (i == 64) y[1] = v + 1; if (!i) y[0] = v;", 2, "another block read"),
        ("float v = __shfl_xor_sync(~0u, y[t / 32 * 32], 1); y[i] = v;", 1, "read with no barrier"),
        ("y[i] = 1; float v = __shfl_xor_sync(~0u, 1.f, 1); if (!t) y[0] = y[1] + v;", 1, "wrote with no barrier"),
    ],
)
def test_a_race_is_caught(body, blocks, expected):
    found = fault(body, blocks=blocks)
    assert found.startswith("race") and expected in found


def test_a_race_through_two_arrays_that_overlap_is_caught():
    memory = numbers(65)
    assert fault("y[i] = x[i];", memory[:-1], memory[1:], overlap="m").startswith("race")
    memory = numbers(65)
    run("float v = x[i]; __syncthreads(); y[i] = v;", memory[:-1], memory[1:], overlap="m")
    np.testing.assert_array_equal(memory, [1, *numbers(64)])


def test_atomic_updates_race_with_plain_accesses_and_not_with_each_other():
    add = "atomicAdd(&y[0], x[i]);"
    assert run(add, y=np.zeros(64, np.float32), blocks=2, threads=32)[0] == numbers(64).sum()
    for body in f"if (!t) y[0] = 0; {add}", f"if (!t) y[1] = y[0]; {add}", f"{add} if (t == 63) y[1] = y[0];":
        assert fault(body).startswith("race")


def test_races_are_found_at_both_ends_of_a_huge_array():
    y = np.zeros(2**25, np.float32)
    run("y[i * (1 << 19) + 5] = 1;", numbers(64), y)
    assert y.sum() == 64
    assert fault("y[(1 << 25) - 1] = 1;", numbers(64), y).startswith("race")


def test_a_syncwarp_orders_its_own_warp():
    y = run("__shared__ float s[64]; s[t] = x[i]; __syncwarp(); float v = s[t ^ 1]; __syncwarp(); s[t] = 0; y[i] = v;")
    np.testing.assert_array_equal(y, numbers(64)[np.arange(64) ^ 1])


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("if (t < 40) __syncthreads();", "waits at line 5 for thread (40, 0, 0), which has ended"),
        ("if (t >= 40) __syncthreads();", "waits at line 5 for thread (0, 0, 0), which has ended"),
        ("if (t % 2) __syncthreads();\nelse __syncthreads();", "for thread (1, 0, 0), which waits at line 5"),
        ("if (t < 16) y[i] = __shfl_down_sync(~0u, x[i], 1);\n__syncthreads();", "(16, 0, 0), which waits at line 6"),
        ("y[i] = __shfl_sync(0xffff, x[i], 0);", "is not in the mask 0xffff"),
    ],
)
def test_a_divergent_barrier_is_caught(body, expected):
    found = fault(body)
    assert found.startswith("divergent barrier") and expected in found


def test_an_integer_division_by_zero_does_not_end_the_process():
    assert fault("y[i] = 7 / (t - 3);").startswith("division by zero: thread (3, 0, 0)")


def test_a_block_past_the_launch_bounds_is_refused():
    assert fault("", threads=256).startswith("bad launch")


def test_shuffles_follow_the_programming_guide(target):
    body = """
      const float v = x[i];
      y[i] = __shfl_sync(~0u, v, 11, 8);
      y[64 + i] = __shfl_up_sync(~0u, v, 2, 16);
      y[128 + i] = __shfl_down_sync(~0u, v, 3);
      y[192 + i] = __shfl_xor_sync(~0u, double(v), 5);
      y[256 + i] = t % 32 < 16 ? __shfl_sync(0xffff, v, 1) : __shfl_sync(0xffff0000, v, 31);
    """
    t = np.arange(64)
    sources = [t // 8 * 8 + 3, t - 2 * (t % 16 >= 2), t + 3 * (t % 32 < 29), t ^ 5, np.repeat([1, 31, 33, 63], 16)]
    np.testing.assert_array_equal(run(body, y=numbers(320), target=target), 1 + np.concatenate(sources))


def test_memory_that_nobody_wrote_is_poisoned():
    y = run("__shared__ float s[32]; y[i] = s[t]; s[t] = 1;", blocks=2, threads=32)
    assert np.isnan(y).all()
    assert np.isnan(run("if (t < 31) y[i] = __shfl_sync(~0u, x[i], 31);", y=numbers(31))).all()
    source = 'extern "C" __global__ void k(float* y) { y[threadIdx.x] = 1; }'
    y = Module(executable(source, [array("y", 33, role="result")], result=ArrayResult("y")), "sim")()
    np.testing.assert_array_equal(y, [*[1] * 32, np.nan])


def test_blocks_and_grids_have_three_dimensions(target):
    source = """extern "C" __global__ void k(int* y) {
      const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
      const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
      y[block * 105 + thread] = block * 105 + thread;
    }"""
    arrays = [array("y", 24 * 105, dtype="i32", role="result")]
    y = Module(executable(source, arrays, grid=(2, 3, 4), block=(7, 5, 3), result=ArrayResult("y")), target)()
    np.testing.assert_array_equal(y, np.arange(24 * 105))


def test_parameters_that_differ_from_the_source_are_our_own_fault():
    good = executable('extern "C" __global__ void k(int n) {}', [])
    kernel = replace(good.kernels[0], arguments=(replace(good.kernels[0].arguments[0], kind="fault", dtype=INT64),))
    with pytest.raises(InternalError, match="parameters of k"):
        Module(replace(good, kernels=(kernel,)), "sim")()


def test_threads_share_the_simulator():
    x = numbers(64 * 50)
    reverse = module(REVERSE % "__syncthreads();", x, x.copy(), blocks=50)

    def work(scale):
        y = np.empty_like(x)
        reverse(x * scale, y)
        return y

    with ThreadPoolExecutor(4) as pool:
        for scale, y in enumerate(pool.map(work, range(1, 17)), 1):
            np.testing.assert_array_equal(y, scale * x.reshape(50, 64)[:, ::-1].ravel())


def test_the_portable_fibers_work_too():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "a_barrier_orders"]
    environment = {**os.environ, "CXX": f"{os.environ.get('CXX', 'c++')} -DPORTABLE_FIBERS"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "2 passed" in done.stdout, done.stdout


def traffic(body, x, y, edge_blocks=None, **options):
    return module(body, x, y, **options).traffic(x, y, edge_blocks=edge_blocks)


def test_traffic_counts_bytes_widths_and_sectors():
    y = numbers(1024)
    body = "Four f = *(const Four*)(x + 4 * i); for (int n = 0; n < 4; ++n) y[4 * i + n] = 2 * f.v[n];"
    counted = traffic(body, numbers(1024), y, blocks=4)
    assert (counted.launches, counted.loaded_bytes, counted.stored_bytes, counted.global_bytes) == (1, 4096, 4096, 8192)
    assert (counted.load_widths, counted.store_widths) == ({16: 256}, {4: 1024})
    # Each of the four scalar stores touches every sector again.
    assert counted.transactions == 128 + 4 * 128 and counted.exact
    np.testing.assert_array_equal(y, 2 * numbers(1024))


@pytest.mark.parametrize(("pitch", "conflicts"), [(32, 32 * 31), (33, 0), (34, 32)])
def test_traffic_counts_bank_conflicts(pitch, conflicts):
    body = f"""__shared__ float s[32][{pitch}];
      for (int r = 0; r < 32; ++r) s[r][t] = x[32 * r + t];
      __syncthreads();
      for (int r = 0; r < 32; ++r) y[32 * r + t] = s[t][r];"""
    counted = traffic(body, numbers(1024), numbers(1024), threads=32)
    assert (counted.bank_conflicts, counted.shared_bytes, counted.transactions) == (conflicts, 8192, 256)


def test_a_huge_launch_runs_only_its_edges():
    count = 64 * 100_000 - 7
    x, y = np.zeros(count, np.float32), np.zeros(count, np.float32)
    counted = traffic(f"if (i < {count}) y[i] = x[i] + 1;", x, y, edge_blocks=3, blocks=100_000)
    assert counted.global_bytes == 8 * count and not counted.exact
    assert y[:192].all() and y[-185:].all() and y.sum() == 192 + 185
    with pytest.raises(SimulationError, match="out-of-bounds"):
        traffic("y[i] = x[i];", x, y, edge_blocks=1, blocks=100_000)
