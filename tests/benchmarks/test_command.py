"""The benchmark command runs, at tiny sizes. No test here looks at a time."""

import pytest

from benchmarks.__main__ import main
from benchmarks.elementwise import WORKLOADS, counted

pytest.importorskip("cuda.bindings.nvrtc")


def rows(text):
    """The cells of the last row under each first cell."""
    cells = ([cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines() if line[:1] == "|")
    return {first: rest for first, *rest in cells}


def test_each_suite_prints_its_table(capsys):
    main(["--small", "copy", "transpose_add", "latency", "first_result", "mvt", "scaling"])
    found = rows(capsys.readouterr().out)
    assert {"copy", "transpose_add", "Function to source, in a warm process", "mvt", "stencil nests"} <= set(found)
    assert "k-means, by means" in found and "bias_gelu" not in found and "gemm" not in found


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
