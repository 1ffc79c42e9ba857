"""The host's time for a cached call on GPUArrays, with a PyCUDA that does nothing: polysched's own share.

python -m benchmarks.host_time
"""

import sys
from collections.abc import Callable
from timeit import repeat
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np

import polysched as ps
from benchmarks.elementwise import bias_gelu, copy


class GPUArray:
    __module__ = "pycuda.gpuarray"

    def __init__(self, shape: tuple[int, ...], dtype: Any, gpudata: int, strides: tuple[int, ...]) -> None:
        self.shape, self.dtype, self.gpudata, self.strides = shape, np.dtype(dtype), gpudata, strides

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": self.shape, "strides": self.strides, "typestr": self.dtype.str, "data": (self.gpudata, False)}


def null_pycuda() -> SimpleNamespace:
    """Plain functions, since a mock's bookkeeping would be timed too."""
    function: SimpleNamespace = SimpleNamespace(prepare=lambda layout: function, prepared_call=lambda *arguments: None)
    device = SimpleNamespace(compute_capability=lambda: (8, 0))
    driver = SimpleNamespace(
        Error=OSError,
        init=lambda: None,
        mem_alloc=lambda size: 1 << 40,
        module_from_buffer=lambda cubin: SimpleNamespace(get_function=lambda name: function),
        Context=SimpleNamespace(get_current=lambda: 1, get_device=lambda: device),
    )
    return SimpleNamespace(driver=driver, gpuarray=SimpleNamespace(GPUArray=GPUArray))


def scale(x: Any, factor: float = 2.0, *, shift: float = 0.0) -> Any:
    return x * factor + shift


def main() -> None:
    x, bias = GPUArray((100, 1024), "f4", 1 << 20, (4096, 4)), GPUArray((1024,), "f4", 1 << 30, (4,))
    copied, activated, scaled = (ps.jit(function, target="cuda") for function in (copy, bias_gelu, scale))
    calls: dict[str, Callable[[], object]] = {
        "copy(x)": lambda: copied(x),
        "bias_gelu(x, bias)": lambda: activated(x, bias),
        "scale(x, shift=1.0)": lambda: scaled(x, shift=1.0),
    }
    with patch.dict(sys.modules, pycuda=null_pycuda()), patch("polysched.runtime.gpu.require_gpu"):
        for name, call in calls.items():
            call()
            print(f"{name:24}{1e6 * min(repeat(call, number=200, repeat=200)) / 200:5.1f} µs")


if __name__ == "__main__":
    main()
