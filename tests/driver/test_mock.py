"""The mock catches what it claims to: each fault is planted in hand-written CUDA or in calls of the driver."""

from dataclasses import replace

import numpy as np
import pytest

import polysched as ps
from polysched.module import Module
from polysched.runtime.cuda.driver import DEFAULT_STREAM, bindings, call
from tests.driver import control
from tests.support.device import Stream, on_gpu
from tests.support.handwritten import array, executable, numbers
from tests.support.machines import python

pytestmark = pytest.mark.mock


def kernel(body, threads=64):
    source = f'extern "C" __global__ void k(float* x) {{ const int t = threadIdx.x; {body} }}'
    return Module(executable(source, [array("x", threads)], "x", block=(threads,)), "cuda")


@pytest.mark.parametrize(
    ("body", "lacking"),
    [
        ("if (t > 1000) x[0] = __match_any_sync(~0u, t);", "the PTX instruction match.any.sync.b32"),
        ("x[t] = __ldcs(x + t);", "the PTX instruction ld.global.cs.f32"),
        ("x[t] = clock();", "the PTX name %clock"),
    ],
    ids=["an instruction that never runs", "a modifier", "a register"],
)
def test_unknown_ptx_is_reported(body, lacking):
    with pytest.raises(ps.ToolError, match="not supported"):
        kernel(body)(numbers(64))
    assert lacking in control.take_lacking()


SWALLOWS = """
from cuda.bindings import driver
def test_it():
    driver.cuInit(0)
    assert driver.cuCtxGetStreamPriorityRange()[0] != 0
"""


def test_an_unknown_call_fails_the_test_and_the_command_that_swallow_its_error(tmp_path):
    (path := tmp_path / "test_swallows.py").write_text(SWALLOWS)
    as_test, as_command = python("-m", "pytest", "-p", "tests.conftest", path), python("-c", f"{SWALLOWS}\ntest_it()")
    assert as_test.returncode == 1 and "the mock lacks this call (in cuCtxGetStreamPriorityRange)" in as_test.stdout
    assert as_command.returncode == 70 and "cuCtxGetStreamPriorityRange" in as_command.stderr


def test_code_that_lacks_a_barrier_or_a_wait_gives_a_wrong_result():
    exchange = "__shared__ float s[64]; s[t] = x[t]; {} x[t] = s[63 - t];"
    fetch = (
        "__shared__ float s[64]; const unsigned to = __cvta_generic_to_shared(s + t);"
        'asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.commit_group;" :: "r"(to), "l"(x + t));'
        "{} __syncthreads(); x[t] = s[63 - t];"
    )
    for body, wait in (exchange, "__syncthreads();"), (fetch, 'asm volatile("cp.async.wait_group 0;" ::: "memory");'):
        kernel(body.format(wait))(right := numbers(64))
        kernel(body.format(""))(wrong := numbers(64))
        assert right.tolist() == numbers(64)[::-1].tolist() and np.isnan(wrong).any()


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("x[t + 128] = 1;", "outside every allocation"),
        ("__shared__ float s[64]; s[t + (int)x[0]] = 1; __syncthreads(); x[t] = s[t];", "outside shared memory"),
        ("if (t % 2) __syncthreads(); else x[t] = __shfl_xor_sync(~0u, x[t], 1);", "waits for ever"),
    ],
)
def test_a_kernel_that_faults_ends_the_process_use_of_the_gpu(body, fault):
    done = python("-c", f"from tests.driver.test_mock import *; kernel({body!r})(numbers(64))")
    assert fault in done.stderr and "restart the process" in done.stderr


@pytest.mark.parametrize("sides", ["p, %2", "%2, p"])
def test_a_product_fuses_unless_it_names_a_rounding(sides):
    def gap(rounding):
        ptx = f"{{ .reg .f32 p; mul{rounding}.f32 p, %1, 0f3DCCCCCD; sub.f32 %0, {sides}; }}"
        kernel(f'asm("{ptx}" : "=f"(x[t]) : "f"(x[t]), "f"(x[t] * 0.1f));')(x := numbers(64))
        return x

    tenth = np.float32(0.1)
    error = numbers(64).astype(float) * float(tenth) - numbers(64) * tenth
    assert not gap(".rn").any()
    assert error.any() and gap("").tolist() == (error if sides == "p, %2" else -error).tolist()


def test_a_launch_needs_registers_for_all_its_threads():
    hungry = (
        "float v[100]; for (int n = 0; n < 100; ++n) v[n] = ((volatile float*)x)[n];"
        "for (int n = 0; n < 100; ++n) ((volatile float*)x)[t] = v[99 - n];"
    )
    module = kernel(hungry, 1024)
    assert module.resources()[0].registers > 64
    with pytest.raises(ps.ToolError, match="too many resources"):
        module(numbers(1024))
    (narrow,) = module.kernels
    Module(replace(module.executable, kernels=(replace(narrow, block=(128,)),)), "cuda")(numbers(1024))


def test_a_stream_that_does_not_wait_reads_old_values(gpuarray):
    x, writer, reader = gpuarray.to_gpu(numbers(2)), Stream(), Stream()
    call("cuCtxSynchronize")
    writer.fill_late(x, 7)
    reader.copy(x)
    assert reader.copies() == [[1, 2]]
    call("cuEventRecord", event := call("cuEventCreate", 0), writer.handle)
    call("cuStreamWaitEvent", reader.handle, event, 0)
    reader.copy(x)
    assert reader.copies() == [[1, 2], [7, 7]]


def test_handles_and_bytes_are_checked(gpuarray):
    x, stream, driver = gpuarray.to_gpu(numbers(2)), Stream(), bindings()
    assert driver.cuMemsetD32Async(x.ptr, 0, 3, DEFAULT_STREAM)[0].name == "CUDA_ERROR_INVALID_VALUE"
    assert driver.cuStreamSynchronize(12345)[0].name == "CUDA_ERROR_INVALID_HANDLE"
    with on_gpu(1):
        assert driver.cuStreamSynchronize(stream.handle)[0].name == "CUDA_ERROR_INVALID_HANDLE"
    with pytest.raises(ps.ToolError, match="cuStreamEndCapture"), stream.captured():
        assert driver.cuCtxSynchronize()[0]
