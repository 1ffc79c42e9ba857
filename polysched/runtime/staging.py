"""Moving NumPy arguments to a GPU and back. A copy keeps its strides, its alignment and its overlap with the others."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from polysched.model.arrays import VECTOR_BYTES
from polysched.model.buffers import Buffer, spans
from polysched.runtime.kinds import host_bytes
from polysched.runtime.plan import Operand
from polysched.runtime.pool import Pool


class Staging:
    """Making one uploads the operands, and puts their addresses on the device into their slots."""

    def __init__(self, driver: Any, pool: Pool, operands: Sequence[Operand], slots: list[Any]) -> None:
        self._driver = driver
        self._leases = []
        self._written: list[tuple[Buffer, int]] = []
        placed = [(operand, operand.at(slots[operand.position])) for operand in operands if operand.buffer.size]
        for low, high in spans(buffer for _, buffer in placed):
            members = [(operand, buffer) for operand, buffer in placed if low <= buffer.address < high]
            self._leases.append(pool.lease(low % VECTOR_BYTES + high - low, f"argument {members[0][0].name}"))
            shift = self._leases[-1] + low % VECTOR_BYTES - low
            driver.memcpy_htod(low + shift, host_bytes(low, high - low))
            for operand, buffer in members:
                slots[operand.position] += shift
                if operand.written:
                    self._written.append((buffer, shift))

    def copy_back(self) -> None:
        """Fetch the written arguments. Bytes between their elements belong to someone else, and are left alone."""
        for buffer, shift in self._written:
            low, high = buffer.bounds
            if high - low == buffer.size * buffer.dtype.itemsize:
                self._driver.memcpy_dtoh(host_bytes(low, high - low), low + shift)
            else:
                span = np.empty(high - low, np.uint8)
                self._driver.memcpy_dtoh(span, low + shift)
                buffer.view()[...] = np.ndarray(buffer.shape, buffer.dtype, span, buffer.address - low, buffer.strides)
