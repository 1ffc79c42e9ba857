"""NVRTC turns the source into a cubin, and tells what each kernel needs. It runs without a GPU."""

import logging
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from polysched.errors import InternalError, ToolError
from polysched.runtime.caching.cache import cached
from polysched.runtime.cuda.cubins import saves_convergence_barriers

_log = logging.getLogger("polysched")

_TAKE_12 = "pip uninstall nvidia-cuda-nvrtc && pip install 'cuda-bindings[all]<13'"  # With both there, 13 is loaded.

# From so many on, several threads optimise them.
_MANY_KERNELS = 8

_COLLECTIVE = re.compile(r"__syncthreads|__syncwarp|_sync\(|\.sync\.")
_ACCESS = re.compile(r"\b(ld|st)\.(?:\w+\.)*?global\b[\w.:]*?(?:\.v(\d))?\.[a-z]+(\d+)\s")


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: str
    log: str


@dataclass(frozen=True)
class Resources:
    """What one kernel takes. `load_widths` and `store_widths` map bytes to a number of global instructions."""

    kernel: str
    registers: int
    spill_bytes: int
    local_bytes: int
    shared_bytes: int
    load_widths: Mapping[int, int]
    store_widths: Mapping[int, int]


def compile_source(source: str, architecture: int) -> Compiled:
    nvrtc, version = _load()
    supported = _checked(nvrtc.nvrtcGetSupportedArchs())
    if architecture not in supported:
        dropped = architecture < min(supported) and _major(version) > 12
        raise ToolError(
            "NVRTC",
            f"NVRTC {version} cannot compile for sm_{architecture}; it knows {', '.join(map(str, supported))}. "
            + (f"For NVRTC 12, run: {_TAKE_12}" if dropped else "Install a release of NVRTC that matches the GPU."),
        )
    if (specific := "wgmma.mma_async" in source) and architecture != 90:
        raise ToolError("NVRTC", f"the program uses wgmma, which sm_{architecture} lacks: only sm_90 has it.")
    target = f"sm_{architecture}{'a' * specific}"
    # With line information, profilers and compute-sanitizer name the line of the source. The code is the same.
    options = [f"--gpu-architecture={target}", "--std=c++17", "--generate-line-info", "--ptxas-options=--verbose"]
    options.append("--fmad=false")  # The source says what fuses. Else the last product inside `sin` might too.
    # Since 12.9 NVRTC has a cache of its own. It starts the driver for it, and what it finds comes without the log.
    release = tuple(map(int, version.split(".")))
    options += ["--no-cache"] * (release >= (12, 9))
    if release >= (12, 1) and source.count("__global__") >= _MANY_KERNELS:
        options.append(f"--split-compile={min(len(os.sched_getaffinity(0)), _MANY_KERNELS)}")
    entry = cached(("nvrtc", version, options, source), lambda: _compile_safely(nvrtc, source, options))
    log, ptx, cubin = entry.split(b"\0", 2)
    return Compiled(cubin, ptx.decode(), log.decode(errors="replace"))


def resources(compiled: Compiled, kernel: str) -> Resources:
    """Read off the assembler's log and the PTX."""
    log = compiled.log.partition(f"Compiling entry function '{kernel}'")[2].partition("Compiling entry")[0]
    body = compiled.ptx.partition(f".entry {kernel}(")[2].partition("\n}\n\n")[0].partition(".entry ")[0]
    if "registers" not in log:
        raise InternalError(f"NVRTC's log says nothing of kernel {kernel}:\n{compiled.log}")

    def amount(unit: str) -> int:
        return int(match[1]) if (match := re.search(rf"(\d+) {unit}", log)) else 0

    def widths(operation: str) -> dict[int, int]:
        found = (int(lanes or 1) * int(bits) // 8 for name, lanes, bits in _ACCESS.findall(body) if name == operation)
        return dict(sorted(Counter(found).items()))

    spills, local, shared = amount("bytes spill stores"), amount("bytes stack frame"), amount("bytes smem")
    return Resources(kernel, amount("registers"), spills, local, shared, widths("ld"), widths("st"))


def version() -> str:
    return _load()[1]


def check_driver(release: str) -> None:
    """A driver for `release` of CUDA loads the cubins of that major version and of earlier ones."""
    if _major(release) < _major(ours := version()):
        raise ToolError(
            "CUDA driver",
            f"the driver supports CUDA {release}, and cannot load what NVRTC {ours} compiles. Update the driver"
            + (f", or run: {_TAKE_12}" if _major(release) == 12 else "."),
        )


def _major(release: str) -> int:
    return int(release.partition(".")[0])


def _load() -> tuple[Any, str]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise ToolError("NVRTC", f"NVRTC is missing ({error}). Run: pip install 'polysched[nvrtc]'") from error
    return nvrtc, f"{major}.{minor}"


def _compile_safely(nvrtc: Any, source: str, options: list[str]) -> bytes:
    """Code in which threads might not meet again is assembled once more, without optimisation."""
    entry = _compile(nvrtc, source, options)
    if not _COLLECTIVE.search(source) or not saves_convergence_barriers(entry.split(b"\0", 2)[2]):
        return entry
    _log.warning("polysched: a kernel's branches nest too deeply to be optimised safely, so it will run more slowly")
    return _compile(nvrtc, source, [*options, "--ptxas-options=-O0"])


def _compile(nvrtc: Any, source: str, options: list[str]) -> bytes:
    """The log, the PTX and the cubin. NVRTC ends each of the texts with a zero byte."""
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))

    def fetch(part: str) -> bytes:
        data = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{part}Size")(program)))
        _checked(getattr(nvrtc, f"nvrtcGet{part}")(program, data))
        return bytes(data)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = fetch("ProgramLog").rstrip(b"\0")
        if status:
            raise ToolError("NVRTC", f"NVRTC refused the source ({status.name}):\n{log.decode(errors='replace')}")
        return b"\0".join([log, fetch("PTX").rstrip(b"\0"), fetch("CUBIN")])
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(returned: tuple[Any, ...]) -> Any:
    """The bindings return a status, and then the value if there is one."""
    if returned[0]:
        raise ToolError("NVRTC", f"NVRTC failed with {returned[0].name}")
    return returned[-1]
