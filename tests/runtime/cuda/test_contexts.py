"""Which context and which GPU a call runs on, what it leaves current, and what it keeps alive."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

import polysched as ps
from polysched.arguments.buffers import describe
from polysched.module import Module
from polysched.runtime.cuda import context_state
from polysched.runtime.cuda.contexts import current_context, pointer_attribute, primary_context
from polysched.runtime.cuda.driver import call
from tests.driver import control
from tests.support.device import Stream, on_gpu, own_context, values_of
from tests.support.handwritten import axpy, gather, numbers
from tests.support.libraries import set_device
from tests.support.machines import printed_by


def gpu_of(array):
    return pointer_attribute("DEVICE_ORDINAL", describe(array).address)


def unseen(label):
    return Module(replace(axpy(), source=f"{axpy().source}\n// {label}"), "cuda")


def test_a_call_leaves_the_context_as_it_found_it(pycuda):
    module = Module(axpy(), "cuda")
    assert module(1.0, numbers(1), numbers(1)) == -2 and not current_context()
    with own_context(pycuda) as context:
        z = module(2.0, pycuda.gpuarray.to_gpu(numbers(1)), pycuda.gpuarray.to_gpu(numbers(1)))
        assert z.get() == -3 and current_context() == context.handle and pycuda.driver.Context.get_current() == context
    del z  # PyCUDA's own pool would abort here.
    assert module(3.0, numbers(1), numbers(1)) == -4


def test_threads_need_no_context_of_their_own(pycuda):
    module = Module(axpy(), "cuda")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda a: module(float(a), numbers(40), numbers(40)), range(24)))
    for a, z in enumerate([*results, module(24.0, numbers(40), numbers(40))]):
        np.testing.assert_array_equal(z, -(a + 1) * numbers(40))


@pytest.mark.parametrize("tensor_first", [True, False])
def test_arrays_of_two_contexts_are_waited_for_in_both(tensor_first, pycuda, library_named):
    torch, module = library_named("torch"), Module(axpy(), "cuda")
    with on_gpu(0):
        tensor, stream = torch.array(numbers(2)), Stream()
    with torch.using(stream), own_context(pycuda):
        array, default = pycuda.gpuarray.to_gpu(numbers(2)), Stream.default()
        x, y = (tensor, array) if tensor_first else (array, tensor)
        module(0.0, x, y)
        default.fill_late(array, 5)
        stream.fill_late(tensor, 10)
        module(1.0, x, y)
        (default if tensor_first else stream).copy(y)
        assert (default if tensor_first else stream).copies() == [[15, 15]]


def test_a_wait_leaves_the_context_of_another_thread_alone(pycuda, mock):
    """That thread could destroy it meanwhile."""
    with ThreadPoolExecutor(1) as other:
        context = other.submit(pycuda.driver.Device(0).make_context).result()
        x, y = other.map(pycuda.gpuarray.to_gpu, [numbers(2), numbers(2)])
        queued = other.submit(Module(axpy(), "cuda"), 1.0, x, y).result()
        ps.synchronize()
        assert mock["queued"] > 0
        other.submit(ps.synchronize).result()
        assert mock["queued"] == 0 and values_of(queued).tolist() == [-2, -4]
        other.submit(lambda: (context.pop(), context.detach())).result()


def test_an_array_of_a_destroyed_context_is_refused(pycuda):
    with own_context(pycuda):
        x = pycuda.gpuarray.to_gpu(numbers(2))
    with pytest.raises(ps.ArgumentError, match="x lies in no GPU's memory"):
        Module(axpy(), "cuda")(1.0, x, numbers(2))


def test_contexts_that_come_and_go_leave_no_state(pycuda):
    module = Module(axpy(), "cuda")
    for number in range(4):
        with own_context(pycuda):
            assert module(float(number), numbers(1), numbers(1)) == -1 - number
    ps.synchronize()
    assert all(state.is_primary for state in context_state._states.values())


FIRST_CALL_IN_A_THREAD = """
import sys, threading
from polysched import Module
from tests.support.handwritten import axpy, numbers

assert not {"pycuda", "cuda.bindings"} & set(sys.modules)
module = Module(axpy(), "auto")
first = threading.Thread(target=lambda: print(module(1.0, numbers(2), numbers(2))))
first.start()
first.join()
print(module(2.0, numbers(2), numbers(2)), module.target)
"""

AUTOINIT = """
import pycuda.autoinit
from pycuda import gpuarray
from polysched import Module
from tests.support.handwritten import axpy, numbers

kept = Module(axpy(), "auto")(1.0, gpuarray.to_gpu(numbers(2)), numbers(2))
print(kept, Module(axpy(), "auto")(2.0, numbers(2), numbers(2)), sep="\\n", end=" cuda\\n")
"""

RESET = """
from polysched import Module
from polysched.runtime.cuda.driver import call
from tests.support.handwritten import axpy, numbers

module = Module(axpy(), "auto")
print(module(1.0, numbers(2), numbers(2)))
call("cuDevicePrimaryCtxReset", 0)  # As cudaDeviceReset does.
print(module(2.0, numbers(2), numbers(2)), module.target)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("script", [FIRST_CALL_IN_A_THREAD, AUTOINIT, RESET], ids=["thread", "autoinit", "reset"])
def test_a_process_ends_quietly(script, tmp_path):
    assert printed_by(script, tmp_path, quietly=True) == ["[-2. -4.]", "[-3. -6.] cuda"]


