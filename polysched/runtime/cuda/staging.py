"""Moving NumPy arguments to a GPU and back. A copy keeps its strides, its alignment and its overlap with the others."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from polysched.arguments.buffers import Buffer, spans
from polysched.model.arrays import VECTOR_BYTES
from polysched.runtime.call_plan import ArraySlot
from polysched.runtime.cuda.allocators import Memory
from polysched.runtime.cuda.driver import call


def download(host: int, device: int, nbytes: int, stream: int) -> None:
    """When it returns, the bytes have arrived."""
    call("cuMemcpyDtoHAsync", host, device, nbytes, stream)
    call("cuStreamSynchronize", stream)


class Staging:
    """Making one uploads the operands, and puts their addresses on the device into their slots."""

    def __init__(self, memory: Memory, stream: int, operands: Sequence[ArraySlot], slots: list[Any]) -> None:
        self._stream = stream
        self._blocks: list[tuple[int, int, int, int]] = []  # The block, the host's bounds, and the shift between them.
        self._written: list[tuple[Buffer, int]] = []
        placed = [(operand, operand.at(slots[operand.position])) for operand in operands if operand.buffer.size]
        for low, high in spans(buffer for _, buffer in placed):
            members = [(operand, buffer) for operand, buffer in placed if low <= buffer.address < high]
            block = memory.scratch(low % VECTOR_BYTES + high - low, f"argument {members[0][0].name}")
            shift = block + low % VECTOR_BYTES - low
            self._blocks.append((block, low, high, shift))
            for operand, buffer in members:
                slots[operand.position] += shift
                if operand.written:
                    self._written.append((buffer, shift))
        self.upload()

    def upload(self) -> None:
        """When it returns, the host's bytes may be changed."""
        for _, low, high, shift in self._blocks:
            call("cuMemcpyHtoDAsync", low + shift, low, high - low, self._stream)
            call("cuStreamSynchronize", self._stream)

    def copy_back(self) -> None:
        """Fetch the written arguments. Bytes between their elements belong to someone else, and are left alone."""
        for buffer, shift in self._written:
            low, high = buffer.bounds
            if high - low == buffer.size * buffer.dtype.itemsize:
                download(low, low + shift, high - low, self._stream)
            else:
                span = np.empty(high - low, np.uint8)
                download(span.ctypes.data, low + shift, high - low, self._stream)
                buffer.view()[...] = np.ndarray(buffer.shape, buffer.dtype, span, buffer.address - low, buffer.strides)
