"""`install-pycuda`: build PyCUDA on a machine that has no CUDA toolkit.

PyCUDA is published as source only. Its build wants two of NVIDIA's headers, cuRAND, and a driver to link against. The
headers come from NVIDIA's wheels, cuRAND is left out, and an empty library takes the driver's place until run time.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from argparse import Namespace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from polysched.errors import ToolError
from polysched.runtime.cuda.first_gpu import DRIVER_LIBRARY
from polysched.runtime.host.compiler import compiler_command

_PYCUDA = "pycuda>=2025.1"
# What is built with the headers of CUDA 12 also runs on later drivers. The reverse is not so.
_HEADERS = {"nvidia-cuda-runtime-cu12": "cuda_runtime", "nvidia-cuda-profiler-api-cu12": "cuda_profiler_api"}
_PIP = [sys.executable, "-m", "pip", "install", "--quiet"]


def install_pycuda(options: Namespace) -> int:
    """Into the environment of the running Python. One that is there already is left alone."""
    try:
        print(f"PyCUDA {version('pycuda')} is installed already.")
    except PackageNotFoundError:
        print("Building PyCUDA, which takes a few minutes.", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            _build(Path(folder))
        print("PyCUDA is installed. `polysched doctor` tries it.")
    return 0


def _build(folder: Path) -> None:
    empty_driver = ["-shared", "-x", "c++", os.devnull, f"-Wl,-soname,{DRIVER_LIBRARY}", "-o", f"{folder}/libcuda.so"]
    _run("making a library to link against", [*compiler_command()[0], *empty_driver])
    _run("fetching NVIDIA's headers", [*_PIP, "--no-deps", "--target", str(folder), *_HEADERS])
    settings = {
        "CUDA_ROOT": str(folder),
        "CUDA_INC_DIR": [str(folder / "nvidia" / package / "include") for package in _HEADERS.values()],
        "CUDADRV_LIB_DIR": [str(folder)],
        "CUDA_ENABLE_CURAND": False,
        "CXXFLAGS": ["-O1", "-g0"],
        # The linker would drop the need for a library that defines nothing.
        "LDFLAGS": [f"-L{folder}", "-Wl,--no-as-needed", "-lcuda"],
    }
    # PyCUDA's setup.py takes each setting as a line of Python, after "--conf:".
    options = shlex.join(f"--conf:{name} = {value!r}" for name, value in settings.items())
    building = "building PyCUDA, which needs g++ and Python's headers,"
    _run(building, [*_PIP, "--no-cache-dir", f"--config-settings=--global-option={options}", _PYCUDA])


def _run(purpose: str, command: list[str]) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        raise ToolError("PyCUDA", f"{purpose} failed:\n{done.stdout[-4000:]}")
