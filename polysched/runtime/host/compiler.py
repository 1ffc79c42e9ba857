"""Compiling and loading shared libraries with the host's C++ compiler, for target "cpu" and for the simulator."""

import _ctypes
import ctypes
import os
import platform
import shlex
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import IO

from polysched.codegen.c.float_operations import INEXACT_FUNCTIONS
from polysched.errors import ToolError
from polysched.process.forks import POSTPONED
from polysched.process.threads import side_by_side
from polysched.runtime.caching.cache import cached, private_folder, tolerating_failure
from polysched.runtime.subprocesses import run_program

_TOOL = "C++ compiler"
# So many characters of loops take about a quarter of a second.
_LEAST_SHARE = 16_000
_COMMON = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-fvisibility=hidden", "-fno-strict-aliasing"]

# The options that bear on values, for the simulator and the host alike. The compiler is to fuse nothing, and to leave
# math functions to the library: it would work out those of constants in another way.
ARITHMETIC = [
    "-ffp-contract=off",
    "-fno-math-errno",
    *(f"-fno-builtin-{name}{suffix}" for name in INEXACT_FUNCTIONS for suffix in ("", "f")),
]


def load(image: bytes, mode: int = os.RTLD_LOCAL) -> ctypes.CDLL:
    """Its functions are called with the GIL held: see runtime/host/caller.py.

    It comes from the cache's folder if that can be used, since the temporary one may be mounted to hold no programs.
    """
    with tolerating_failure():
        return _load(image, private_folder(), mode)
    with _work_folder() as work, POSTPONED:
        return _load(image, work, mode)


def unloaded_when_dropped(library: ctypes.CDLL) -> ctypes.CDLL:
    """ctypes never unloads one. Each function that is taken from it holds it."""
    weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
    return library


def compiler_version() -> str:
    return run_program([*compiler_command()[0], "--version"]).stdout.partition("\n")[0]


def _load(image: bytes, where: Path, mode: int) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(dir=where, suffix=".so") as file:
        file.write(image)
        file.flush()
        return ctypes.PyDLL(file.name, mode)


@contextmanager
def _work_folder() -> Iterator[Path]:
    """Not a `TemporaryDirectory`, which a forked child would delete as it exits."""
    try:
        with POSTPONED:  # tempfile has a lock.
            path = Path(tempfile.mkdtemp())
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)
    except OSError as error:
        raise ToolError(_TOOL, f"building in the temporary folder failed ({error}). Set TMPDIR.") from error


def compiler_command() -> tuple[list[str], str]:
    """The command, and the path of its program."""
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if (path := shutil.which(compiler[0])) is None:
        raise ToolError(_TOOL, f"a C++ compiler is needed, and {compiler[0]} is missing. Install g++, or set CXX.")
    return compiler, path


def build_library(text: str, options: list[str], include: Path | None = None, parts: Sequence[str] = ()) -> bytes:
    """`include` is the folder of the text's own headers.

    The `parts` follow the text and need nothing from one another, so that several compilers can share them out.
    """
    headers, search = (_headers(include), [f"-I{include}"]) if include else ([], [])
    compiler, path = compiler_command()
    binary = os.stat(path)  # Tells one release from another, without the cost of running it.
    inputs = (compiler, binary.st_size, binary.st_mtime_ns, platform.machine(), _COMMON, options, headers, text, *parts)
    units = [text + "".join(share) for share in _shares(parts)]
    return cached(inputs, lambda: _compile(compiler, units, [*search, *options]))


def _shares(parts: Sequence[str]) -> list[list[str]]:
    """About as much text for each processor, but enough to repay the start of a compiler."""
    count = min(len(os.sched_getaffinity(0)), len(parts), sum(map(len, parts)) // _LEAST_SHARE)
    shares: list[list[str]] = [[] for _ in range(max(count, 1))]
    for part in sorted(parts, key=len, reverse=True):
        min(shares, key=lambda share: sum(map(len, share))).append(part)
    return shares


def _compile(compiler: list[str], units: Sequence[str], options: list[str]) -> bytes:
    def run(arguments: list[str], output: Path, given: IO[bytes] | None = None) -> None:
        done = run_program([*compiler, *arguments, "-o", str(output), *_COMMON, *options], given)
        if done.returncode or not output.exists():
            raise ToolError(_TOOL, f"{shlex.join(compiler)} failed; g++ 9 or later is needed:\n{done.stderr[:4000]}")

    def translate(text: str, output: Path, *mode: str) -> None:
        source = output.with_suffix(".cpp")
        source.write_text(text, encoding="utf-8", errors="replace")
        with source.open("rb") as given:
            run([*mode, "-x", "c++", "-"], output, given)

    with _work_folder() as work:
        library, objects = work / "library.so", [work / f"unit{n}.o" for n in range(len(units))]
        if len(units) == 1:
            translate(units[0], library)
        else:
            side_by_side([partial(translate, text, path, "-c") for text, path in zip(units, objects, strict=True)])
            run([*map(str, objects), "-Wl,-z,muldefs"], library)  # Each has its copy of what the text defines.
        return library.read_bytes()


@cache
def _headers(folder: Path) -> list[bytes]:
    return [path.read_bytes() for path in sorted(folder.iterdir()) if path.suffix in (".h", ".cpp")]
