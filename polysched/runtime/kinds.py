"""Making arrays of the kind that a call was given: NumPy's, PyCUDA's, PyTorch's or CuPy's."""

import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polysched.model.buffers import Buffer, describe
from polysched.model.dtypes import BFLOAT16


def host_bytes(address: int, count: int) -> NDArray[np.uint8]:
    """Memory that someone else owns, as an array."""
    return Buffer(address, np.dtype(np.uint8), (count,), (1,)).view()


def view_of(array: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
    """An array of the same kind over the memory of `array`, which it keeps alive. Strides and offset are in bytes."""
    whole = describe(array)
    assert whole is not None
    part = Buffer(whole.address + offset, whole.dtype, shape, strides, whole.writeable)
    if whole.on_device:
        from pycuda.gpuarray import GPUArray

        return like(array, GPUArray(shape, part.dtype, base=array, gpudata=part.address, strides=strides))
    if not part.size:
        return np.empty(shape, part.dtype)
    interface = {**part.view().view(f"V{part.dtype.itemsize}").__array_interface__, "strides": strides}
    view = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)).view(part.dtype)
    view.flags.writeable = part.writeable
    return view


def like(example: Any, array: Any) -> Any:
    """The GPUArray `array`, without a copy, in the library that `example` is from. An unknown one gets it as it is."""
    if type(example) is type(array):
        return array
    if torch := _library_of(example, "torch"):
        return _tensor(torch, array, example.device)
    return cupy.asarray(array) if (cupy := _library_of(example, "cupy")) else array


def _tensor(torch: Any, array: Any, device: Any) -> Any:
    """PyTorch takes no null pointer, no bfloat16 and no negative stride from the interface. The last costs a copy."""
    buffer, dtype = describe(array), getattr(torch, array.dtype.name)
    if buffer is None or not buffer.size:
        return torch.empty(array.shape, dtype=dtype, device=device)
    interface = {
        **array.__cuda_array_interface__,
        "typestr": "<i2" if buffer.dtype == BFLOAT16 else buffer.dtype.str,
        "data": (buffer.bounds[0], False),
        "strides": tuple(map(abs, buffer.strides)),
    }
    exported = SimpleNamespace(__cuda_array_interface__=interface, owner=array)
    tensor = torch.as_tensor(exported, device=device).view(dtype)
    backward = [axis for axis, stride in enumerate(buffer.strides) if stride < 0]
    return tensor.flip(backward) if backward else tensor


def uses_side_stream(array: Any) -> bool:
    """Whether work on a device array may be queued on a stream that does not wait for the default one."""
    if torch := _library_of(array, "torch"):
        return bool(torch.cuda.current_stream(array.device).cuda_stream)
    return array.__cuda_array_interface__.get("stream") not in (None, 1)  # 1 is the default stream.


def gpu_number(array: Any) -> int | None:
    """The GPU that a device array is on, where its library tells."""
    if _library_of(array, "torch"):
        return int(array.device.index)
    return int(array.device.id) if _library_of(array, "cupy") else None


def _library_of(array: object, name: str) -> Any:
    belongs = any(kind.__module__.partition(".")[0] == name for kind in type(array).__mro__)
    return sys.modules[name] if belongs else None
