"""Moving NumPy arguments to a GPU and back, and arrays on it that are not aligned to a place where they are.

A copy keeps its strides and its overlap with the others. It is aligned as its operand says.
"""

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
        # The bounds of a run of the caller's bytes, the distance to its copy, and whether it is on the device.
        self._blocks: list[tuple[int, int, int, bool]] = []
        self._leases: list[int] = []
        self._written: list[tuple[Buffer, int]] = []
        groups: dict[tuple[int, bool], list[tuple[ArraySlot, Buffer]]] = {}
        for operand in operands:
            if (buffer := operand.at(slots[operand.position])).size:
                off = (operand.buffer.address - buffer.address) % VECTOR_BYTES
                groups.setdefault((off, buffer.on_device), []).append((operand, buffer))
        for (off, _), placed in groups.items():
            self._place(memory, placed, off, slots)
        self.upload()

    def _place(self, memory: Memory, placed: Sequence[tuple[ArraySlot, Buffer]], off: int, slots: list[Any]) -> None:
        """Find room for arrays that all need to lie `off` bytes further from a boundary than they do."""
        for low, high in spans(buffer for _, buffer in placed):
            members = [(operand, buffer) for operand, buffer in placed if low <= buffer.address < high]
            lead = (low + off) % VECTOR_BYTES
            self._leases.append(block := memory.scratch(lead + high - low, f"argument {members[0][0].name}"))
            shift = block + lead - low
            self._blocks.append((low, high, shift, members[0][1].on_device))
            for operand, buffer in members:
                slots[operand.position] += shift
                if operand.written:
                    self._written.append((buffer, shift))

    def upload(self) -> None:
        """When it returns, the host's bytes may be changed."""
        for low, high, shift, on_device in self._blocks:
            call("cuMemcpyDtoDAsync" if on_device else "cuMemcpyHtoDAsync", low + shift, low, high - low, self._stream)
            call("cuStreamSynchronize", self._stream)

    def copy_back(self) -> None:
        """Fetch the written arguments. Bytes between their elements belong to someone else, and are left alone."""
        for buffer, shift in self._written:
            low, high = buffer.bounds
            if buffer.on_device:
                call("cuMemcpyDtoDAsync", low, low + shift, high - low, self._stream)
                call("cuStreamSynchronize", self._stream)
            elif high - low == buffer.size * buffer.dtype.itemsize:
                download(low, low + shift, high - low, self._stream)
            else:
                span = np.empty(high - low, np.uint8)
                download(span.ctypes.data, low + shift, high - low, self._stream)
                buffer.view()[...] = np.ndarray(buffer.shape, buffer.dtype, span, buffer.address - low, buffer.strides)
