"""Making arrays of the kind that a call was given: NumPy's, PyCUDA's, PyTorch's, CuPy's, or by DLPack any other."""

from dataclasses import replace
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polysched.model import dlpack
from polysched.model.buffers import Buffer, describe, library_of
from polysched.model.dtypes import BFLOAT16


def host_bytes(address: int, count: int) -> NDArray[np.uint8]:
    """Memory that someone else owns, as an array."""
    return Buffer(address, np.dtype(np.uint8), (count,), (1,)).view()


def is_foreign(array: object) -> bool:
    """Whether it is neither NumPy's nor PyCUDA's, which are what a call makes by itself."""
    return not isinstance(array, np.ndarray) and library_of(array, "pycuda") is None


@cache
def gpuarrays() -> Any:
    """The module that makes PyCUDA's arrays, which cannot be imported where PyCUDA is missing."""
    return import_module("polysched.runtime.cuda.gpuarrays")


def like(example: Any, array: Any) -> Any:
    """A NumPy array or a GPUArray, without a copy, in the library of `example`. If that has no way in, as it is."""
    if torch := library_of(example, "torch"):
        is_bfloat16 = array.dtype == BFLOAT16
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)
    if not (hasattr(example, "__array_namespace__") and hasattr(example, "__dlpack_device__")):
        return array
    buffer = describe(array)
    assert buffer is not None
    device = (dlpack.CUDA, int(example.__dlpack_device__()[1])) if buffer.on_device else (dlpack.CPU, 0)
    offer = dlpack.Offer(_held(replace(buffer, writeable=True), array), device, buffer.writeable)
    return example.__array_namespace__().from_dlpack(offer)


def view_of(array: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
    """An array of the same kind over the memory of `array`, which it keeps alive. Strides and offset are in bytes."""
    whole = describe(array)
    assert whole is not None
    part = Buffer(whole.address + offset, whole.dtype, shape, strides, whole.writeable)
    if library_of(array, "torch"):
        return _tensor_view(array, part, whole.address)
    if cupy := library_of(array, "cupy"):
        return cupy.ndarray(shape, part.dtype, array.data + offset, strides)
    view = gpuarrays().gpuarray_at(part.address, part, array) if whole.on_device else _held(part, array)
    return like(array, view) if is_foreign(array) else view


def mark_written(array: Any) -> None:
    """Tell autograd, which then refuses a backward pass that needs the values that the tensor had."""
    if torch := library_of(array, "torch"):
        torch.autograd.graph.increment_version(array)


def _held(buffer: Buffer, owner: object) -> NDArray[Any]:
    """A NumPy array over the buffer's addresses, which keeps `owner` alive."""
    if not buffer.size:
        return np.empty(buffer.shape, buffer.dtype)
    interface = {**buffer.view().view(f"V{buffer.dtype.itemsize}").__array_interface__, "strides": buffer.strides}
    view = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(buffer.dtype)
    view.flags.writeable = buffer.writeable
    return view


def _tensor_view(tensor: Any, part: Buffer, address: int) -> Any:
    """PyTorch has no negative stride, so one costs a copy."""
    if not part.size:
        return tensor.new_empty(part.shape)
    itemsize = part.dtype.itemsize
    start = tensor.storage_offset() + (part.bounds[0] - address) // itemsize
    view = tensor.as_strided(part.shape, [abs(stride) // itemsize for stride in part.strides], start)
    backward = [axis for axis, stride in enumerate(part.strides) if stride < 0 and part.shape[axis] > 1]
    return view.flip(backward) if backward else view
