"""Memory that runs out, kernels that fault, drivers that are too old, and forks."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import polysched as ps
from polysched.module import Module
from polysched.runtime.cuda import nvrtc
from tests.support.device import on_gpu, values_of
from tests.support.handwritten import axpy, gather, numbers
from tests.support.machines import fresh_start, printed_by


def test_bad_data_waits_for_the_next_synchronisation(gpuarray):
    module, x = Module(gather(), "cuda"), gpuarray.to_gpu(numbers(4))
    good, bad = (gpuarray.to_gpu(np.array(at, np.int32)) for at in ([3, 2, 1, 0], [0, 4, 4, 1]))
    module(x, bad)
    module(x, good)
    with pytest.raises(ps.DataError, match="index of x"):
        ps.synchronize()
    y = module(x, good)
    ps.synchronize()
    assert y.get().tolist() == [4, 3, 2, 1]
    module(x, bad)
    with pytest.raises(ps.DataError, match="index of x"):
        Module(axpy(), "cuda")(1.0, numbers(2), numbers(2))


def test_each_thread_hears_of_its_own_bad_data(pycuda):
    module = Module(gather(), "cuda")

    def outcome(number):
        try:
            return module(numbers(4), np.int32([3, 2, 1, 4 * (number % 2)])).tolist()
        except ps.DataError:
            return None

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(outcome, range(400))) == [[4, 3, 2, 1], None] * 200


def outer(x):
    return x[:, None] * x


def test_a_result_larger_than_the_gpu_is_refused_and_later_calls_work(library):
    jitted = ps.jit(outer)
    with pytest.raises(ps.DeviceLimit, match=f"needs {4 << 40} bytes of free memory"):
        jitted(library.array(numbers(1 << 20)))
    np.testing.assert_array_equal(values_of(jitted(library.array(numbers(5)))), outer(numbers(5)))


def test_the_pool_gives_way_before_memory_runs_out(pycuda, mock):
    module = Module(axpy(), "cuda")
    module(1.0, numbers(1), numbers(1))
    ps.release_memory()
    with on_gpu(0):
        free, total = pycuda.driver.mem_get_info()
    mock.set("MEMORY_BYTES", total - free + 3 * 8192)
    module(1.0, numbers(1024), numbers(1024))
    np.testing.assert_array_equal(module(1.0, numbers(2048), numbers(2048)), -2 * numbers(2048))
    y = numbers(4096)
    with pytest.raises(ps.DeviceLimit, match="needs 16384 bytes of free memory"):
        module(1.0, numbers(4096), y)
    np.testing.assert_array_equal(y, numbers(4096))
    gc.collect()
    ps.release_memory()
    assert mock["bytes"] == 0


@pytest.mark.parametrize("failing", ["cuModuleLoadDataEx", "cuLaunchKernel"])
def test_a_driver_that_is_out_of_memory_says_so_and_later_calls_work(failing, mock):
    module = Module(replace(axpy(), source=f"{axpy().source}\n// out of memory in {failing}"), "cuda")
    mock.set(failing, 2)
    with pytest.raises(ps.ToolError, match=rf"{failing} gave CUDA_ERROR_OUT_OF_MEMORY.*release_memory"):
        module(1.0, numbers(2), numbers(2))
    mock.restore()
    assert module(1.0, numbers(2), numbers(2)).tolist() == [-2, -4]


def test_a_driver_that_is_older_than_nvrtc_is_named(mock):
    with fresh_start():
        mock.set("DRIVER_VERSION", 11080)
        with pytest.raises(ps.ToolError, match=f"supports CUDA 11.8, and cannot load what NVRTC {nvrtc.version()}"):
            Module(axpy(), "cuda")(1.0, numbers(2), numbers(2))


KERNEL_FAULT = """
from dataclasses import replace
import polysched as ps
from polysched import Module
from polysched.runtime.cuda.contexts import current_context
from tests.support.handwritten import axpy, numbers

stray = Module(replace(axpy(), source=axpy().source.replace("z[i] =", "{access} =")), "cuda")
for attempt in stray, Module(axpy(), "cuda"), lambda *_: ps.synchronize():
    try:
        attempt(1.0, numbers(2), numbers(2))
    except ps.ToolError as error:
        print(current_context(), error)
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("access", "cause"),
    [("z[i + (1ll << 40)]", "an illegal memory access"), ("*(float*)((char*)z + n)", "misaligned address")],
)
def test_a_fault_in_a_kernel_is_named_then_and_in_every_later_call(access, cause, tmp_path):
    lines = printed_by(KERNEL_FAULT.format(access=access), tmp_path)
    assert len(lines) == 3
    assert all(line.startswith("0 ") and cause in line and "restart the process" in line for line in lines)


FORKS = """
import multiprocessing
import numpy as np
import polysched as ps

def double(x):
    return 2 * x

def work():
    ps.synchronize()
    try:
        jitted = ps.jit(double)
        print(jitted(np.ones(2)), jitted.module(np.ones(2)).target, flush=True)
    except ps.ToolError as error:
        print(error, flush=True)

def in_worker(method):
    worker = multiprocessing.get_context(method).Process(target=work)
    worker.start()
    worker.join()
    assert worker.exitcode == 0

if __name__ == "__main__":
    {before}
    in_worker("fork")
    in_worker("spawn")
    work()
"""

SCHEDULING = (
    'program = ps.trace(double, "f32[N]"); program.schedule(); program.auto().compile().resources(); '
    "ps.jit(double).module(np.ones(3)); ps.synchronize(); ps.release_memory()"
)


@pytest.mark.gpu
def test_scheduling_and_compiling_do_not_spoil_a_fork(tmp_path):
    lines = printed_by(FORKS.format(before=SCHEDULING), tmp_path, POLYSCHED_CACHE_DIR=str(tmp_path))
    assert lines == ["[2. 2.] cuda"] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("before", ["ps.jit(double)(np.ones(2))", "import pycuda.driver; pycuda.driver.init()"])
def test_a_fork_after_the_gpu_was_used_is_told_the_cure(before, tmp_path):
    forked, *others = printed_by(FORKS.format(before=before), tmp_path)
    assert "was forked from one that had used the GPU" in forked and '"spawn"' in forked
    assert others == ["[2. 2.] cuda"] * 2
