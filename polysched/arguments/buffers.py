"""Where the elements of a user's array lie in memory, on the host or on a GPU, and whether two arrays share any."""

import ctypes
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polysched.arguments import dlpack
from polysched.errors import ArgumentError
from polysched.model.arrays import VECTOR_BYTES
from polysched.model.dtypes import BFLOAT16, NAMES, DType, part_type

# Deciding overlap is NP-complete. Slices and transposes take a handful of these steps; past them the answer is "yes".
_OVERLAP_WORK = 100_000

_TORCH_DTYPES = {f"torch.{dtype.name}": dtype for dtype in NAMES}

_pointer_at, _OBJECT_HEADER = ctypes.c_size_t.from_address, object.__basicsize__


@dataclass(frozen=True)
class Buffer:
    """Element `s` lies at `address + sum(s * strides)`. Strides are in bytes, and may be zero or negative.

    The stride of an axis of extent 1, and the address and strides of an empty buffer, mean nothing.
    """

    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    writeable: bool = True
    on_device: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def misalignment(self) -> int:
        """How many bytes element zero lies past a multiple of `VECTOR_BYTES`."""
        return self.address % VECTOR_BYTES if self.size else 0

    @property
    def is_aligned(self) -> bool:
        """Whether every element lies at a multiple of its own size, as a GPU requires. A packed field may not.

        Complex elements may all lie one part further on.
        """
        return not self.size or (self.address % part_type(self.dtype).itemsize == 0 and not self.is_packed)

    @property
    def is_packed(self) -> bool:
        """Whether some stride is no whole number of elements, as in a field of packed records."""
        steps = [stride for extent, stride in zip(self.shape, self.strides, strict=True) if extent > 1]
        return self.size > 0 and any(step % self.dtype.itemsize for step in steps)

    @property
    def realigned(self) -> "Buffer":
        """The most similar layout that `is_aligned`, which is what a program is compiled for.

        That of a packed array has a gap wherever the array has one, so `ravel` is a view of both or of neither.
        """
        if self.is_aligned:
            return self
        itemsize = self.dtype.itemsize
        if not self.is_packed:
            return replace(self, address=self.address - self.address % part_type(self.dtype).itemsize)
        strides, old_span, new_span = [0] * len(self.shape), itemsize, itemsize
        for axis in sorted(range(len(self.shape)), key=lambda axis: abs(self.strides[axis])):
            extent, old = self.shape[axis], self.strides[axis]
            if extent > 1 and old:
                new = new_span if abs(old) == old_span else new_span + itemsize
                strides[axis] = new if old > 0 else -new
                old_span, new_span = abs(old) * extent, new * extent
        return replace(self, address=self.address - self.misalignment, strides=tuple(strides))

    @property
    def is_in_c_order(self) -> bool:
        """Whether its elements follow one another with no gap, the last axis fastest."""
        return identical(self, replace(self, strides=_dense(self.shape, self.dtype))) or not self.size

    @property
    def bounds(self) -> tuple[int, int]:
        """The address of the first byte, and of the one past the last. They are equal if there is no element."""
        if not self.size:
            return self.address, self.address
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        low = self.address + sum(reach for reach in reaches if reach < 0)
        return low, self.address + sum(reach for reach in reaches if reach > 0) + self.dtype.itemsize

    def view(self) -> NDArray[Any]:
        """A NumPy array over these addresses. It keeps nothing alive, and on a device its elements cannot be read."""
        if not self.size:
            return np.empty(self.shape, self.dtype)
        interface = {
            "version": 3,
            "data": (self.address, False),
            "typestr": f"|V{self.dtype.itemsize}",
            "shape": self.shape,
            "strides": self.strides,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface)).view(self.dtype)


def address_of(array: np.ndarray[Any, Any]) -> int:
    """That of element zero. NumPy's C struct has it first, and each of NumPy's own ways to it takes a microsecond."""
    return _pointer_at(id(array) + _OBJECT_HEADER).value


def describe(value: object) -> Buffer | None:
    """The buffer of a NumPy array, a tensor, or anything with `__cuda_array_interface__` or DLPack; else None."""
    if isinstance(value, np.ndarray):
        address, read_only = value.__array_interface__["data"]
        return Buffer(address, value.dtype, value.shape, value.strides, not read_only)
    if isinstance(value, type | np.generic):
        return None
    if (torch := library_of(value, "torch")) and isinstance(value, torch.Tensor):
        return _of_tensor(torch, value)
    try:
        interface = getattr(value, "__cuda_array_interface__", None)
    except RuntimeError as error:
        raise ArgumentError(f"a {type(value).__name__} does not show its memory: {error}") from error
    if interface is not None:
        return _of_interface(value, interface)
    if not hasattr(value, "__dlpack__"):
        return None
    address, dtype, shape, strides, writeable, on_device = dlpack.read(value)
    return Buffer(address, dtype, shape, strides or _dense(shape, dtype), writeable, on_device)


def is_array(value: object) -> bool:
    """Whether `describe` takes it for one. Its memory is not asked for."""
    kind: Any = type(value)
    if _is_array_type(kind):
        return True
    has_attributes = kind.__dictoffset__ and not isinstance(value, type)
    return bool(has_attributes) and "__cuda_array_interface__" in object.__getattribute__(value, "__dict__")


@lru_cache(1024)
def _is_array_type(kind: type) -> bool:
    return hasattr(kind, "__dlpack__") or hasattr(kind, "__cuda_array_interface__")


