"""The host's conversions of float16, beside NumPy's, in each width of vector and outside one."""

import numpy as np
import pytest

import polysched as ps
from polysched.process import machine

HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
LACKING = ["", *(["-mno-avx512f", "-mno-f16c"] if "avx2" in machine.features() else [])]


def convert(halves, floats):
    return halves.astype(np.float32), floats.astype(np.float16)


def hard_floats():
    """Each half, each tie between two, the floats next to those, and NaNs whose set bits a half has no room for."""
    exact = np.append(HALVES[:0x7C00].astype(np.float32), np.float32(65536))
    bits = np.concatenate([exact, (exact[:-1] + exact[1:]) / 2]).view(np.uint32)
    extremes = np.array([0x7F7FFFFF, 0x7F800000, 0x7F800001, 0x7FA00000, 0x7FC00000, 0x7FFFFFFF], np.uint32)
    positive = np.concatenate([extremes, bits, bits + 1, bits[1:] - 1])
    return np.concatenate([positive, positive | 1 << 31]).view(np.float32)


@pytest.mark.parametrize("lacking", LACKING)
def test_every_half_and_every_tie_has_the_right_bits(lacking, monkeypatch):
    monkeypatch.setenv("CXX", f"c++ {lacking}")
    size = f"N{LACKING.index(lacking)}"  # A process loads one library for each source.
    module = ps.trace(convert, f"f16[{size}]", "f32[M]").auto(target="cpu").compile(target="cpu")
    assert "ps::load_half(" in module.source and "ps::store_half(" in module.source

    floats, bits = hard_floats(), HALVES.view(np.uint16).astype(np.uint32)
    with np.errstate(all="ignore"):
        wide, narrow = convert(HALVES, floats)
    wide = np.where(np.isnan(wide), bits >> 15 << 31 | 0x7F800000 | (bits & 0x3FF) << 13, wide.view(np.uint32))
    narrow = np.where(np.isnan(floats), np.signbit(floats) * 0x8000 | 0x7E00, narrow.view(np.uint16))
    for count in None, 1, 7, 15, 31, 63:
        found = module(HALVES[:count], floats[:count])
        np.testing.assert_array_equal(found[0].view(np.uint32), wide[:count])
        np.testing.assert_array_equal(found[1].view(np.uint16), narrow[:count])


def test_a_store_under_a_condition_makes_no_call():
    def triple_most(x, y):
        for i in range(len(x)):
            if i % 5:
                y[i] = 3 * x[i]

    module = ps.trace(triple_most, "f32[N]", "f16[N]").schedule().compile(target="cpu")
    x, y = np.random.default_rng(0).random(101, np.float32), np.ones(101, np.float16)
    module(x, y)
    np.testing.assert_array_equal(y, np.where(np.arange(101) % 5, 3 * x, 1).astype(np.float16))
    assert "ps::store_half(" not in module.source
