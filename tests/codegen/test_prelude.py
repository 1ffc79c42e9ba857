"""The choice of helpers, and those that no operation reaches: vector accesses, index arithmetic and faults."""

import itertools
import re

import numpy as np
import pytest

from polysched.codegen.c.constants import memory_type
from polysched.codegen.prelude import prelude
from polysched.model.dtypes import BY_NAME
from tests.support.toolchains import call, on_host, with_nvrtc

VECTORS = [
    (BY_NAME[name], size // BY_NAME[name].itemsize)
    for name in ("bool", "i8", "f16", "f32", "f64")
    for size in (2, 4, 8, 16)
    if size >= BY_NAME[name].itemsize
]


def reversal(dtype, width, suffix=""):
    kind = memory_type(dtype)
    return f"""
    extern "C" __global__ void reverse_{dtype}_{width}{suffix}(const {kind}* x, {kind}* y) {{
      {kind} a[{width}], b[{width}];
      ps::load{suffix}<{width}>(a, x);
      for (int i = 0; i < {width}; ++i) b[i] = a[{width} - 1 - i];
      ps::store{suffix}<{width}>(y, b);
    }}"""


def array_at(misalignment, dtype, length):
    raw = np.random.default_rng(length).integers(0, 2 if dtype.kind == "b" else 100, 64, np.uint8)
    start = -raw.ctypes.data % 16 + misalignment
    return raw[start : start + length * dtype.itemsize].view(dtype)


def test_only_what_is_used_is_included():
    assert prelude("y[i] = x[i] + ::expf(steps::min);") == ""
    text = prelude("y[i] = ps::to_bfloat16(x[i]);")
    assert text.index("struct BFloat16") < text.index("to_bfloat16(")
    assert "from_bfloat16" not in text and "Half" not in text


def test_vector_accesses_move_the_elements(tmp_path, capfd):
    body = "".join(reversal(*vector, suffix) for vector in VECTORS for suffix in ("", "_if_aligned"))
    library = on_host(body, tmp_path, "-O2")
    for dtype, width in VECTORS:
        for suffix, offset in ("", 0), ("_if_aligned", 0), ("_if_aligned", dtype.itemsize):
            x, y = array_at(offset, dtype, width), array_at(offset, dtype, width + 1)
            after = y[-1]
            call(library, f"reverse_{dtype}_{width}{suffix}", x, y)
            assert y.tolist() == [*x[::-1].tolist(), after]
    assert "runtime error" not in capfd.readouterr().err


def test_the_sanitizer_sees_a_misaligned_vector(tmp_path, capfd):
    library = on_host(reversal(dtype := BY_NAME["f16"], 4), tmp_path, "-O2")
    call(library, "reverse_float16_4", array_at(2, dtype, 4), array_at(0, dtype, 4))
    assert "misaligned address" in capfd.readouterr().err


@pytest.mark.parametrize("suffix", ["", "_if_aligned"])
def test_a_vector_is_one_access_and_stays_in_registers(suffix):
    ptx = with_nvrtc("".join(reversal(*vector, suffix) for vector in VECTORS)).decode()
    assert ".local" not in ptx
    for (dtype, width), kernel in zip(VECTORS, ptx.split(".entry")[1:], strict=True):
        for kind in "ld", "st":
            accesses = re.findall(rf"{kind}\.global(?:\.v(\d))?\.[a-z](\d+)", kernel)
            sizes = [int(lanes or 1) * int(bits) // 8 for lanes, bits in accesses]
            assert max(sizes) == width * dtype.itemsize, kernel
            assert suffix or len(sizes) == 1, kernel


INDICES = """
extern "C" __global__ void indices(const int* a, const long long* b, long long* out) {
  out[0] = ps::floor_div(*a, *b);
  out[1] = ps::floor_mod(*a, *b);
  out[2] = ps::floor_div(*b, *a);
  out[3] = ps::floor_mod(*b, *a);
  out[4] = ps::min(*a, *b);
  out[5] = ps::max(*a, *b, 3);
}
extern "C" __global__ void check(float* x, int valid, int* fault, int number) {
  *x = ps::checked(*x, valid, fault, number);
}"""


def test_index_arithmetic_is_pythons_and_the_first_fault_stays(tmp_path):
    library = on_host(INDICES, tmp_path)
    out = np.empty(6, np.int64)
    for a, b in itertools.product([-(2**31), -7, -1, 0, 1, 6, 2**31 - 1], [-(2**40), -3, -1, 0, 1, 3, 2**40 + 1]):
        call(library, "indices", np.array(a, np.int32), np.array(b, np.int64), out)
        assert out.tolist() == [
            *(divmod(a, b) if b else (0, 0)),
            *(divmod(b, a) if a else (0, 0)),
            min(a, b),
            max(a, b, 3),
        ]

    x, fault = np.array(5, np.float32), np.array(0, np.int32)
    call(library, "check", x, 1, fault, 3)
    assert (x, fault) == (5, 0)
    call(library, "check", x, 0, fault, 3)
    call(library, "check", x, 0, fault, 4)
    assert (x, fault) == (0, 3)


def test_index_arithmetic_and_faults_compile_with_nvrtc():
    assert with_nvrtc(INDICES).count(b".entry") == 2
