"""The PyCUDA layer: on a GPU where there is one, and on the stand-in driver elsewhere."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from polysched.errors import ArgumentError, DataError, DeviceLimit
from polysched.model.index import ONE, index
from polysched.model.signature import ArrayResult, Results
from polysched.runtime import Module, release_memory, synchronize
from tests.support.handwritten import axpy, gather, numbers
from tests.support.stand_in import driver
from tests.support.stand_in import gpuarray as stand_in_arrays
from tests.support.stand_in.machine import stand_in


def test_gpuarrays_go_in_and_come_out(gpuarray):
    module = Module(axpy(), "cuda")
    for count in 100, 100, 1, 0:
        x, y = gpuarray.to_gpu(numbers(count)), gpuarray.to_gpu(numbers(count))
        z = module(1.0, x, module(2.0, x, y))
        assert type(z) is gpuarray.GPUArray
        np.testing.assert_array_equal(y.get(), 3 * numbers(count))
        np.testing.assert_array_equal(z.get(), 2 * numbers(count), strict=True)


def test_a_view_keeps_its_result_out_of_the_pool(gpuarray):
    program = axpy()
    views = ArrayResult("z", (index(3),), (index(2),), ONE), ArrayResult("y", (index(2),), (ONE,), index(4))
    module = Module(replace(program, signature=replace(program.signature, result=Results("tuple", views))), "cuda")
    x = gpuarray.to_gpu(numbers(8))
    of_result, of_argument = module(1.0, x, gpuarray.to_gpu(numbers(8)))
    gc.collect()
    module(5.0, x, gpuarray.to_gpu(numbers(8)))
    assert (of_result.get().tolist(), of_argument.get().tolist()) == ([-4, -8, -12], [10, 12])


def test_a_wrong_gpuarray_is_refused_after_a_right_one(gpuarray):
    module, memory, x = Module(axpy(), "cuda"), gpuarray.to_gpu(numbers(32)), gpuarray.to_gpu(numbers(8))
    module(0.0, memory[8:16], memory[:8])
    wrong = {"shares memory": memory[4:12], "4 bytes past": memory[9:17], "strides": memory[8:24:2], "shape": x[:7]}
    for message, value in {**wrong, "dtype": gpuarray.to_gpu(np.ones(8, np.int32))}.items():
        with pytest.raises(ArgumentError, match=message):
            module(1.0, value, memory[:8])
    for target in "sim", "cpu":
        with pytest.raises(ArgumentError, match="x is on a GPU"):
            Module(axpy(), target)(1.0, x, numbers(8))
    np.testing.assert_array_equal(memory.get(), numbers(32))


def test_host_and_device_arrays_mix(gpuarray):
    module, y = Module(axpy(), "cuda"), numbers(5)
    z = module(2.0, gpuarray.to_gpu(numbers(5)), y)
    np.testing.assert_array_equal(y, 3 * numbers(5))
    np.testing.assert_array_equal(module(1.0, numbers(5), z).get(), 2 * numbers(5))


def exported(array, **changes):
    return SimpleNamespace(__cuda_array_interface__={**array.__cuda_array_interface__, **changes}, owner=array)


def test_any_cuda_array_is_taken(gpuarray):
    module, x, y = Module(axpy(), "cuda"), gpuarray.to_gpu(numbers(5)), gpuarray.to_gpu(numbers(5))
    np.testing.assert_array_equal(module(2.0, exported(x, strides=None), exported(y)).get(), -3 * numbers(5))
    with pytest.raises(ArgumentError, match="read-only"):
        module(2.0, exported(x, strides=None), exported(y, data=(y.ptr, True)))


def test_a_fault_waits_for_the_next_synchronisation(gpuarray):
    module, x = Module(gather(), "cuda"), gpuarray.to_gpu(numbers(4))
    good, bad = (gpuarray.to_gpu(np.array(at, np.int32)) for at in ([3, 2, 1, 0], [0, 4, 4, 1]))
    module(x, bad)
    module(x, good)
    with pytest.raises(DataError, match="index of x"):
        synchronize()
    y = module(x, good)
    synchronize()
    assert y.get().tolist() == [4, 3, 2, 1]
    module(x, bad)
    with pytest.raises(DataError, match="index of x"):
        Module(axpy(), "cuda")(1.0, numbers(2), numbers(2))


def test_a_call_leaves_the_context_as_it_found_it(pycuda):
    module = Module(axpy(), "cuda")
    assert module(1.0, numbers(1), numbers(1)) == -2
    assert pycuda.driver.Context.get_current() is None
    context = pycuda.driver.Device(0).make_context()  # As `import pycuda.autoinit` does.
    try:
        x, y = pycuda.gpuarray.to_gpu(numbers(1)), pycuda.gpuarray.to_gpu(numbers(1))
        z = module(2.0, x, y)
        assert z.get() == -3 and pycuda.driver.Context.get_current() == context
    finally:
        context.pop()
    del z  # PyCUDA's own pool would abort here.
    assert module(3.0, numbers(1), numbers(1)) == -4
    context.detach()


def test_threads_need_no_context_of_their_own(pycuda):
    module = Module(axpy(), "cuda")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda a: module(float(a), numbers(40), numbers(40)), range(24)))
    for a, z in enumerate([*results, module(24.0, numbers(40), numbers(40))]):
        np.testing.assert_array_equal(z, -(a + 1) * numbers(40))


SCRIPT = """
import sys, threading, contextlib, importlib.util
from polysched.runtime import Module, targets
from tests.support.handwritten import axpy, numbers
from tests.support.stand_in.machine import stand_in

