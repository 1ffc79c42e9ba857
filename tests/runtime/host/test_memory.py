"""Large results: NumPy's arrays like any other, in memory that serves again."""

import ctypes
import os
import time

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

import polysched as ps
from tests.support.processes import run_alone

doubled = ps.jit(lambda x: x * 2, target="cpu", varying={"x": [0]})


def test_a_result_owns_its_data_and_can_be_resized():
    result = doubled(x := np.arange(100_000.0))
    assert result.flags.owndata and result.base is None and result.ctypes.data % 64 == 0
    assert (get_handler_name(result), get_handler_name()) == ("polysched", "default_allocator")
    result.resize(300_000, refcheck=False)
    np.testing.assert_array_equal(result, np.concatenate([x * 2, np.zeros(200_000)]))
    result.resize(3, refcheck=False)
    assert result.tolist() == [0, 2, 4]


def test_memory_serves_again_only_when_no_view_is_left():
    x = np.arange(123_456.0)
    view = doubled(x)[5:]
    address = view.base.ctypes.data
    others = [doubled(-x) for _ in range(3)]
    np.testing.assert_array_equal(view, x[5:] * 2)
    del view
    assert doubled(x).ctypes.data == address not in [other.ctypes.data for other in others]


def test_a_result_that_cannot_be_allocated_leaves_numpys_allocator_in_place():
    with pytest.raises(MemoryError):
        ps.jit(lambda x: np.outer(x, x), target="cpu")(np.broadcast_to(1.0, 1 << 27))
    assert get_handler_name() == "default_allocator"


def allocated():
    heap = ctypes.CFUNCTYPE(type("Heap", (ctypes.Structure,), {"_fields_": [("n", ctypes.c_size_t * 10)]}))
    counts = heap(("mallinfo2", ctypes.CDLL(None)))().n
    return counts[4] + counts[7]  # In mapped blocks, and in the arenas.


def give_back():
    x = np.ones(10_000_000)
    doubled(x[:100_000])
    before = allocated()

    for length in range(2_000_000, len(x), 500_000):  # 700 MB, of which no block suits the next.
        doubled(x[:length])
    assert x.nbytes / 2 < allocated() - before < x.nbytes + (257 << 20)
    if not (child := os.fork()):
        os._exit(int(allocated() - before > 1 << 20 or doubled(x).sum() != 2e7))
    assert os.waitpid(child, 0)[1] == 0
    ps.release_memory()
    assert allocated() - before < 1 << 20

    doubled(x)
    deadline = time.monotonic() + 60
    while allocated() - before > 1 << 20:
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
def test_what_is_kept_is_bounded_and_goes_back():
    run_alone(give_back)
