"""Recognise machine code that the assembler gets wrong.

The threads of a warp that part at a branch meet again at a convergence barrier, of which a warp has a few. Where
branches nest more deeply, ptxas 12.9 and 13.0 save barriers in registers. On an H100 the threads of such a kernel have
come apart for good, so that `__syncthreads` and shuffles no longer held them together.
"""

import struct
from collections.abc import Iterator

import numpy as np

# An instruction has four words. The first holds the opcode, and from bit 16 on the register that it writes.
_SAVE_BARRIER, _NO_REGISTER = 0x355, 0xFF
_EXECUTABLE = 4  # A section's flag, in ELF.


def saves_convergence_barriers(cubin: bytes) -> bool:
    """Whether any kernel has a `BMOV` from a barrier to a register."""
    for code in _code_sections(cubin):
        words = np.frombuffer(code, "<u4")[::4]
        if np.any((words & 0xFFF == _SAVE_BARRIER) & (words >> 16 & 0xFF != _NO_REGISTER)):
            return True
    return False


def _code_sections(elf: bytes) -> Iterator[bytes]:
    table, entry_bytes, count = struct.unpack_from("<Q10xHH", elf, 40)
    for entry in range(table, table + count * entry_bytes, entry_bytes):
        flags, start, length = struct.unpack_from("<8xQ8xQQ", elf, entry)
        if flags & _EXECUTABLE:
            yield elf[start : start + length]
