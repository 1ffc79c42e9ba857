"""Building the simulator's engine, and CUDA source against its `device.h`."""

import re
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np

from polysched.runtime.host.compiler import ARITHMETIC, build_library

_HERE = Path(__file__).parent
# A program needs no C++ library, and must not get the sanitizers' own. Leaving them out also halves the time.
_PROGRAM = [*ARITHMETIC, "-fno-exceptions", "-nostdlib", "-lm", "-lc", "-lgcc"]
_UNCHECKED = ["-O2"]
_CHECKED = [
    "-O1",
    "-D__SIM_CHECKED",
    "-fsanitize=thread,bounds,integer-divide-by-zero",
    "--param=tsan-instrument-func-entry-exit=0",
    "-fno-tree-loop-im",  # A guarded load that left its loop would look like a race.
    "-fno-tree-sra",  # A copy of a struct stays one access.
    "-fno-toplevel-reorder",  # The gaps stay between the shared arrays.
]

# The head of a loop that is not unrolled. Each of its iterations gives the engine a chance to stop.
_LONG_LOOP = re.compile(r"(?<!#pragma unroll\n)^ *for \(.*\) \{$", re.MULTILINE)

_SECTION = np.dtype("u4, u4, u8, u8, u8, u8, u4, u4, u8, u8")  # Elf64_Shdr
_SYMBOL = np.dtype("u4, u1, u1, u2, u8, u8")  # Elf64_Sym
_SYMBOL_TABLE, _NO_BITS = 2, 8


def build_engine() -> bytes:
    caller = (files("polysched.codegen.cpu") / "caller.h").read_text(encoding="utf-8")
    return build_library(f'{caller}#include "engine.cpp"\n', ["-O2"], _HERE)


def build_program(source: str, kernels: Sequence[str], checked: bool) -> bytes:
    entries = "".join(f"\n__SIM_KERNEL({name})" for name in kernels)
    source = _LONG_LOOP.sub(r"\g<0> __sim::tick();", source)
    text = f'#include "device.h"\n#line 1 "kernels.cu"\n{source}{entries}\n'
    return build_library(text, [*(_CHECKED if checked else _UNCHECKED), *_PROGRAM], _HERE)


def symbols(image: bytes) -> Iterator[tuple[str, int, int, bool]]:
    """Each symbol of an ELF library: its name, offset and size, and whether it is a variable with no initial value."""
    start, count = int.from_bytes(image[0x28:0x30], "little"), int.from_bytes(image[0x3C:0x3E], "little")
    sections = np.frombuffer(image, _SECTION, count, start).tolist()
    _, _, _, _, start, size, strings, *_ = next(section for section in sections if section[1] == _SYMBOL_TABLE)
    for name, _, _, section, offset, length in np.frombuffer(image, _SYMBOL, size // _SYMBOL.itemsize, start).tolist():
        first = sections[strings][4] + name
        blank = length > 0 and section < count and sections[section][1] == _NO_BITS
        yield image[first : image.index(0, first)].decode(), offset, length, blank
