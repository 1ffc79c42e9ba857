"""Compiling and loading shared libraries with the host's C++ compiler."""

import _ctypes
import ctypes
import os
import platform
import re
import shlex
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from pathlib import Path

import numpy as np

from polysched.codegen.c.float_operations import INEXACT_FUNCTIONS
from polysched.errors import ToolError
from polysched.process.forks import POSTPONED
from polysched.runtime.caching.cache import cached, private_folder, tolerating_failure
from polysched.runtime.subprocesses import run_program

_HERE = Path(__file__).parent
_TOOL = "C++ compiler"
_COMMON = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-fvisibility=hidden", "-fno-strict-aliasing"]
# The options that bear on values, for the simulator and the host alike. The compiler is to fuse nothing, and to leave
# math functions to the library: it would work out those of constants in another way.
ARITHMETIC = [
    "-ffp-contract=off",
    "-fno-math-errno",
    *(f"-fno-builtin-{name}{suffix}" for name in INEXACT_FUNCTIONS for suffix in ("", "f")),
]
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
    return build_library(f'{caller}#include "engine.cpp"\n', ["-O2"])


def build_program(source: str, kernels: Sequence[str], checked: bool) -> bytes:
    entries = "".join(f"\n__SIM_KERNEL({name})" for name in kernels)
    source = _LONG_LOOP.sub(r"\g<0> __sim::tick();", source)
    text = f'#include "device.h"\n#line 1 "kernels.cu"\n{source}{entries}\n'
    return build_library(text, [*(_CHECKED if checked else _UNCHECKED), *_PROGRAM])


def load(image: bytes) -> ctypes.CDLL:
    """Its functions are called with the GIL held: see runtime/host/caller.py.

    It comes from the cache's folder if that can be used, since the temporary one may be mounted to hold no programs.
    """
    with tolerating_failure():
        return _load(image, private_folder())
    with _temporary_files(), POSTPONED:
        return _load(image, None)


def unloaded_when_dropped(library: ctypes.CDLL) -> ctypes.CDLL:
    """ctypes never unloads one. Each function that is taken from it holds it."""
    weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
    return library


def compiler_version() -> str:
    return run_program([*compiler_command()[0], "--version"]).stdout.partition("\n")[0]


def symbols(image: bytes) -> Iterator[tuple[str, int, int, bool]]:
    """Each symbol of an ELF library: its name, offset and size, and whether it is a variable with no initial value."""
    start, count = int.from_bytes(image[0x28:0x30], "little"), int.from_bytes(image[0x3C:0x3E], "little")
    sections = np.frombuffer(image, _SECTION, count, start).tolist()
    _, _, _, _, start, size, strings, *_ = next(section for section in sections if section[1] == _SYMBOL_TABLE)
    for name, _, _, section, offset, length in np.frombuffer(image, _SYMBOL, size // _SYMBOL.itemsize, start).tolist():
        first = sections[strings][4] + name
        blank = length > 0 and section < count and sections[section][1] == _NO_BITS
        yield image[first : image.index(0, first)].decode(), offset, length, blank


def _load(image: bytes, where: Path | None) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(dir=where, suffix=".so") as file:
        file.write(image)
        file.flush()
        return ctypes.PyDLL(file.name)


@contextmanager
def _temporary_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ToolError(_TOOL, f"building in the temporary folder failed ({error}). Set TMPDIR.") from error


@contextmanager
def _work_folder() -> Iterator[Path]:
    """Not a `TemporaryDirectory`, which a forked child would delete as it exits."""
    with POSTPONED:  # tempfile has a lock.
        path = Path(tempfile.mkdtemp())
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def compiler_command() -> tuple[list[str], str]:
    """The command, and the path of its program."""
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if (path := shutil.which(compiler[0])) is None:
        raise ToolError(_TOOL, f"a C++ compiler is needed, and {compiler[0]} is missing. Install g++, or set CXX.")
    return compiler, path


def build_library(text: str, options: list[str]) -> bytes:
    compiler, path = compiler_command()
    binary = os.stat(path)  # Tells one release from another, without the cost of running it.
    inputs = (compiler, binary.st_size, binary.st_mtime_ns, platform.machine(), _COMMON, options, _headers(), text)
    return cached(inputs, lambda: _compile(compiler, text, options))


def _compile(compiler: list[str], text: str, options: list[str]) -> bytes:
    with _temporary_files(), _work_folder() as work:
        source, output = work / "library.cpp", work / "library.so"
        source.write_text(text, encoding="utf-8", errors="replace")
        command = [*compiler, f"-I{_HERE}", "-x", "c++", "-", "-o", str(output), *_COMMON, *options]
        with source.open("rb") as given:
            done = run_program(command, given)
        if done.returncode or not output.exists():
            raise ToolError(_TOOL, f"{shlex.join(compiler)} failed; g++ 9 or later is needed:\n{done.stderr[:4000]}")
        return output.read_bytes()


@cache
def _headers() -> list[bytes]:
    return [path.read_bytes() for path in sorted(_HERE.iterdir()) if path.suffix in (".h", ".cpp")]
