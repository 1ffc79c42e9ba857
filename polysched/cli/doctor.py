"""`doctor`: what this machine has of what the targets need, and what to install for the rest."""

import platform
from argparse import Namespace
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import numpy as np

from polysched.errors import Error, ToolError
from polysched.jitted.function import jit
from polysched.runtime import targets
from polysched.runtime.caching import cache
from polysched.runtime.cuda import devices, nvrtc
from polysched.runtime.cuda.driver import pycuda
from polysched.runtime.host.compiler import compiler_version


def doctor(options: Namespace) -> int:
    """Each line is tried out. The status is 0 if target "auto" works."""
    print(f"polysched {version('polysched')}, Python {platform.python_version()}", end=", ")
    print(", ".join(f"{name} {version(name)}" for name in ("numpy", "islpy")))
    devices.expect_call("auto")
    has_gpu = not isinstance(devices.probe(), str)
    checks: dict[str, Callable[[], str]] = {
        "cache": _cache,
        "compiler": lambda: f"{compiler_version()}; {_ran('cpu')}",
        "NVRTC": _nvrtc,
        "driver": _driver,
        "GPU": _device,
        **({"PyCUDA": _pycuda} if has_gpu else {}),
    }
    works = {name: _report(name, check) for name, check in checks.items()}
    if has_gpu:
        usable = works["NVRTC"] and works["driver"] and works["PyCUDA"] and _report("launch", lambda: _ran("cuda"))
    else:
        usable = works["compiler"]
    print(f'Target "auto" is "{"cuda" if has_gpu else "cpu"}", and {"works" if usable else "does not work"}.')
    return 0 if usable else 1


def _report(name: str, check: Callable[[], str]) -> bool:
    try:
        works, text = True, check()
    except Error as error:
        works, text = False, str(error)
    print(f"{'ok' if works else 'no':4}{name:10}{text}")
    return works


def _cache() -> str:
    with cache.tolerating_failure():
        cache.store().set("doctor", b"", retry=True)
        return f"{cache.folder()} holds {cache.store().volume() >> 20} of {cache.limit() >> 20} MB"
    raise ToolError(
        "cache", f"{cache.folder()} cannot be used, so each process compiles again. Set POLYSCHED_CACHE_DIR."
    )


def _nvrtc() -> str:
    module = jit(_doubled, target="cuda").module(np.ones(5, np.float32))
    module.resources()
    return f"{nvrtc.version()}; compiles for sm_{module.executable.device.architecture}"


def _driver() -> str:
    release = devices.driver_version()
    try:
        nvrtc.check_driver(release)
    except ToolError as error:
        if error.tool != "NVRTC":  # That has its own line.
            raise
    return f"CUDA {release}"


def _device() -> str:
    devices.require_gpu()
    device = targets.default_device("cuda")
    return f"sm_{device.architecture}, with {device.multiprocessors} multiprocessors"


def _pycuda() -> str:
    built_for = ".".join(map(str, pycuda().get_version()[:2]))
    return f"{version('pycuda')}, built for CUDA {built_for}"


def _ran(target: str) -> str:
    x = np.arange(5, dtype=np.float32)
    if not np.array_equal(found := jit(_doubled, target=target)(x), _doubled(x)):
        raise ToolError(target, f"a kernel gave {found} for twice {x}. Please report this.")
    return "a kernel ran"


def _doubled(x: Any) -> Any:
    return 2 * x
