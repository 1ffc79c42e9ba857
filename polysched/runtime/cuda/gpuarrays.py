"""PyCUDA's arrays over memory that PyCUDA has not allocated. Importing this imports PyCUDA."""

from functools import lru_cache
from typing import Any

from pycuda.driver import Context, PointerHolderBase
from pycuda.gpuarray import GPUArray

from polysched.arguments.buffers import Buffer
from polysched.model.dtypes import DType


class DeviceMemory(PointerHolderBase):  # type: ignore[misc]
    """The `gpudata` of a result. It goes wherever a `DeviceAllocation` does, and keeps its `owner` alive."""

    def __init__(self, address: int, owner: object) -> None:
        PointerHolderBase.__init__(self)
        self._address, self._owner = int(address), owner

    def get_pointer(self) -> int:
        return self._address

    __int__ = __index__ = get_pointer
    # PyCUDA looks for this on a kernel's argument whose type it does not know.
    gpudata = property(get_pointer)

    def free(self) -> None:
        """Let go of the memory now. As after PyCUDA's own `free`, the array must not be used again."""
        self._address, self._owner = 0, None


def gpuarray_at(address: int, layout: Buffer, owner: object) -> Any:
    """The layout's own address is not used. Some context must be current."""
    # GPUArray's constructor would take a quarter of a call's time, so an array with this layout is copied.
    array = object.__new__(GPUArray)
    array.__dict__ = {**_fields(layout.shape, layout.dtype, layout.strides), "gpudata": DeviceMemory(address, owner)}
    return array


def context_owner(context: int) -> object:
    """What keeps the context alive, if PyCUDA has it current. PyCUDA's own arrays hold the same."""
    current = Context.get_current()
    return current if current is not None and current.handle == context else None


@lru_cache(1024)
def _fields(shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...]) -> dict[str, Any]:
    return dict(vars(GPUArray(shape, dtype, gpudata=0, strides=strides)))
