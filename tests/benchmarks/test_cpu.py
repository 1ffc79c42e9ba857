"""The suite for target "cpu": its NumPy versions, and its command."""

import sys
from types import SimpleNamespace

import pytest

from benchmarks import table
from benchmarks.cpu import by_numpy, racing
from benchmarks.cpu.__main__ import main
from benchmarks.cpu.cases import CASES
from benchmarks.cpu.contender import Contender
from benchmarks.loop_nests import check
from benchmarks.polybench import PROBLEMS


@pytest.mark.parametrize("name", PROBLEMS)
def test_numpy_computes_the_same_kernel(name):
    check(PROBLEMS[name], getattr(by_numpy, name), "f64")


def test_the_command_prints_a_row_for_each_case(capsys, monkeypatch):
    pytest.importorskip("numba")
    monkeypatch.setitem(sys.modules, "jax", None)
    monkeypatch.setitem(sys.modules, "torch", None)
    main(["--small", "trisolv"])
    printed = capsys.readouterr().out
    assert "| trisolv " in printed and "geometric mean" in printed and "The worst row is trisolv" in printed
    assert "Not installed: jax, torch" in printed


def test_a_wrong_peer_gets_no_time(monkeypatch):
    peer = SimpleNamespace(contenders=lambda case, written: {"Idle": Contender(lambda *arguments: None)})
    monkeypatch.setitem(sys.modules, "benchmarks.cpu.by_idle", peer)
    case = CASES["trisolv"]
    assert racing.race(case, case.inputs(True), ["idle"], small=True)["Idle"] == "wrong"


def test_the_table_has_a_row_from_each_suite(capsys):
    pytest.importorskip("cuda.bindings.nvrtc")
    names = ["copy", "to_planes", "floyd_by_loops", "min_plus", "trisolv"]
    table.main(["--small", *names])
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    headings, _, *cells = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    rows = [dict(zip(headings, row, strict=True)) for row in cells]
    assert [row["Workload"] for row in rows] == names
    assert rows[2]["Operands"] == "f32[24,24]"
