"""The suite of contractions counts what it says. No test here looks at a time."""

import numpy as np
import pytest

from benchmarks.contest import WrongResult
from benchmarks.contractions import WORKLOADS, counted
from benchmarks.machine_code import inner_loop

pytest.importorskip("cuda.bindings.nvrtc")


@pytest.mark.parametrize(("name", "depth", "registers", "share"), [("sgemm", 16, 168, 0.88), ("ragged", 8, 128, 0.8)])
def test_a_full_size_product_is_one_lean_kernel_with_a_loop_of_arithmetic(name, depth, registers, share):
    row = counted(WORKLOADS[name], small=False)
    assert [row[key] for key in ("Launches", "Spills, B", "Bank conflicts", "Extra memory, MB")] == [1, 0, 0, 0]
    assert row["Registers"] <= registers
    assert [row[key] for key in ("Arithmetic", "Shared loads", "Barriers")] == [depth * 8 * 8, depth * 4, 1]
    assert row["Arithmetic share"] >= share


def test_the_inner_loop_is_the_innermost_with_a_barrier():
    listing = """
.L_x_0:
        /*0000*/       BAR.SYNC 0x0 ;
.L_x_1:
        /*0010*/   @P1 LDS.128 R4, [R2] ;
.L_x_2:
        /*0020*/       FFMA R0, R4, R5, R0 ;
        /*0030*/  @!P2 BRA `(.L_x_2) ;
        /*0040*/       BAR.SYNC 0x0 ;
        /*0050*/   @P0 BRA `(.L_x_1) ;
        /*0060*/       FADD R0, R0, R1 ;
        /*0070*/   @P3 BRA `(.L_x_0) ;
"""
    assert inner_loop(listing) == {"shared loads": 1, "arithmetic": 1, "barriers": 1, "other": 2}


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_result_that_is_a_little_off_is_refused(name):
    workload = WORKLOADS[name]
    inputs = workload.inputs(small=True)
    check, _ = workload.checker(inputs)
    result = workload.function(*inputs)
    check("NumPy", result)
    with pytest.raises(WrongResult, match=f"NumPy gives a wrong result for {name}"):
        check("NumPy", (result * (1.001 if result.dtype == np.float32 else 1.05)).astype(result.dtype))
