"""Puts a stand-in for PyCUDA and the CUDA driver in the place of the real ones. NVRTC stays real."""

import sys
from contextlib import contextmanager
from ctypes import c_uint32, c_uint64, memmove
from types import ModuleType

import pytest

from polysched.model.dtypes import FLOAT16
from polysched.runtime import gpu, nvrtc, targets
from polysched.runtime.boxes import Geometry
from tests.support.stand_in import driver, gpuarray

# By CUdevice_attribute.
H100 = {1: 1024, 2: 1024, 3: 1024, 4: 64, 5: 2**31 - 1, 6: 65535, 7: 65535, 8: 49152, 10: 32, 16: 132, 75: 9, 76: 0}


class DriverLibrary:
    """libcuda, as ctypes shows it, with an H100 or with the error that cuInit returns."""

    def __init__(self, status=0):
        self.status = status

    def cuInit(self, flags):
        return self.status

    def cuDriverGetVersion(self, version):
        version._obj.value = 12080

    def cuDeviceGet(self, device, number):
        return 0

    def cuDeviceGetAttribute(self, value, attribute, device):
        value._obj.value = H100[attribute]

    def cuTensorMapEncodeTiled(self, made, kind, rank, address, extents, strides, box, steps, *modes):
        """With the limits that the driver's manual states. What it makes is the simulator's map."""
        assert (extents._type_, strides._type_, box._type_, steps._type_) == (c_uint64, c_uint64, c_uint32, c_uint32)
        assert kind.name.endswith("FLOAT16") and list(steps) == [1] * rank
        assert [mode.name.rpartition("_")[2] for mode in modes] == ["NONE", "128B", "128B", "NONE"]
        extents, strides, box = map(tuple, (extents, strides, box))
        shaped = len(extents) == len(box) == len(strides) + 1 == rank <= 5
        aligned = not made.value % 64 and not any(number % 16 for number in (address.value, 2 * box[0], *strides))
        if not (shaped and aligned and min(extents + box) > 0 and max(box) <= 256 and 2 * box[0] <= 128):
            return 1
        memmove(made, Geometry(FLOAT16, extents, strides, box).simulated(address.value), 128)
        return 0

    def cuGetErrorName(self, status, name):
        name._obj.value = {100: b"CUDA_ERROR_NO_DEVICE"}.get(status)


@contextmanager
def machine(load_driver):
    """A process that has not looked for a GPU yet, and finds what `load_driver` gives."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(targets, "load_driver", load_driver)
        patch.setattr(gpu, "_gpu", None)
        forget()
        try:
            yield patch
        finally:
            forget()


def forget():
    targets.probe.cache_clear()
    targets._choose.cache_clear()


@contextmanager
def stand_in():
    """Yields the package `pycuda`. At the end, fails where the real one would have aborted or warned."""

    def compile_source(source, architecture):
        compiled = nvrtc.compile_source(source, architecture)
        driver.state.sources[compiled.cubin, architecture] = source
        return compiled

    package = ModuleType("pycuda")
    package.driver, package.gpuarray = driver, gpuarray
    with machine(DriverLibrary) as patch:
        driver.state = driver.State()
        patch.setattr(gpu, "compile_source", compile_source)
        from tests.support.stand_in import bindings  # It needs the extra `nvrtc`, which other tests do without.

        for name, function in bindings.FUNCTIONS.items():
            patch.setattr(bindings.cuda, name, function)
        for name, module in ("pycuda", package), ("pycuda.driver", driver), ("pycuda.gpuarray", gpuarray):
            patch.setitem(sys.modules, name, module)
        yield package
        assert not any(driver.state.stacks.values()), "a thread still has a context pushed"
        assert not driver.state.complaints
