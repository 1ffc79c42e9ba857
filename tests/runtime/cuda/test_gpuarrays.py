"""Calls on PyCUDA's arrays, and what PyCUDA can do with the results."""

import copy
import gc
import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import polysched as ps
from polysched.errors import ArgumentError
from polysched.model.index import ONE, index
from polysched.model.signature import TUPLE, ArrayResult, Results
from polysched.module import Module
from polysched.runtime.cuda.nvrtc import compile_source
from polysched.runtime.targets import default_device
from tests.support.handwritten import axpy, numbers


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
    views = ArrayResult("z", (index(3),), (ONE,), ONE), ArrayResult("y", (index(2),), (ONE,), index(4))
    module = Module(replace(program, signature=replace(program.signature, result=Results(TUPLE, views))), "cuda")
    x = gpuarray.to_gpu(numbers(8))
    of_result, of_argument = module(1.0, x, gpuarray.to_gpu(numbers(8)))
    gc.collect()
    module(5.0, x, gpuarray.to_gpu(numbers(8)))
    assert (of_result.get().tolist(), of_argument.get().tolist()) == ([-4, -6, -8], [10, 12])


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


@pytest.fixture
def own_operations(pycuda, monkeypatch):
    """PyCUDA compiles its operations with nvcc, which need not be installed. NVRTC does as well for real numbers."""

    def compile_with_nvrtc(source, nvcc, options, keep, no_extern_c, *_):
        source = source.replace("#include <pycuda-complex.hpp>", "")
        wrapped = source if no_extern_c else f'extern "C" {{\n{source}\n}}'
        return compile_source(wrapped, default_device("cuda").architecture).cubin

    monkeypatch.setattr("pycuda.compiler.compile", compile_with_nvrtc)


VIEWS = {
    "whole": lambda x: x + 1,
    "a row": lambda x: (x + 1)[1],
    "reversed": lambda x: (x + 1)[::-1, :, ::-1],
    "strided": lambda x: (x + 1)[:, ::2, 1::3],
    "broadcast": lambda x: np.broadcast_to(x.sum(0), (2, *x.shape[1:])),
    "permuted": lambda x: x.transpose(1, 0, 2) + 1,
    "of the argument": lambda x: x[:, ::-1, 1:],
    "transposed": lambda x: x[0].T * 2,
    "transposed view": lambda x: x.T,
    "new axes": lambda x: (x + 1)[:1, None, ::-2],
    "diagonal": lambda x: np.diagonal(x[0] + 1),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_result_works_in_pycudas_own_operations(name, gpuarray, own_operations):
    jitted = ps.jit(VIEWS[name])
    for shape in (3, 5, 7), (4, 9, 11), (6, 3, 13):
        x = numbers(np.prod(shape)).reshape(shape)
        found, expected = jitted(gpuarray.to_gpu(x)), VIEWS[name](x)
        np.testing.assert_array_equal(found.get(), expected, strict=True)
    beside = gpuarray.to_gpu(np.ascontiguousarray(expected))
    for ours in found.copy(), copy.copy(found), pickle.loads(pickle.dumps(found)), 2 * found - beside:
        np.testing.assert_array_equal(ours.get(), expected)
    np.testing.assert_array_equal(found.astype(np.float64).get(), expected)
    np.testing.assert_array_equal(found.ravel()[1:].get(), expected.ravel()[1:])
    assert gpuarray.sum(found).get() == expected.sum()
    found.set(2 * beside.get())
    np.testing.assert_array_equal(found.get(), 2 * expected)
    assert (found.fill(3).get() == 3).all()


def test_results_in_containers_are_contiguous_and_an_argument_stays_itself(gpuarray):
    x = gpuarray.to_gpu(numbers(12))[::2]
    found = ps.jit(lambda x: {"same": x, "views": [x[::-1], ((x + 1)[::2], 3)]})(x)
    backward, (every_other, three) = found["views"]
    assert found["same"] is x and three == 3
    assert (backward.get().tolist(), every_other.get().tolist()) == ([11, 9, 7, 5, 3, 1], [2, 6, 10])


def test_a_results_gpudata_goes_wherever_an_allocation_does(gpuarray, pycuda, own_operations):
    doubling = "__global__ void double_it(float* x) { x[threadIdx.x] *= 2; }"
    kernel = pycuda.compiler.SourceModule(doubling).get_function("double_it")
    for function in VIEWS["whole"], VIEWS["a row"]:
        x = numbers(8).reshape(2, 4)
        found, expected = ps.jit(function)(gpuarray.to_gpu(x)), function(x)
        block = found.size, 1, 1
        kernel(found.gpudata, block=block)
        kernel(found, block=block)
        kernel.prepare("P").prepared_call((1, 1), block, found.gpudata)
        pycuda.driver.memcpy_dtoh(fetched := np.empty_like(expected), found.gpudata)
        np.testing.assert_array_equal(fetched, 8 * expected)
        assert int(found.gpudata) == found.ptr == found.__cuda_array_interface__["data"][0]


def test_gpudata_alone_keeps_the_memory_and_can_give_it_back(gpuarray, pycuda):
    module, x, y = Module(axpy(), "cuda"), gpuarray.to_gpu(numbers(4)), gpuarray.to_gpu(numbers(4))
    memory = module(1.0, x, y).gpudata
    address = int(memory)
    assert module(1.0, x, y).ptr != address
    assert pycuda.driver.from_device(memory, 4, np.float32).tolist() == [-2, -4, -6, -8]
    memory.free()
    assert module(1.0, x, y).ptr == address


def test_a_repeated_call_only_launches_and_pycuda_does_it(gpuarray, mock):
    module = Module(axpy(), "cuda")
    x, y = gpuarray.to_gpu(numbers(100)), gpuarray.to_gpu(numbers(100))
    for _ in range(10):
        module(1.0, x, y)
    module(1.0, x[:0], y[:0])
    assert (mock["loads"], mock["cuLaunchKernel"], mock["cuCtxSynchronize"]) == (1, 10, 0)
    assert mock["cuMemAlloc"] == 3, "the arguments, and one block for all the results"
    assert mock["cuFuncSetBlockShape"] == 10, "only PyCUDA calls it"


def test_only_what_was_written_comes_back(mock):
    Module(axpy(), "cuda")(1.0, numbers(100), numbers(100))
    assert mock["bytes copied to the host"] == 2 * 400
