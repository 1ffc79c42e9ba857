"""`.real`, `.imag` and `.view(dtype)`: reading, writing through them, and returning them."""

import ml_dtypes
import numpy as np
import pytest

import polysched as ps
from polysched.checking.samples import copied_arguments
from tests.support.tracing import assert_same, check, sample

Z, X = sample(3, 4, dtype=np.complex128), sample(3, 4, dtype=np.float64)
PICKS = np.array([1, 0, 7, 1])

READS = [
    lambda z, x: (z.real * 2, z.T.imag[1:] + 1, np.real(z[::-1]) - np.imag(z), x.real + x.imag, z[1, 2].imag),
    lambda z, x: (z.view(float) * 2, z.view(float)[:, 1::2] - z.imag, z.view(float).reshape(-1, 2).sum(0)),
    lambda z, x: (x.view(complex) * 1j, x[:, 1:3].view(complex) + 1, x.reshape(-1, 2).view(complex)[:, 0].sum()),
    lambda z, x: (x.view(np.int64) >> 52, x.view(np.uint8).sum(0), z.view(np.uint16)[:, 3::4] + 1),
    lambda z, x: (x.view(np.uint8).copy().view(float), x.view(np.int32)[:, 1:7].view(np.int64) + 0),
    lambda z, x: (z.view(float)[:, PICKS], z.view(float).view(complex).imag[PICKS % 3], x.view()),
    lambda z, x: ((x > 0).view(np.int8) - 1, (x > 0).astype(np.uint8).view(bool), x[0, 0].view(np.int64)),
    lambda z, x: (x.astype(np.float16).view(np.int16), x.astype(np.float32).view(ml_dtypes.bfloat16)[:, 1::2] * 2),
    lambda z, x: (z.astype(np.complex64).view(np.uint64) >> 31, x.astype(np.float32).view(np.complex64) ** 2),
]


@pytest.mark.parametrize("function", READS, ids=lambda f: f"line{f.__code__.co_firstlineno}")
def test_reading(function):
    check(function, Z, X)


def write_parts(z, x):
    z.real[1:] = z.imag[:-1]
    z.imag[z.real > 0] *= 2
    np.add.at(z.real[0], PICKS % 4, 1.5)
    np.negative(z.imag.T, out=z.real.T)
    return z.sum()


def assign_parts(z, x):
    w = np.empty(x.shape, complex)
    w.real, w.imag = x, 1
    z.imag += w.real
    z.real = z.real[::-1]
    return w


def write_halves(z, x):
    halves = z.view(float)
    halves[:] = halves[:, ::-1]
    halves[0, PICKS] = x[0]
    halves[1, 1:-1] += 3
    halves.reshape(3, 4, 2)[2] = halves.reshape(3, 4, 2)[2, :, ::-1]
    for i in range(1, 8):
        halves[2, i] += halves[2, i - 1]


def write_pairs(z, x):
    pairs = x.view(complex)
    pairs *= z[:, :2]
    pairs[pairs.real > 0] = 1j
    x[0].view(complex).imag[:] = 5


def write_bits(z, x):
    x.view(np.uint64)[...] &= 2**63 - 1
    x.view(np.uint8)[:, 7::8] ^= 128
    pixels = np.ones((3, 8), np.uint8)
    pixels.view(np.uint32)[:, 1] = 0x01020304
    return pixels


def keep_a_part(z, x):
    for i in range(3):
        part = z[i].imag
        z[i] *= 2
        x = x + part
    return x, part + 1


def change_the_shape(z, x):
    pairs = (z * 2).view(float)
    pairs.shape = (-1, 2)
    return pairs[:, 1] + 1


WRITES = [change_the_shape, write_parts, assign_parts, write_halves, write_pairs, write_bits, keep_a_part]


@pytest.mark.parametrize("function", WRITES)
def test_writing(function):
    check(function, Z, X)


@pytest.mark.parametrize("target", ["sim", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_targets_agree(target):
    def parts(z, x):
        return write_parts(z, x), write_halves(z, x), write_pairs(z, x), [read(z, x) for read in READS[-3:]]

    ours, theirs = copied_arguments([Z, X]), copied_arguments([Z, X])
    assert_same([ps.jit(parts, target=target)(*ours), *ours], [parts(*theirs), *theirs])


def test_a_returned_view_shares_its_arguments_memory():
    def views(z, x):
        return z.imag, z.T.real[1:, ::-1], z.view(float)[:, 3:], x.view(complex), x.view(np.int16)[1], x.view(np.int64)

    for ours, theirs in zip(ps.jit(views, target="cpu")(Z, X), views(Z, X), strict=True):
        assert ours.__array_interface__ == theirs.__array_interface__


def test_a_write_to_every_half_is_parallel():
    def scale(z):
        z.view(float)[:] *= 2

    schedule = ps.trace(scale, "c128[N]").schedule()
    assert all(loop.parallel for loop in schedule.loops().values())


def store_in_bools(x):
    (x > 0).view(np.uint8)[0] = 2


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x.T.view(complex), "last axis that is contiguous"),
        (lambda x: x[:, :3].view(complex), "multiple of 2"),
        (lambda x: x[0, 0].view(np.int32), "needs a last axis"),
        (lambda x: x.view([("a", "f8")]), "the dtype"),
        (lambda x: x.view(np.matrix), "subclass"),
        (lambda x: x.imag.fill(1), "writing to"),
        (store_in_bools, "writing to"),
    ],
)
def test_what_is_refused(function, message):
    with pytest.raises(ps.Error, match=message):
        ps.trace(function, X)
