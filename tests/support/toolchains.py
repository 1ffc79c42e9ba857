"""Device code compiled directly, without the runtime: by the host's compiler under its sanitizer, and by NVRTC."""

import ctypes
import subprocess

import pytest

from polysched.codegen.prelude import prelude

_KEYWORDS = "#include <math.h>\n#define __device__\n#define __global__\n#define __forceinline__ inline\n"


def on_host(body, folder, optimisation="-O0"):
    """The library of `body`'s kernels, as plain functions. Undefined behaviour in them is printed to stderr."""
    library = folder / "kernels.so"
    checks = ["-fsanitize=undefined,float-cast-overflow", "-fno-sanitize=null,pointer-overflow"]
    subprocess.run(
        ["g++", "-std=c++17", optimisation, *checks, "-shared", "-fPIC", "-o", library, "-xc++", "-"],
        input=(_KEYWORDS + prelude(body) + body).encode(),
        check=True,
    )
    return ctypes.CDLL(str(library))


def call(library, name, *arguments):
    """Run a kernel on NumPy arrays and integers."""
    getattr(library, name)(*(a if isinstance(a, int) else ctypes.c_void_p(a.ctypes.data) for a in arguments))


def with_nvrtc(body, kind="ptx", architecture=80):
    """PTX or a cubin, as bytes."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    if architecture == 70 and nvrtc.nvrtcVersion()[1] >= 13:
        pytest.skip("CUDA 13 has dropped sm_70")
    _, program = nvrtc.nvrtcCreateProgram((prelude(body) + body).encode(), b"kernels.cu", 0, [], [])

    def fetched(part):
        buffer = bytearray(getattr(nvrtc, f"nvrtcGet{part}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{part}")(program, buffer)
        return bytes(buffer)

    options = [b"-std=c++17", f"-arch={'compute' if kind == 'ptx' else 'sm'}_{architecture}".encode()]
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, fetched("ProgramLog").decode()
        return fetched(kind.upper())
    finally:
        nvrtc.nvrtcDestroyProgram(program)
