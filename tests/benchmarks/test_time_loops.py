"""The suite of time loops and wavefronts compares like with like. No test here looks at a time."""

import numpy as np
import pytest

from benchmarks import time_peers
from benchmarks.contest import WrongResult
from benchmarks.time_loops import WORKLOADS, counted

pytest.importorskip("cuda.bindings.nvrtc")


def put_in_a_copy(array, part, value):
    return time_peers.put_in_place(array.copy(), part, value)


@pytest.mark.parametrize("put", [time_peers.put_in_place, put_in_a_copy])
@pytest.mark.parametrize("name", time_peers.BODIES)
def test_the_peers_compute_what_the_workload_does(name, put):
    workload, (body, each) = WORKLOADS[name], time_peers.BODIES[name]
    expected, arrays = workload.inputs(11), workload.inputs(11)[:-1]
    workload.function(*expected)
    for _ in range(workload.steps // each):
        arrays = body(put, *arrays)
    np.testing.assert_array_equal(arrays, expected[:-1])
    assert np.abs(arrays).max() < 100, "an unstable scheme would hide errors behind its largest element"


def test_edit_distance_is_levenshtein():
    a, b = (np.frombuffer(word, np.uint8) for word in (b"kitten", b"sitting"))
    WORKLOADS["edit_distance"].function(a, b, table := np.add.outer(np.arange(7), np.arange(8)))
    assert table[-1, -1] == 3


def test_a_result_that_is_a_little_off_is_refused():
    workload = WORKLOADS["jacobi2d"]
    a, b, _ = workload.inputs(9)
    with pytest.raises(WrongResult, match="JAX gives a wrong result for jacobi2d"):
        workload.check("JAX", [a, b * 1.01], [a, b])


def test_jacobi2d_moves_a_sixth_of_the_bytes():
    row = counted(WORKLOADS["jacobi2d"], small=False)
    assert 1 / 64 < row["Bytes over untiled"] <= 1 / 6 and 1 < row["Work over untiled"] < 2
    assert (row["Untiled launches"], row["Spills, B"]) == (64, 0) and row["Extra memory, MB"] <= 2 * 4 * 8192**2 / 1e6


def test_edit_distance_saves_launches_and_sectors():
    row = counted(WORKLOADS["edit_distance"], small=False)
    assert (row["Launches"], row["Untiled launches"], row["Spills, B"], row["Extra memory, MB"]) == (255, 16383, 0, 0)
    assert row["Sectors over untiled"] < 0.1
