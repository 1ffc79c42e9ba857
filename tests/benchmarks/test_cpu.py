"""The suite for target "cpu": its NumPy versions, and its command."""

import pytest

from benchmarks.cpu.cases import CASES
from benchmarks.loop_nests import check
from benchmarks.polybench import PROBLEMS


@pytest.mark.parametrize("name", PROBLEMS)
def test_numpy_computes_the_same_kernel(name):
    check(PROBLEMS[name], CASES[name].by_numpy, "f64")


def test_the_command_prints_a_row_for_each_case(capsys):
    pytest.importorskip("numba")
    from benchmarks.cpu.__main__ import main

    main(["--small", "trisolv"])
    printed = capsys.readouterr().out
    assert "| trisolv " in printed and "geometric mean" in printed


def test_the_table_has_a_row_from_each_suite(capsys):
    pytest.importorskip("numba")
    pytest.importorskip("cuda.bindings.nvrtc")
    from benchmarks.table import main

    names = ["copy", "to_planes", "floyd_by_loops", "min_plus", "trisolv"]
    main(["--small", *names])
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    headings, _, *cells = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    rows = [dict(zip(headings, row, strict=True)) for row in cells]
    assert [row["Workload"] for row in rows] == names
    assert [row["Workload"] for row in rows if row["Numba / ours"]] == ["copy", "trisolv"]
    assert rows[2]["Operands"] == "f32[24,24]"
