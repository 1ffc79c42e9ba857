"""The benchmark command runs, at tiny sizes. No test here looks at a time."""

import time

import numpy as np
import pytest

from benchmarks import peers
from benchmarks.__main__ import main
from benchmarks.elementwise import WORKLOADS, counted

pytest.importorskip("cuda.bindings.nvrtc")


def rows(text):
    """The cells of the last row under each first cell."""
    cells = ([cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines() if line[:1] == "|")
    return {first: rest for first, *rest in cells}


def test_each_suite_prints_its_table(capsys):
    main(["--small", "copy", "transpose_add", "latency", "mvt", "scaling"])
    found = rows(capsys.readouterr().out)
    assert {"copy", "transpose_add", "Function to source, in a warm process", "mvt", "stencil nests"} <= set(found)
    assert "bias_gelu" not in found and "gemm" not in found


def test_an_unknown_name_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["gem"])
    assert "no suite or workload 'gem'" in capsys.readouterr().err


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_full_size_workload_is_one_lean_kernel_of_wide_accesses(name):
    row = counted(WORKLOADS[name], small=False)
    assert (row["Launches"], row["Spills, B"], row["Extra memory, MB"]) == (1, 0, 0)
    assert row["Stores, MB by width"].startswith("16 B") and "," not in row["Stores, MB by width"]
    assert row["Loads, MB by width"].startswith(("16 B", "8 B") if name == "dequantize" else "16 B")


class HostEvent:
    def record(self):
        self.seconds = time.perf_counter()

    def synchronize(self):
        pass

    def time_since(self, start):
        return 1e3 * (self.seconds - start.seconds)


@pytest.fixture
def events(pycuda, monkeypatch):
    """The stand-in driver has no name, and its clock would not see a peer that runs on the host."""
    if not hasattr(pycuda.driver.Device, "name"):
        monkeypatch.setattr(pycuda.driver, "Event", HostEvent, raising=False)
        monkeypatch.setattr(pycuda.driver.Device, "name", lambda _: "stand-in", raising=False)


def race_against(monkeypatch, function):
    def contenders(_, inputs):
        yield peers.Contender("JAX", lambda: function(*inputs), np.asarray)

    monkeypatch.setattr(peers, "contenders", contenders)
    main(["--small", "copy"])


def test_on_a_gpu_it_times_us_and_the_peers(events, monkeypatch, capsys):
    race_against(monkeypatch, lambda x: x + 1)
    found = rows(capsys.readouterr().out)
    row = dict(zip(found["Workload"], found["copy"], strict=True))
    assert row["torch, µs"] == "absent"
    assert float(row["Over best peer"]) == pytest.approx(float(row["polysched, µs"]) / float(row["JAX, µs"]), rel=0.02)

    main(["--small", "mvt"])
    assert "Over floor" in rows(capsys.readouterr().out)["Workload"]


def test_on_a_gpu_it_times_symbolic_sizes_too(events, monkeypatch, capsys):
    monkeypatch.setattr(peers, "contenders", lambda *_: ())
    main(["--small", "squared_distance", "to_planes"])
    found = rows(capsys.readouterr().out)
    for name in "squared_distance", "to_planes":
        assert float(dict(zip(found["Workload"], found[name], strict=True))["Symbolic, µs"]) > 0


def test_a_wrong_result_stops_the_run(events, monkeypatch):
    with pytest.raises(SystemExit, match="JAX gives a wrong result for copy"):
        race_against(monkeypatch, lambda x: x + 1.001)


def test_on_a_gpu_it_times_a_contraction(events, monkeypatch, capsys):
    monkeypatch.setattr(peers, "contenders", lambda *_: ())
    main(["--small", "min_plus"])
    found = rows(capsys.readouterr().out)
    assert float(dict(zip(found["Workload"], found["min_plus"], strict=True))["polysched, µs"]) > 0
