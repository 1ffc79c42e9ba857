"""The suite of reductions, layouts and pipelines counts what it says. No test here looks at a time."""

import numpy as np
import pytest

from benchmarks import array_programs
from benchmarks.contest import WrongResult
from benchmarks.memory_bound import WORKLOADS, Workload, counted

pytest.importorskip("cuda.bindings.nvrtc")


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("name", ["transpose_add", "nchw_to_nhwc", "to_planes"])
def test_a_full_size_layout_change_is_one_lean_kernel(name, symbolic):
    row = counted(WORKLOADS[name], small=False, symbolic=symbolic)
    assert (row["Launches"], row["Bank conflicts"], row["Spills, B"], row["Extra memory, MB"]) == (1, 0, 0, 0)
    assert row["Bytes over floor"] == pytest.approx(1, abs=0.05)
    assert row["Sectors over floor"] == pytest.approx(1, abs=0.1)


def test_the_ratios_show_strides_and_count_a_cached_operand_once():
    def every_fourth(x, scale):
        return x[:, ::4] * scale

    row = counted(Workload(every_fourth, "f4 M 64, f4 1", {"M": 4096}, {"M": 3}), small=False, symbolic=False)
    assert row["H100 floor, µs"] == pytest.approx((4096 * (64 + 16) + 1) * 4 / 3e6)
    assert row["Bytes over floor"] == pytest.approx((16 + 16) / (64 + 16), abs=1e-4)
    assert row["Sectors over floor"] >= 1


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_result_that_is_a_little_off_is_refused(name):
    workload = WORKLOADS[name]
    inputs = workload.inputs(small=True)
    check, floor = workload.checker(inputs)
    result = np.asarray(workload.function(*inputs))
    assert floor.bytes == sum(x.nbytes for x in inputs) + result.nbytes
    check("NumPy", result)
    with pytest.raises(WrongResult, match=f"NumPy gives a wrong result for {name}"):
        check("NumPy", result * 1.01)


def test_harris_finds_a_corner_and_not_an_edge():
    image = np.zeros((16, 16))
    image[8:, 8:] = 1
    response = array_programs.harris(image)
    assert np.unravel_index(response.argmax(), response.shape) == (6, 6)
    assert response[10, 6] < 0 == response[1, 1]