def library_of(value: object, name: str) -> Any:
    """The package `name` if the value's class comes from it, or derives from one that does. Nothing is imported."""
    kind: Any = type(value)
    return sys.modules.get(name) if name in _packages(kind) else None


@lru_cache(256)
def _packages(kind: type) -> frozenset[str]:
    return frozenset(str(base.__module__).partition(".")[0] for base in kind.__mro__)


def _dense(shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    return tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _of_tensor(torch: Any, tensor: Any) -> Buffer:
    """Asked directly, since neither protocol shows a parameter under `no_grad`, nor a negation that is still to do."""
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ArgumentError("a sparse or nested tensor cannot be an argument; make it dense first")
    forward = torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    if forward or (tensor.requires_grad and torch.is_grad_enabled()):
        raise ArgumentError(
            f"a tensor of shape {tuple(tensor.shape)} needs gradients, and none would flow through this call. "
            'Pass tensor.detach(), or use torch.compile(backend="polysched"), which differentiates'
        )
    if (dtype := _TORCH_DTYPES.get(str(tensor.dtype))) is None:
        raise ArgumentError(f"a tensor has dtype {tensor.dtype}, which is not supported")
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ArgumentError(f"a tensor is on {tensor.device}, which is neither the host nor a CUDA GPU")
    if tensor.is_neg():
        raise ArgumentError("a tensor's memory holds the negatives of its values; pass tensor.resolve_neg()")
    if tensor.is_conj():
        raise ArgumentError("a tensor's memory holds the conjugates of its values; pass tensor.resolve_conj()")
    try:
        address = tensor.data_ptr()
    except RuntimeError as error:
        raise ArgumentError(f"a tensor does not show its memory: {error}") from error
    if not address and tensor.numel():
        raise ArgumentError(f"a {type(tensor).__name__} has no memory of its own")
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    return Buffer(address, dtype, tuple(tensor.shape), strides, on_device=tensor.is_cuda)


def _of_interface(value: object, interface: Mapping[str, Any]) -> Buffer:
    if interface.get("mask") is not None:
        raise ArgumentError(f"a {type(value).__name__} with a mask cannot be an argument; fill its holes first")
    dtype = np.dtype(interface["typestr"])
    if dtype == "V2":  # The interface has no code for bfloat16, so its exporters spell it as ml_dtypes does.
        declared = getattr(value, "dtype", None)
        dtype = declared if isinstance(declared, np.dtype) else BFLOAT16
    shape = tuple(map(int, interface["shape"]))
    strides = interface.get("strides") or _dense(shape, dtype)
    address, read_only = interface["data"]
    return Buffer(int(address or 0), dtype, shape, tuple(map(int, strides)), not read_only, on_device=True)


def identical(a: Buffer, b: Buffer) -> bool:
    """Whether each element of `a` is the element of `b` with the same subscripts."""
    if (a.address, a.dtype, a.shape, a.on_device) != (b.address, b.dtype, b.shape, b.on_device):
        return False
    return all(extent <= 1 or s == t for extent, s, t in zip(a.shape, a.strides, b.strides, strict=True))


def lies_like(a: Buffer, b: Buffer) -> bool:
    """Whether they are identical, but for whole vectors between their starts."""
    return a.misalignment == b.misalignment and identical(a, replace(b, address=a.address))


def overlaps(a: Buffer, b: Buffer) -> bool:
    """Whether the two share a byte. `x[::2]` and `x[1::2]` do not. Where that is too hard to decide, they do."""
    (a_low, a_high), (b_low, b_high) = a.bounds, b.bounds
    if a.on_device != b.on_device or max(a_low, b_low) >= min(a_high, b_high):
        return False
    try:
        return bool(np.shares_memory(a.view(), b.view(), max_work=_OVERLAP_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlapping(buffers: Sequence[Buffer]) -> list[tuple[int, int]]:
    """The positions of each two that overlap, in order. Only those whose bounds meet are compared."""
    pairs, reaching = [], list[tuple[int, int]]()
    for (low, high), position in sorted((buffer.bounds, n) for n, buffer in enumerate(buffers)):
        reaching = [(end, other) for end, other in reaching if end > low]
        for _, other in reaching:
            if overlaps(buffers[other], buffers[position]):
                pairs.append((min(other, position), max(other, position)))
        reaching.append((high, position))
    return sorted(pairs)


def spans(buffers: Iterable[Buffer]) -> list[tuple[int, int]]:
    """The runs of bytes that the buffers' bounds cover, in order."""
    found: list[tuple[int, int]] = []
    for low, high in sorted(buffer.bounds for buffer in buffers):
        if found and low <= found[-1][1]:
            low, end = found.pop()
            high = max(high, end)
        found.append((low, high))
    return found


def overlaps_itself(buffer: Buffer) -> bool:
    """Whether two of its elements share a byte, as in a broadcast or a sliding window."""
    axes = sorted((abs(s), n) for n, s in zip(buffer.shape, buffer.strides, strict=True) if n > 1 and buffer.size)
    reach = buffer.dtype.itemsize
    for count, (stride, extent) in enumerate(axes):
        if stride < reach:
            # Two elements that meet differ first along some axis. Slide the pair until one is at 0 along that axis.
            inner = tuple(n for _, n in axes[:count]), tuple(s for s, _ in axes[:count])
            first = Buffer(VECTOR_BYTES, buffer.dtype, *inner)
            rest = Buffer(VECTOR_BYTES + stride, buffer.dtype, (*inner[0], extent - 1), (*inner[1], stride))
            if overlaps(first, rest):
                return True
        reach += stride * (extent - 1)
    return False
