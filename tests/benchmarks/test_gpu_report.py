"""`make gpu-report`, rehearsed at small sizes. No test here looks at a time."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import elementwise, loop_nests
from benchmarks.contest import OURS, Contender, WrongResult
from benchmarks.gpu import find_gpu
from benchmarks.gpu_report import report, supervisor
from benchmarks.gpu_report.__main__ import main
from benchmarks.gpu_report.worker import findings
from benchmarks.gpu_report.workloads import FIRST, WORKLOADS
from benchmarks.polybench import PROBLEMS
from tests.support.machines import python

pytestmark = pytest.mark.gpu

# A worker with no peers, in which some workloads go wrong. It notes each contender that it starts.
SABOTEUR = """
import json, os, signal, sys, time
from dataclasses import replace
from benchmarks import peers, turns
from benchmarks.gpu_report import worker, workloads
from polysched import Module
from tests.support.handwritten import axpy, numbers

job = json.loads(sys.argv[1])
honest = workloads.WORKLOADS[job["name"]]
with open(os.environ["STARTED"], "a") as file:
    print(job["name"], *job["known"], file=file)

def hang():
    with turns.turn_on_gpu():
        time.sleep(1000)

def poison():
    stray = replace(axpy(), source=axpy().source.replace("z[i] =", "z[i + (1ll << 40)] ="))
    Module(stray, "cuda")(1.0, numbers(2), numbers(2))

def contest(gpu, small):
    found = honest(gpu, small)
    entrants = {name: enter for name, enter in found.entrants.items() if name not in peers.NAMES}
    ours = entrants["polysched"]
    entrants |= {
        "crash": {"untiled": lambda: os.kill(os.getpid(), signal.SIGSEGV)},
        "peer": {"torch": lambda: os.kill(os.getpid(), signal.SIGSEGV), "JAX": ours},
        "hang": {"polysched": hang},
        "poison": {"polysched": poison},
        "wrong": {"polysched": lambda: replace(ours(), fetch=lambda y: y.get() + 1)},
        "interrupt": {"JAX": lambda: (os.kill(os.getppid(), signal.SIGINT), time.sleep(1000))},
        None: {},
    }[os.environ.get(job["name"])]
    return replace(found, entrants=entrants)

workloads.WORKLOADS[job["name"]] = contest
worker.main(job)
"""


def saved(folder):
    (path,) = folder.glob("*.json")
    return json.loads(path.read_text()), path.with_suffix(".md").read_text()


@pytest.fixture
def sabotage(monkeypatch, tmp_path):
    """Takes what is to go wrong in each workload, which are then all that there are. Gives the workers' notes."""
    monkeypatch.setattr(supervisor, "WORKER", [sys.executable, "-c", SABOTEUR])
    monkeypatch.setenv("STARTED", str(tmp_path / "started"))

    def plan(**faults):
        monkeypatch.setattr("benchmarks.gpu_report.__main__.WORKLOADS", {name: WORKLOADS[name] for name in faults})
        for name, fault in faults.items():
            monkeypatch.setenv(name, fault) if fault else monkeypatch.delenv(name, raising=False)
        return lambda: (tmp_path / "started").read_text().splitlines()

    return plan


@pytest.mark.mock
def test_workloads_of_each_suite_are_right_on_the_real_libraries_and_their_times_marked_as_meaningless(tmp_path):
    names = [*FIRST, "polybench.mvt"]
    done = python("-m", "benchmarks.gpu_report", *names, "--output", tmp_path, "--commit", "abc1234")
    record, table = saved(tmp_path)
    assert {name: row["outcome"] for name, row in record["rows"].items()} == dict.fromkeys(names, "done")
    assert done.returncode == 0 and table in done.stdout and list(record["rows"])[: len(FIRST)] == list(FIRST)
    assert all(row["times"][OURS] > 0 and row["estimate"] > 0 for row in record["rows"].values())
    assert record["meaningless"] and table.startswith(report.MEANINGLESS)
    assert "Mock GPU, driver for CUDA 13.0, commit abc1234" in table


