"""`pycuda.gpuarray`, as far as polysched and its tests use it."""

import math

import numpy as np

from polysched.model.buffers import describe
from polysched.runtime.kinds import host_bytes
from tests.support.stand_in import driver


class GPUArray:
    __module__ = "pycuda.gpuarray"

    def __init__(self, shape, dtype, allocator=driver.mem_alloc, base=None, gpudata=None, strides=None):
        driver.Context.get_device()  # PyCUDA sizes the launches of its own kernels here.
        self.shape, self.dtype, self.base = tuple(shape), np.dtype(dtype), base
        self.size = math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize
        dense = (self.dtype.itemsize * math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        self.strides = tuple(dense if strides is None else strides)
        assert gpudata is not None or base is None
        self.gpudata = allocator(self.nbytes) if gpudata is None and self.size else gpudata

    @property
    def ptr(self):
        return self.gpudata.__int__()

    @property
    def __cuda_array_interface__(self):
        data = (0 if self.gpudata is None else int(self.gpudata), False)
        layout = {"shape": self.shape, "strides": self.strides, "typestr": self.dtype.str}
        return {**layout, "data": data, "stream": None, "version": 3}

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        part = describe(describe(self).view()[(*index, ...)])
        return GPUArray(part.shape, self.dtype, base=self, gpudata=part.address, strides=part.strides)

    def get(self):
        if any(stride < 0 for stride in self.strides):
            raise driver.LogicError("PyCUDA copies no array with a negative stride")
        low, high = describe(self).bounds
        if not self.size:
            return np.empty(self.shape, self.dtype)
        span = np.empty(high - low, np.uint8)
        driver.memcpy_dtoh(span, low)
        return np.ndarray(self.shape, self.dtype, span, strides=self.strides).copy(order="K")


def to_gpu(array):
    array = array.copy(order="K")
    result = GPUArray(array.shape, array.dtype, strides=array.strides)
    if array.size:
        driver.memcpy_htod(result.gpudata, host_bytes(array.ctypes.data, array.nbytes))
    return result
