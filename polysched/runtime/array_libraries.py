"""Making arrays in the library that a call was given: NumPy's, PyCUDA's, PyTorch's, CuPy's, or by DLPack any other."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polysched.arguments import dlpack
from polysched.arguments.buffers import Buffer, describe, library_of
from polysched.errors import ArgumentError
from polysched.model.dtypes import BFLOAT16
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.runtime.cuda.gpuarrays import gpuarray_at


def is_foreign(array: object) -> bool:
    """Whether it is neither NumPy's nor PyCUDA's, which are what a call makes by itself."""
    return not isinstance(array, np.ndarray) and library_of(array, "pycuda") is None


@dataclass(eq=False)
class _PendingExport:
    """A NumPy array or a GPUArray that is to go by DLPack to the library of `example`, once its views are taken.

    That library may give it another layout or dtype, so no view can be taken of what it makes.
    """

    example: Any
    array: Any
    converted: Any = None


def like(example: Any, array: Any) -> Any:
    """A NumPy array or a GPUArray, in the library of `example`. If that has no way in, as it is.

    What goes by DLPack is finished by `exported`.
    """
    if torch := library_of(example, "torch"):
        is_bfloat16 = array.dtype == BFLOAT16
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)
    if not (hasattr(example, "__array_namespace__") and hasattr(example, "__dlpack_device__")):
        return array
    return _PendingExport(example, array)


def exported(value: Any, copy: Callable[[Any], Any] = np.ndarray.copy) -> Any:
    """An array that goes by DLPack, in its library; any other value as it is. `copy` gives C's order on a GPU."""
    if type(value) is not _PendingExport:
        return value
    if value.converted is None:
        is_on_host = isinstance(value.array, np.ndarray)
        value.converted = _imported(value.example, value.array, np.ndarray.copy if is_on_host else copy)
    return value.converted


def _imported(example: Any, array: Any, copy: Callable[[Any], Any]) -> Any:
    # JAX takes only aligned arrays with no gaps, in some versions only in C's order. Each library has its own error.
    with suppress(Exception):
        return _from_dlpack(example, array)
    dense = copy(array)
    try:
        return _from_dlpack(example, dense)
    except Exception as error:
        subject = f"a result of shape {array.shape} and dtype {array.dtype}"
        raise ArgumentError(f"the library of a {type(example).__name__} does not take {subject}: {error}") from error


def _from_dlpack(example: Any, array: Any) -> Any:
    buffer = describe(array)
    assert buffer is not None
    device = (dlpack.CUDA, int(example.__dlpack_device__()[1])) if buffer.on_device else (dlpack.CPU, 0)
    offer = dlpack.Offer(_held(replace(buffer, writeable=True), array), device, buffer.writeable)
    return example.__array_namespace__().from_dlpack(offer)


def view_of(array: Any, layout: Buffer) -> Any:
    """A view of `array` in its own library, which keeps it alive. The layout's address counts from element zero."""
    if type(array) is _PendingExport:
        return _PendingExport(array.example, view_of(array.array, layout))
    whole = describe(array)
    assert whole is not None
    part = Buffer(whole.address + layout.address, layout.dtype, layout.shape, layout.strides, whole.writeable)
    if library_of(array, "torch"):
        return _tensor_view(array, part, whole.address)
    if cupy := library_of(array, "cupy"):
        return cupy.ndarray(part.shape, part.dtype, array.data + layout.address, part.strides)
    view = gpuarray_at(part.address, part, array) if whole.on_device else _held(part, array)
    return like(array, view) if is_foreign(array) else view


def corner_of(array: Any, shape: tuple[int, ...]) -> Any:
    """`array[:shape[0], :shape[1], ...]`, in its own library."""
    whole = describe(array.array if type(array) is _PendingExport else array)
    assert whole is not None
    inside = tuple(min(max(length, 0), extent) for length, extent in zip(shape, whole.shape, strict=True))
    return view_of(array, Buffer(0, whole.dtype, inside, whole.strides))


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
    dtype = getattr(library_of(tensor, "torch"), part.dtype.name)
    if not part.size:
        return tensor.new_empty(part.shape, dtype=dtype)
    itemsize = part.dtype.itemsize
    start, rest = divmod(tensor.storage_offset() * tensor.element_size() + part.bounds[0] - address, itemsize)
    if rest:
        raise ArgumentError(f"a result of dtype {part.dtype} is a view that starts inside one of PyTorch's elements")
    strides = [abs(stride) // itemsize for stride in part.strides]
    if dtype == tensor.dtype:
        view = tensor.as_strided(part.shape, strides, start)
    else:
        view = tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage(), start, part.shape, strides)
    backward = [axis for axis, stride in enumerate(part.strides) if stride < 0 and part.shape[axis] > 1]
    return view.flip(backward) if backward else view