def test_a_workload_that_goes_wrong_costs_one_row_and_is_not_tried_again(sabotage, tmp_path):
    started = sabotage(copy="crash", small_call="hang", dequantize="poison", bias_gelu="wrong", to_planes="peer")
    options = ["--small", "--output", str(tmp_path), "--patience", "16"]
    assert main(options) == 1
    record, table = saved(tmp_path)
    outcomes = {name: row["outcome"] for name, row in record["rows"].items()}
    assert "illegal memory access" in outcomes.pop("dequantize")
    assert outcomes == {
        "copy": "crashed with status -11",
        "small_call": "hung",
        "bias_gelu": "WrongResult: polysched gives a wrong result for bias_gelu",
        "to_planes": "done",
    }
    assert [name for name, row in record["rows"].items() if OURS in row["times"]] == ["copy", "to_planes"]
    assert "**hung**" in table
    *_, crashed, later = record["rows"]["to_planes"]["times"].values()
    assert crashed == "crashed with status -11" and later > 0, "a peer costs only its own cell"

    assert main(options) == 1 and len(started()) == 6
    sabotage(copy=None)
    assert main([*options, "copy", "--minutes", "0.01"]) == 1 and saved(tmp_path)[0] == record
    assert main([*options, "copy"]) == 0 and started()[6:] == ["copy"]
    assert saved(tmp_path)[0]["rows"]["to_planes"] == record["rows"]["to_planes"]


def test_a_second_run_goes_on_where_the_first_stopped(sabotage, tmp_path, capsys):
    started = sabotage(copy=None, small_call="interrupt", dequantize=None)
    options = ["--small", "--output", str(tmp_path), "--jobs", "1"]
    assert main([*options, "--minutes", "0.01"]) == 0 and "3 rows left: copy" in capsys.readouterr().out
    with pytest.raises(KeyboardInterrupt):
        main(options)
    first, table = saved(tmp_path)
    assert started() == ["copy", "small_call"] and "**unfinished**" in table

    sabotage(copy=None, small_call=None, dequantize=None)
    assert main(options) == 0 and started()[2:] == [f"small_call {OURS}", "dequantize"]
    rows = saved(tmp_path)[0]["rows"]
    assert rows["copy"] == first["rows"]["copy"] and rows["small_call"]["times"] == first["rows"]["small_call"]["times"]
    assert all(row["outcome"] == "done" for row in rows.values()) and len(rows) == 3


def test_rows_of_other_sources_are_not_mixed_in(tmp_path, monkeypatch):
    with find_gpu() as gpu:
        report.Report(tmp_path, gpu, True, None).put("copy", {"times": {}, "outcome": "done"})
        assert list(report.Report(tmp_path, gpu, True, None).rows) == ["copy"]
        monkeypatch.setattr(report, "_digest_of_sources", lambda: "edited")
        assert report.Report(tmp_path, gpu, True, None).rows == {}


def test_a_peer_that_is_absent_wrong_or_broken_costs_one_cell(tmp_path):
    workload = elementwise.WORKLOADS["copy"]
    (x,) = workload.inputs(small=True)
    with find_gpu() as gpu:
        contest = elementwise.contest(workload, gpu, small=True)
        ours = contest.entrants[OURS]

        def times(others):
            found = findings(replace(contest, entrants={OURS: ours, **others}), gpu, ())
            return {who: time for finding in found for who, time in finding.get("times", {}).items()}

        wrong = Contender(lambda: x + 1.001, np.asarray)
        found = times({"torch": lambda: wrong, "torch.compile": lambda: 1 / 0, "JAX": lambda: None})
        assert found.pop(OURS) > 0 and list(found.values()) == ["wrong", "failed", "absent"]
        page = report.Report(tmp_path, gpu, True, None)
    times = {OURS: 2.0, "torch": 8.0, "JAX": 3.0, "untiled": 1.0}
    page.put("copy", {"floor": 1.0, "estimate": 4.5, "times": times, "outcome": "done"})
    assert "| copy | 1.00 | 4.50 | 2.00 | 8.00 |  | 3.00 | 1.50 | untiled 1.00 |\n" in page.markdown()
    assert "measured time for 0 of 1 " in page.markdown()


def test_a_loop_nest_that_is_a_little_off_is_refused():
    with find_gpu() as gpu:
        contest = loop_nests.contest(PROBLEMS["mvt"], gpu, small=True)
        ours = contest.entrants[OURS]()
        contest.check(OURS, arrays := ours.fetch(ours.call()))
        del ours
    with pytest.raises(WrongResult):
        contest.check(OURS, [x * 1.01 for x in arrays])
