"""Other libraries' device arrays, their streams and several GPUs, on the stand-in driver."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from polysched.errors import ArgumentError, DataError
from polysched.model.index import ONE, index
from polysched.model.signature import ArrayResult
from polysched.runtime import Module, release_memory, synchronize
from tests.support.handwritten import axpy, gather, numbers
from tests.support.stand_in import driver, gpuarray, libraries
from tests.support.stand_in.libraries import CupyArray, Packed, Plain, Tensor, on_gpu, using
from tests.support.stand_in.machine import stand_in
from tests.support.stand_in.streams import Stream

KINDS = [Tensor, CupyArray, Plain, Packed]


@pytest.fixture(autouse=True)
def state(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", libraries.torch())
    monkeypatch.setitem(sys.modules, "cupy", libraries.cupy())
    with stand_in():
        driver.init()
        yield driver.state


def elements(array):
    return (
        libraries.Buffer(array.ptr, array.dtype, array.shape, array.strides).view()
        if hasattr(array, "ptr")
        else array.elements
    )


@pytest.mark.parametrize("gpu", [0, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_an_array_is_used_where_it_lies_and_its_kind_comes_back(kind, gpu, state):
    x, y = kind.of(numbers(5), gpu), kind.of(numbers(5), gpu)
    z = Module(axpy(), "cuda")(2.0, x, y)
    synchronize()
    assert type(z) is (gpuarray.GPUArray if kind is Plain else kind)
    assert (y.elements.tolist(), elements(z).tolist()) == ([3, 6, 9, 12, 15], [-3, -6, -9, -12, -15])
    assert (state.allocations, state.copied_back) == (3, 0)
    assert all(home._device == driver.Device(gpu) for home in state.homes.values())


@pytest.mark.parametrize("kind", KINDS)
def test_a_call_comes_between_the_work_before_it_and_after_it_on_the_callers_stream(kind, state):
    module, x, y, seen = Module(axpy(), "cuda"), kind.of(numbers(3)), kind.of(numbers(3)), []
    with using(Stream()) as stream:
        for value in 10, 100:
            stream.queue.append(lambda value=value: x.elements.fill(value))
            z = module(1.0, x, y)
            stream.queue.append(lambda z=z: seen.append(elements(z).tolist()))
    assert kind is Packed or (not seen and x.elements[0] == 1), "the host has not waited"
    stream.synchronize()
    assert seen == [[-11, -12, -13], [-111, -112, -113]]


def test_arrays_on_two_streams_are_both_waited_for():
    x, y, first, second = Plain.of(numbers(2)), Tensor.of(numbers(2)), Stream(), Stream()
    fixed = libraries.SimpleNamespace(__cuda_array_interface__=x.interface(stream=first.ptr))
    first.queue.append(lambda: x.elements.fill(10))
    second.queue.append(lambda: y.elements.fill(5))
    with using(second):
        Module(axpy(), "cuda")(1.0, fixed, y)
    first.synchronize()
    assert y.elements.tolist() == [15, 15]


def test_a_dropped_result_is_not_overwritten_while_a_stream_still_reads_it(state):
    module, x, y, seen = Module(axpy(), "cuda"), Plain.of(numbers(2)), Plain.of(numbers(2)), []
    with using(Stream()) as stream:
        memory = elements(module(1.0, x, y))
        stream.queue.append(lambda: seen.append(memory.tolist()))
    z = module(1.0, x, y)
    synchronize()
    assert z.ptr == memory.ctypes.data and seen == [[-2, -4]] and memory.tolist() == [-3, -6]


def test_autograd_hears_of_a_write():
    x, y = Tensor.of(numbers(2)), Tensor.of(numbers(2))
    Module(axpy(), "cuda")(1.0, x, y)
    assert (x.version, y.version) == (0, 1)


@pytest.mark.parametrize("kind", [CupyArray, Packed])
def test_a_view_of_a_result_is_of_its_kind_and_keeps_it_alive(kind):
    program, backward = axpy(), ArrayResult("z", (index(3),), (-ONE,), index(3))
    module = Module(replace(program, signature=replace(program.signature, result=backward)), "cuda")
    view = module(1.0, kind.of(numbers(4)), kind.of(numbers(4)))
    gc.collect()
    module(5.0, kind.of(numbers(4)), kind.of(numbers(4)))
    synchronize()
    assert type(view) is kind and view.elements.tolist() == [-8, -6, -4]


@pytest.mark.parametrize("kind", KINDS)
def test_arrays_on_two_gpus_are_refused(kind, state):
    with pytest.raises(ArgumentError, match="y is on GPU 1, but x is on GPU 0"):
        Module(axpy(), "cuda")(1.0, Tensor.of(numbers(2)), kind.of(numbers(2), 1))
    assert not state.launches


@pytest.mark.parametrize("kind", KINDS)
def test_a_call_goes_to_its_arrays_gpu_and_comes_back(kind):
    y = kind.of(numbers(2), 1)
    with on_gpu(0):
        Module(axpy(), "cuda")(1.0, numbers(2), y)
        assert driver.Context.get_device() == driver.Device(0)
        synchronize()
    assert y.elements.tolist() == [2, 4]


def test_a_tensors_stream_works_beside_a_context_of_pycudas_own():
    y, context = Tensor.of(numbers(2)), driver.Device(0).make_context()  # As `import pycuda.autoinit` does.
    with using(Stream()) as stream:
        Module(axpy(), "cuda")(1.0, numbers(2), y)
    context.pop()
    stream.synchronize()
    assert y.elements.tolist() == [2, 4]


@pytest.mark.parametrize("kind", [Tensor, CupyArray])
def test_a_library_that_has_taken_to_pycudas_context_is_followed_there(kind, state):
    context = driver.Device(0).make_context()
    state.libraries_contexts = {0: context}
    y = kind.of(numbers(2))
    z = Module(axpy(), "cuda")(1.0, numbers(2), y)
    synchronize()
    context.pop()
    assert (y.elements.tolist(), z.elements.tolist()) == ([2, 4], [-2, -4])


def test_gpuarrays_are_found_without_a_context():
    x, y = (Plain.of(numbers(2), 1).owner for _ in range(2))
    z = Module(axpy(), "cuda")(1.0, x, y)
    with on_gpu(1):
        assert z.get().tolist() == [-2, -4]


def test_faults_and_spare_memory_are_collected_from_every_gpu(state):
    Module(axpy(), "cuda")(1.0, numbers(2), numbers(2))
    x, at = Plain.of(numbers(4), 1), Plain.of(np.array([0, 4, 4, 1], np.int32), 1)
    Module(gather(), "cuda")(x, at)
    with pytest.raises(DataError, match="index of x"):
        synchronize()
    gc.collect()
    release_memory()
    assert [state.homes[at]._device._number for at in state.memory] == [1, 1, 1], "the arguments and the fault word"


def test_threads_each_have_a_gpu_and_a_stream(state):
    module = Module(axpy(), "cuda")
    jobs = [(Stream(n % 2), Tensor.of(numbers(3), n % 2), Tensor.of(numbers(3), n % 2)) for n in range(6)]

    def work(n):
        stream, x, y = jobs[n]
        with using(stream):
            stream.queue.append(lambda: x.elements.fill(n))
            results = [module(1.0, x, y) for _ in range(5)]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(work, range(6)))
    assert [results[-1].elements.tolist() for results in found] == [(-numbers(3) - 5 * n).tolist() for n in range(6)]
    assert state.loads == 2
