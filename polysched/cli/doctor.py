"""`doctor`: what this machine has of what the targets need, and what to install for the rest."""

import platform
from argparse import Namespace
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import numpy as np

from polysched.errors import Error, ToolError
from polysched.jit import jit
from polysched.runtime import cache, gpu, nvrtc, targets
from polysched.runtime.simulator.build import compiler_version


def doctor(options: Namespace) -> int:
    """Each line is tried out. The status is 0 if target "auto" works."""
    print(f"polysched {version('polysched')}, Python {platform.python_version()}", end=", ")
    print(", ".join(f"{name} {version(name)}" for name in ("numpy", "islpy")))
    has_gpu = not isinstance(targets.probe(), str)
    checks: dict[str, Callable[[], str]] = {
        "cache": _cache,
        "compiler": lambda: f"{compiler_version()}; {_ran('cpu')}",
        "NVRTC": _nvrtc,
        "driver": lambda: f"CUDA {targets.driver_version()}",
        "GPU": _device,
        **({"PyCUDA": _pycuda} if has_gpu else {}),
    }
    works = {name: _report(name, check) for name, check in checks.items()}
    usable = works["PyCUDA" if has_gpu else "compiler"]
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


def _device() -> str:
    targets.require_gpu()
    device = targets.default_device("cuda")
    return f"sm_{device.architecture}, with {device.multiprocessors} multiprocessors"


def _pycuda() -> str:
    with gpu.driver():
        return _ran("cuda")


def _ran(target: str) -> str:
    x = np.arange(5, dtype=np.float32)
    if not np.array_equal(found := jit(_doubled, target=target)(x), _doubled(x)):
        raise ToolError(target, f"a kernel gave {found} for twice {x}. Please report this.")
    return "a kernel ran"


def _doubled(x: Any) -> Any:
    return 2 * x
