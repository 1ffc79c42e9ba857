"""Arrays whose elements do not lie at multiples of their size, from every caller and on every target."""

import numpy as np
import pytest

import polysched as ps
from polysched.runtime import realignment


def shifted(values, offset):
    memory = np.full(values.nbytes + 48, 0xAB, np.uint8)
    start = -memory.ctypes.data % 16 + offset
    array = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def packed(values):
    records = np.zeros(values.shape, [("flag", "u1"), ("value", values.dtype)])
    records["flag"], records["value"] = 7, values
    return records["value"]


def update(x, y):
    y += 2 * x
    return y[1:, ::-2], x.sum(1)


X = np.arange(1, 3 * 37 + 1, dtype=np.float32).reshape(3, 37)
LAYOUTS = [lambda x: shifted(x, 1), lambda x: shifted(x, 14), lambda x: shifted(x, 8), packed]


def test_a_module_reads_writes_and_views_them(target):
    module = ps.trace(update, "f32[M,N]", "f32[M,N]").auto(target).compile(target=target)
    for first, second in zip(LAYOUTS * 2, LAYOUTS + LAYOUTS[::-1], strict=True):
        x, y = first(X), second(X)
        view, sums = module(x, y)
        np.testing.assert_array_equal(y, 3 * X)
        np.testing.assert_array_equal(sums, X.sum(1))
        assert view.__array_interface__["data"] == y[1:, ::-2].__array_interface__["data"]
        assert view.strides == y[1:, ::-2].strides


def test_jit_writes_one_field_of_records_and_leaves_the_others(target):
    records, jitted = np.zeros((3, 40), "u1, f4, c8"), ps.jit(update, target=target)
    expected = records.copy()
    for function, table in (jitted, records), (update, expected):
        table["f0"], table["f1"] = 7, 0.5
        for _ in range(2):
            view, _ = function(table["f1"][::-1, 3:], table["f2"][:, :37])
            view += 1
    assert records.tobytes() == expected.tobytes()


def test_the_host_copies_no_shifted_array_and_compiles_once_for_all(monkeypatch):
    monkeypatch.setattr(realignment, "laid_out", None)
    double = ps.jit(lambda x: x + x, target="cpu")
    for offset in 0, 1, 8, 14:
        np.testing.assert_array_equal(double(shifted(X, offset)), 2 * X)
        assert double.module(shifted(X, offset)) is double.module(X)


def test_shifted_arrays_that_overlap_move_together(target):
    def smear(x, y):
        y += x

    z = shifted(X[0], 3)
    ps.jit(smear, target=target)(z[:-1], z[1:])
    np.testing.assert_array_equal(z[1:], X[0, 1:] + X[0, :-1])
    with pytest.raises(ps.ArgumentError, match="cannot both be aligned"):
        ps.jit(smear, target=target)(packed_row := packed(X[0])[:-1], packed_row[::-1])


def test_ravel_of_a_packed_field_is_a_copy_as_in_numpy():
    def clear(x):
        x.ravel()[:] = 0
        return x + 1

    jitted = ps.jit(clear, target="cpu")
    jitted(X.copy())
    np.testing.assert_array_equal(jitted(packed(X)), clear(packed(X)))


@pytest.mark.gpu
def test_an_array_on_the_gpu_may_start_inside_an_element(gpuarray):
    memory = gpuarray.to_gpu(np.frombuffer(b"\7" + X.tobytes() + b"\7", np.uint8))
    y = gpuarray.GPUArray(X.shape, X.dtype, gpudata=int(memory.gpudata) + 1, base=memory)
    jitted = ps.jit(lambda x, y: update(x, y)[1], target="cuda")
    jitted(X, y)
    assert memory.get().tobytes() == b"\7" + (3 * X).tobytes() + b"\7"
    gaps = gpuarray.GPUArray((3, 2), X.dtype, gpudata=int(memory.gpudata) + 1, strides=(16, 8), base=memory)
    with pytest.raises(ps.ArgumentError, match="with gaps between elements"):
        jitted(X[:, :2], gaps)