assert not {"pycuda", "cuda.bindings"} & set(sys.modules)
real = not isinstance(targets.probe(), str) and importlib.util.find_spec("pycuda")
with contextlib.nullcontext() if real else stand_in():
    module = Module(axpy(), "auto")
    first = threading.Thread(target=lambda: print(module(1.0, numbers(2), numbers(2))))
    first.start()
    first.join()
    print(module(2.0, numbers(2), numbers(2)), module.target)
"""


def test_a_process_whose_first_call_is_in_a_thread_exits_quietly(pytestconfig):
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[-2. -4.]\n[-3. -6.] cuda\n", "")


@pytest.mark.parametrize("torch_first", [True, False])
def test_pytorch_shares_the_context_and_gets_tensors_back(torch_first, pycuda, pytestconfig):
    if pycuda.driver is driver or not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")
    start = "import torch; t = torch.arange(1., 4, device='cuda')"
    call = "from polysched.runtime import Module; from tests.support.handwritten import axpy, numbers\n"
    call += "f = Module(axpy(), 'cuda'); f(1.0, numbers(3), numbers(3))"
    lines = [start, call] if torch_first else [call, start]
    lines.append("print(f(1.0, t, f(1.0, t, t * 2) * 2).tolist())")
    command = [sys.executable, "-c", "\n".join(lines)]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[5.0, 10.0, 15.0]\n"), done.stderr


# The stand-in keeps counts, and can be short of memory.


@pytest.fixture
def state():
    with stand_in() as package:
        package.driver.init()
        package.driver.Device(0).retain_primary_context().push()
        yield driver.state
        package.driver.Context.pop()


def test_a_repeated_call_only_launches(state):
    module = Module(axpy(), "cuda")
    x, y = stand_in_arrays.to_gpu(numbers(100)), stand_in_arrays.to_gpu(numbers(100))
    assert state.loads == 0
    for _ in range(10):
        module(1.0, x, y)
    assert (state.loads, state.allocations, state.launches, len(state.queue)) == (1, 3, 10, 10)
    module(1.0, x[:0], y[:0])
    assert state.launches == 10


def test_only_what_was_written_comes_back(state):
    Module(axpy(), "cuda")(1.0, numbers(100), numbers(100))
    assert state.copied_back == 2 * 400


def test_the_pool_gives_way_before_memory_runs_out(state):
    module, state.capacity = Module(axpy(), "cuda"), 3 * 8192
    module(1.0, numbers(1024), numbers(1024))
    np.testing.assert_array_equal(module(1.0, numbers(2048), numbers(2048)), -2 * numbers(2048))
    y = numbers(4096)
    with pytest.raises(DeviceLimit, match="needs 16384 bytes of free memory"):
        module(1.0, numbers(4096), y)
    np.testing.assert_array_equal(y, numbers(4096))
    gc.collect()
    release_memory()
    assert not state.memory
