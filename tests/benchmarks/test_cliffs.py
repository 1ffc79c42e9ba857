"""The cliffs' suite runs, and its check can fail. The strategies' own tests cover each kind of program."""

import numpy as np
import pytest

import polysched as ps
from benchmarks.cliffs import WORKLOADS, counted
from benchmarks.contest import WrongResult
from benchmarks.estimates import estimate_of


def test_a_row_has_its_launches_and_its_estimate():
    row = counted(WORKLOADS["max_pool"], small=True)
    assert row["Launches"] == 1 and row["Estimate over floor"] >= 1


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_estimate_has_the_simulators_counts(name):
    jitted, inputs = ps.jit(WORKLOADS[name].function, target="sim"), WORKLOADS[name].inputs(small=True)
    estimate, counts = estimate_of(jitted, inputs), jitted.module(*inputs).traffic(*inputs)
    assert estimate.launches == counts.launches
    assert 0.8 < estimate.global_bytes / counts.global_bytes < 1.25


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_reference_is_finite_and_an_error_of_a_hundredth_is_caught(name):
    workload = WORKLOADS[name]
    expected = workload.on_host(workload.function, workload.inputs(small=True))
    assert all(np.isfinite(x).all() for x in expected)
    workload.check("NumPy", expected, expected)
    with pytest.raises(WrongResult):
        workload.check("a planted fault", [1.01 * x for x in expected], expected)
