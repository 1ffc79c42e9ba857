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
