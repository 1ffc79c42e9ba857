"""DLPack: reading the capsule of another library's array, and making one for memory of ours.

No capsule is consumed. Its producer's array outlives the call, so the addresses in it stay good after it is dropped.
"""

import ctypes
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from polysched.errors import ArgumentError
from polysched.model.dtypes import BFLOAT16, NAMES, DType

CPU, CUDA = 1, 2
# By DLDeviceType, whether it is a GPU's memory: the host's, CUDA's, pinned on the host, and managed.
_ON_DEVICE = {CPU: False, CUDA: True, 3: False, 13: True}
_READ_ONLY, _COPIED = 1, 2

# DLDataType: a code, bits and lanes.
_CODES = {dtype: (4 if dtype == BFLOAT16 else "iuf..cb".index(dtype.kind), 8 * dtype.itemsize, 1) for dtype in NAMES}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}

# Functions of our own, since those of `ctypes.pythonapi` share their declared types with every other library.
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_open = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def read(array: Any) -> tuple[int, DType, tuple[int, ...], tuple[int, ...] | None, bool, bool]:
    """The fields of a `Buffer`, as the array's capsule gives them. Strides of None stand for C's order.

    A capsule from before DLPack 1.0 cannot say that it may be written, so it may not.
    By the protocol, asking also makes the default stream wait for the work that is queued on the array.
    """
    subject = f"a value of type {type(array).__name__}"
    if (place := int(array.__dlpack_device__()[0])) not in _ON_DEVICE:
        raise ArgumentError(f"{subject} is on DLPack's device type {place}, which is neither the host nor a CUDA GPU")
    try:
        capsule = _capsule(array)
    except BufferError as error:
        raise ArgumentError(f"{subject} does not show its memory: {error}") from error
    tensor, header = _inside(capsule)
    if header and header.major != 1:
        raise ArgumentError(f"{subject} speaks DLPack {header.major}, though it was asked for version 1")
    if header and header.flags & _COPIED:
        raise ArgumentError(f"{subject} shows only a copy of its memory")
    if (dtype := _DTYPES.get(code := (tensor.code, tensor.bits, tensor.lanes))) is None:
        raise ArgumentError(f"{subject} has DLPack's type code, bits and lanes {code}, which is no supported dtype")
    shape = tuple(tensor.shape[axis] for axis in range(tensor.rank))
    strides = tuple(tensor.strides[axis] * dtype.itemsize for axis in range(tensor.rank)) if tensor.strides else None
    writeable = header is not None and not header.flags & _READ_ONLY
    return (tensor.data or 0) + tensor.byte_offset, dtype, shape, strides, writeable, _ON_DEVICE[place]


@dataclass(frozen=True)
class Offer:
    """What a library's `from_dlpack` takes: the addresses of `array`, on `device`. No work on them may be queued.

    NumPy makes the capsule, which keeps `array` alive, and then its dtype and device are put right.
    """

    array: NDArray[Any]
    device: tuple[int, int]
    writeable: bool

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device

    def __dlpack__(
        self, *, stream: object = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.device):
            raise BufferError("a result is handed over where it lies, without a copy")
        bits = self.array if self.array.dtype.kind == "c" else self.array.view(f"u{self.array.itemsize}")
        capsule = bits.__dlpack__() if max_version is None else bits.__dlpack__(max_version=max_version)
        tensor, header = _inside(capsule)
        if header and not self.writeable:
            header.flags |= _READ_ONLY
        tensor.device_type, tensor.device_id = self.device
        tensor.code = _CODES[self.array.dtype][0]
        return capsule


def _capsule(array: Any) -> Any:
    try:
        return array.__dlpack__(max_version=(1, 0), copy=False)
    except TypeError:  # The protocol's way to find a producer from before 1.0, which never copies.
        return array.__dlpack__()


def _inside(capsule: Any) -> tuple[_Tensor, _Versioned | None]:
    """Good for as long as the capsule lives."""
    address = _open(capsule, name := _name_of(capsule))
    if name == b"dltensor":
        return _Tensor.from_address(address), None
    header = _Versioned.from_address(address)
    return header.tensor, header
