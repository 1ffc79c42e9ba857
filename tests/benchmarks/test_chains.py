"""The chains' suite runs, and its check can fail. The strategy's own tests cover each kind of program."""

import pytest

from benchmarks.chains import WORKLOADS, counted
from benchmarks.contest import WrongResult


def test_a_row_has_its_counts():
    pytest.importorskip("cuda.bindings.nvrtc")
    row = counted(WORKLOADS["attention_float32"], small=True)
    assert row["Spills, B"] == 0 and row["Arithmetic"] > 0 and row["Bytes over floor"] >= 1


@pytest.mark.parametrize("name", WORKLOADS)
def test_numpy_passes_the_check_and_a_result_that_is_a_little_off_does_not(name):
    workload = WORKLOADS[name]
    inputs = workload.inputs(small=True)
    check, result = workload.checker(inputs), workload.function(*inputs)
    check("NumPy", result)
    with pytest.raises(WrongResult, match=f"for {name}"):
        check("a planted fault", 1.02 * result)
