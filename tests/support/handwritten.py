"""Executables around hand-written CUDA, so that the runtime is tested apart from the generator."""

import re

import numpy as np

from polysched.codegen.executable import Argument, Executable, KernelFunction
from polysched.lower.ir import KernelCall
from polysched.model.arrays import Array, dense_strides
from polysched.model.device import Device
from polysched.model.dtypes import BY_NAME, FLOAT64, INT32
from polysched.model.index import index
from polysched.model.signature import ArrayParameter, ArrayResult, ConstantResult, ScalarParameter, Signature
from polysched.model.sizes import Sizes


def array(name, *shape, dtype="f32", strides=None, **fields):
    shape = tuple(map(index, shape))
    strides = dense_strides(shape) if strides is None else tuple(map(index, strides))
    return Array(name, BY_NAME[dtype], shape, strides, **fields)


def executable(source, arrays, written="", grid=(1,), block=(32,), **fields):
    """A kernel's parameter is what its name says: an array, a scalar parameter, `fault`, or else an int index.

    By default the parameters are the argument arrays, and each kernel is launched once.
    """
    arrays = {array.name: array for array in arrays}
    given = tuple(ArrayParameter(name, name) for name, array in arrays.items() if array.role == "argument")
    signature = Signature(
        "f", fields.get("parameters", given), fields.get("result", ConstantResult(None)), fields.get("defaults", ())
    )
    scalars = {p.name: p.dtype for p in signature.parameters if isinstance(p, ScalarParameter)}

    def argument(name):
        if name in arrays:
            return Argument(name, "array", name, arrays[name].dtype)
        kind = "scalar" if name in scalars else "fault" if name == "fault" else "index"
        return Argument(name, kind, name, np.dtype(scalars.get(name, INT32)))

    kernels = tuple(
        KernelFunction(name, tuple(map(argument, re.findall(r"(\w+)(?:,|$)", parameters))), grid, block, 0)
        for name, parameters in re.findall(r"__global__ void (?:__launch_bounds__\(\d+\) )?(\w+)\((.*?)\)", source)
    )
    host = fields.get("host", tuple(KernelCall(n, ()) for n in range(len(kernels))))
    fresh = {name for name, array in arrays.items() if array.role != "argument"}
    sizes, faults = fields.get("sizes", Sizes()), fields.get("faults", ())
    return Executable(
        source, kernels, host, signature, sizes, arrays, frozenset(written.split()) | fresh, faults, Device()
    )


def numbers(count):
    return np.arange(1, count + 1, dtype=np.float32)


def axpy():
    """f(a, x, y) does y += a * x, and returns -y."""
    source = """extern "C" __global__ void k(int n, double a, const float* x, float* y, float* z) {
      const int i = blockIdx.x * 32 + threadIdx.x;
      if (i < n) z[i] = -(y[i] += float(a) * x[i]);
    }"""
    parameters = ScalarParameter("a", FLOAT64, weak=True), ArrayParameter("x", "x"), ArrayParameter("y", "y")
    arrays = [array("x", "n"), array("y", "n"), array("z", "n", role="result")]
    grid = ((index("n") + 31) // 32,)
    return executable(source, arrays, "y", grid, parameters=parameters, result=ArrayResult("z"), sizes=Sizes(("n",)))


def gather():
    """f(x, at) returns x[at], for four elements."""
    source = """extern "C" __global__ void k(const float* x, const int* at, float* y, int* fault) {
      const unsigned i = at[threadIdx.x];
      if (i < 4) y[threadIdx.x] = x[i];
      else *fault = 2;
    }"""
    arrays = [array("x", 4), array("at", 4, dtype="i32"), array("y", 4, role="result")]
    faults = "another fault", "an index of x is out of bounds"
    return executable(source, arrays, block=(4,), result=ArrayResult("y"), faults=faults)