@pytest.mark.gpu
@pytest.mark.parametrize("torch_first", [True, False])
def test_pytorch_shares_the_context_and_gets_tensors_back(torch_first, tmp_path):
    if control.library() or not find_spec("torch") or not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs PyTorch with a real GPU")
    start = "import torch; t = torch.arange(1., 4, device='cuda')"
    ours = "from polysched import Module; from tests.support.handwritten import axpy, numbers\n"
    ours += "f = Module(axpy(), 'cuda'); f(1.0, numbers(3), numbers(3))"
    lines = [*([start, ours] if torch_first else [ours, start]), "print(f(1.0, t, f(1.0, t, t * 2) * 2).tolist())"]
    assert printed_by("\n".join(lines), tmp_path) == ["[5.0, 10.0, 15.0]"]


# The mock has two GPUs, and counts what is alive.


def test_a_users_context_ends_when_the_user_and_the_results_let_go(pycuda, mock):
    context, module = pycuda.driver.Device(0).make_context(), Module(replace(axpy(), host=axpy().host * 16), "cuda")
    for _ in range(3):
        z = module(1.0, pycuda.gpuarray.to_gpu(numbers(3)), numbers(3))
    context.pop()
    del context
    gc.collect()
    assert mock["contexts"] == 1 and values_of(z).tolist() == [-17, -34, -51]
    del z
    assert [mock[name] for name in ("contexts", "bytes", "modules", "executable graphs")] == [0, 0, 0, 0]


def test_a_call_follows_a_change_of_device_that_pycuda_has_not_seen(gpuarray, mock):
    x, y = gpuarray.to_gpu(numbers(2)), gpuarray.to_gpu(numbers(2))
    set_device(1)
    depth = control.library().mockStackDepth()
    assert unseen("set_device")(1.0, numbers(2), numbers(2)).tolist() == [-2, -4]
    z = unseen("set_device")(1.0, x, y)
    ps.release_memory()
    assert (current_context(), control.library().mockStackDepth()) == (primary_context(1), depth)
    assert gpu_of(z) == 0 and values_of(z).tolist() == [-2, -4]
    assert mock["loads"] == 2, "once on each GPU"
    set_device(0)


@pytest.mark.parametrize("failing", ["cuMemAlloc", "cuModuleLoadDataEx", "cuLaunchKernel"])
def test_an_error_leaves_the_context_as_it_was(failing, gpuarray, mock):
    module, x, y = unseen(failing), gpuarray.to_gpu(numbers(2)), gpuarray.to_gpu(numbers(2))
    set_device(1)
    depth = control.library().mockStackDepth()
    mock.set(failing, 999)
    with pytest.raises(ps.ToolError, match=failing):
        module(1.0, x, y)
    mock.restore()
    assert (current_context(), control.library().mockStackDepth()) == (primary_context(1), depth)
    assert values_of(module(1.0, x, y)).tolist() == [-2, -4]
    set_device(0)


def test_a_call_goes_to_its_arrays_gpu_and_comes_back(library, mock):
    with on_gpu(1):
        y = library.array(numbers(2))
    z = Module(axpy(), "cuda")(1.0, numbers(2), y)
    assert current_context() == primary_context(0)
    assert gpu_of(z) == 1 and values_of(z).tolist() == [-2, -4]


def test_arrays_on_two_gpus_are_refused(library, gpuarray, mock):
    with on_gpu(1):
        y = library.array(numbers(2))
    with pytest.raises(ps.ArgumentError, match="y is on GPU 1, but x is on GPU 0"):
        Module(axpy(), "cuda")(1.0, gpuarray.to_gpu(numbers(2)), y)
    assert mock["cuLaunchKernel"] == 0


def test_an_empty_array_on_another_gpu_is_refused(first_gpu, library_named, mock):
    torch = library_named("torch")
    with on_gpu(1):
        empty = torch.array(numbers(0))
    with pytest.raises(ps.ArgumentError, match="y is on GPU 0, but x is on GPU 1"):
        ps.jit(lambda x, y: y + 1)(empty, torch.array(numbers(2)))


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_a_library_that_has_taken_to_pycudas_context_is_followed_there(name, pycuda, mock, library_named):
    library = library_named(name)
    with own_context(pycuda) as context, library.using(stream := Stream()):
        stream.copy(z := Module(axpy(), "cuda")(1.0, numbers(2), library.array(numbers(2))))
        assert stream.copies() == [[-2, -4]] and pointer_attribute("CONTEXT", describe(z).address) == context.handle


def test_faults_and_spare_memory_are_collected_from_every_gpu(mock, library_named):
    plain = library_named("interface")
    with on_gpu(1):
        x, at = plain.array(numbers(4)), plain.array(np.int32([0, 4, 4, 1]))
    Module(axpy(), "cuda")(1.0, numbers(2), numbers(2))
    Module(gather(), "cuda")(x, at)
    with pytest.raises(ps.DataError, match="index of x"):
        ps.synchronize()
    gc.collect()
    held = mock["bytes"]
    ps.release_memory()
    assert held - mock["bytes"] == 4 * 512, "two arguments and a result on one GPU, and a result on the other"


def test_threads_each_have_a_gpu_and_a_stream(mock, library_named):
    module, torch, jobs = unseen("threads"), library_named("torch"), []
    for number in range(6):
        with on_gpu(number % 2):
            jobs.append((Stream(), torch.array(numbers(3)), torch.array(numbers(3))))
    loads = mock["loads"]

    def work(number):
        stream, x, y = jobs[number]
        with torch.using(stream):
            stream.fill_late(x, number)
            results = [module(1.0, x, y) for _ in range(5)]
        stream.copy(results[-1])
        return stream.copies()[0], call("cuCtxGetCurrent")

    with ThreadPoolExecutor(3) as pool:
        found, contexts = zip(*pool.map(work, range(6)), strict=True)
    assert list(found) == [(-numbers(3) - 5 * number).tolist() for number in range(6)]
    assert mock["loads"] == loads + 2 and not any(map(int, contexts))
