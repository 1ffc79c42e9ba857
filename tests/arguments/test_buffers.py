import itertools
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from polysched.arguments.buffers import Buffer, describe, identical, overlapping, overlaps, overlaps_itself
from polysched.errors import ArgumentError


def exported(**interface):
    return SimpleNamespace(__cuda_array_interface__={"version": 3, "data": (4096, False), **interface})


def bytes_of(buffer):
    starts = (buffer.address + int(np.dot(at, buffer.strides)) for at in np.ndindex(buffer.shape))
    return [start + byte for start in starts for byte in range(buffer.dtype.itemsize)]


def random_buffers(count):
    random = np.random.default_rng(0)
    for _ in range(count):
        rank, dtype = random.integers(0, 4), np.dtype(random.choice(["i1", "i2"]))
        shape, strides = random.integers(0, 5, rank).tolist(), random.integers(-14, 15, rank).tolist()
        yield Buffer(1000 + int(random.integers(12)), dtype, tuple(shape), tuple(strides))


def test_a_numpy_view_is_described_and_seen_again():
    x = np.arange(24).astype(ml_dtypes.bfloat16).reshape(4, 6)[::-1, 1::2]
    buffer = describe(x)
    assert buffer == Buffer(x.ctypes.data, x.dtype, (4, 3), (-12, 4))
    assert buffer.bounds == np.lib.array_utils.byte_bounds(x)
    np.testing.assert_array_equal(buffer.view(), x)
    assert not describe(np.broadcast_to(x, (2, 4, 3))).writeable


@pytest.mark.parametrize("value", [1, 2.0, np.float32(1), [1], None, np.ndarray])
def test_other_values_are_no_buffers(value):
    assert describe(value) is None


def test_the_cuda_interface_may_leave_out_strides_and_spells_bfloat16_as_bytes():
    found = describe(exported(shape=(2, 3), typestr="<V2", strides=None))
    assert found == Buffer(4096, np.dtype(ml_dtypes.bfloat16), (2, 3), (6, 2), on_device=True)


def test_a_mask_is_refused():
    with pytest.raises(ArgumentError, match="mask"):
        describe(exported(shape=(2,), typestr="<f4", mask=exported(shape=(2,), typestr="|b1")))


def test_a_packed_field_is_not_aligned():
    records = np.zeros(4, [("flag", "u1"), ("value", "f4")])
    assert describe(records["flag"]).is_aligned
    assert not describe(records["value"]).is_aligned


def test_overlap_agrees_with_listing_the_bytes():
    for a, b in itertools.pairwise(random_buffers(1500)):
        touched = bytes_of(a)
        assert overlaps(a, b) == bool(set(touched) & set(bytes_of(b))), (a, b)
        assert overlaps_itself(a) == (len(set(touched)) < len(touched)), a


def test_the_host_and_the_device_do_not_overlap():
    device = describe(exported(shape=(4,), typestr="<f4"))
    assert overlaps(device, device)
    assert not overlaps(device, Buffer(4096, device.dtype, (4,), (4,)))


def test_identical_views_may_differ_in_the_stride_of_a_unit_axis():
    x = np.ones((1, 4))
    assert identical(describe(x), describe(as_strided(x, strides=(800, 8))))
    assert not identical(describe(x[0, :2]), describe(x[0, ::2]))


def test_the_pairs_that_overlap_are_those_that_share_a_byte():
    buffers = list(random_buffers(60))
    pairs = itertools.combinations(range(len(buffers)), 2)
    assert overlapping(buffers) == [(m, n) for m, n in pairs if set(bytes_of(buffers[m])) & set(bytes_of(buffers[n]))]
