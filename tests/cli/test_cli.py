"""The command line, on files as a user has them."""

import os
import pickle
import re
import runpy
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import polysched as ps
from polysched.cli import main
from polysched.cli.show import VIEWS
from tests.support.programs import matmul
from tests.support.tracing import sample

KERNELS = """\
import numpy as np
import polysched as ps

print("loading")

def matmul(A, B, C):
    for i in range(A.shape[0]):
        for j in range(B.shape[1]):
            for k in range(A.shape[1]):
                C[i, j] += A[i, k] * B[k, j]

@ps.jit(device=ps.Device(threads_per_block=64))
def scale(file, by=2.0):
    file *= by
    return {"sum": file.sum(), "rows": len(file)}

def running(x):
    for i in range(1, len(x)):
        x[i] += x[i - 1]

def smallest(x):
    x.sort()
    return x[:3]

program = ps.trace(matmul, "f32[M,K]", "f32[K,N]", "f32[M,N]")
tiled = program.schedule().tile(i=4)

if __name__ == "__main__":
    raise SystemExit("ran as a script")
"""
MATMUL = "kernels.py:matmul f32[M,K] f32[K,N] C=f32[M,N] --target sim"
PROGRAM = ps.trace(matmul, "f32[M,K]", "f32[K,N]", "f32[M,N]")


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Runs a command line beside kernels.py, checks its status, and returns what it printed to each stream."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("kernels.py").write_text(KERNELS)

    def command(line, status=0):
        try:
            found = main(shlex.split(line))
        except SystemExit as stop:
            found = stop.code
        printed = capfd.readouterr()
        assert found == status and "Traceback" not in printed.err, printed.err
        return printed

    return command


def test_emit_writes_the_source_and_nothing_else(cli):
    source = PROGRAM.auto(target="sim").compile(target="sim").source
    assert tuple(cli(f"emit {MATMUL}")) == (source, "loading\n")
    assert cli(f"emit {MATMUL} -o matmul.cu").out == "" and Path("matmul.cu").read_text() == source


def test_steps_start_from_the_source_order_and_may_be_chained(cli):
    expected = PROGRAM.schedule().tile(i=4, j=8).bind({"i.tile": "block.x"}).unroll("k", 2)
    steps = """--step 'tile(i=4, j=8).bind({"i.tile": "block.x"})' --step '.unroll("k", 2)'"""
    assert cli(f"show {MATMUL} {steps}").out == f"{expected}\n"
    assert cli(f"show {MATMUL} --schedule source").out == f"{PROGRAM.schedule()}\n"


def test_a_name_may_be_a_program_or_a_schedule(cli):
    assert cli("show kernels.py:tiled").out == f"{PROGRAM.schedule().tile(i=4)}\n"
    assert cli("show kernels.py:tiled --step 'split(j=2)'").out == f"{PROGRAM.schedule().tile(i=4).split(j=2)}\n"
    auto = f"{PROGRAM.auto(target='sim')}\n"
    assert cli("show kernels.py:program --target sim").out == auto
    assert cli("show kernels.py:tiled --schedule auto").out == auto


def test_every_view_prints_under_its_heading(cli):
    output = cli("show kernels.py:tiled " + " ".join(f"--view {view}" for view in VIEWS)).out
    parts = dict(zip(*[iter(re.split(r"(?m)^== (\w+) ==\n", output)[1:])] * 2, strict=True))
    assert list(parts) == list(VIEWS) and len({text.strip() for text in parts.values()} - {""}) == len(VIEWS)
    assert "flow on C" in parts["dependences"] and "matmul_kernel0" in parts["kernels"]


def test_what_auto_gave_up_is_said(cli):
    assert "note: One thread runs S0" in cli("emit kernels.py:running f32[N]").err


@pytest.mark.parametrize("file", ["saved.json", "saved.yaml"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_order_comes_back_however_it_was_stored(cli, file, encoding):
    cli(f"emit kernels.py:tiled -o {file}")
    Path(file).write_bytes(Path(file).read_text().replace("\n", "\r\n").encode(encoding))
    Path("kernels.py").write_bytes(KERNELS.replace("\n", "\r\n").encode("utf-8-sig"))
    assert cli(f"emit {MATMUL} --schedule {file}").out == cli("emit kernels.py:tiled").out
    assert ("tile(i=4)\n" if "json" in file else "S0(4 * c0 + c1, c2, c3);") in cli(f"show {file}").out
    assert f"--schedule {file}" in cli(f"run {file}", 1).err


def test_a_pickled_schedule_needs_no_other_file(cli):
    source = cli("emit kernels.py:tiled").out
    cli("emit kernels.py:tiled -o tiled.pkl")
    os.remove("kernels.py")
    assert cli("emit tiled.pkl").out == source
    output = cli("run tiled.pkl --target sim --size K=2 --size N=3 --check").out
    assert output.startswith("matmul ran on sim at M=64, K=2, N=3\nC: f32[64, 3]\n")
    assert int(re.search(r"agrees with the interpreter in (\d+) runs", output)[1]) > 5


@pytest.mark.parametrize("name", ["matmul", "tiled"])
def test_run_reads_and_saves_arrays(cli, name):
    arrays = {"A": sample(5, 3), "B": sample(3, 7), "C": sample(5, 7)}
    for key, array in arrays.items():
        np.save(key, array)
    output = cli(f"run kernels.py:{name} A.npy --target sim --check --traffic B=B.npy C=C.npy -o out.npz").out
    assert "in 1 run\n" in output and "  launches: 1\n" in output
    with np.load("out.npz") as saved:
        assert list(saved) == ["C"]
        np.testing.assert_allclose(saved["C"], arrays["C"] + arrays["A"] @ arrays["B"], atol=1e-5)
    assert (np.load("C.npy") == arrays["C"]).all()


@pytest.mark.parametrize(("scalar", "factor"), [("", 2), ("by=-0.5", -0.5), ("-3", -3)])
def test_run_takes_numbers_and_defaults_and_names_each_result(cli, scalar, factor):
    np.save("x", x := sample(6))
    cli(f"run kernels.py:scale x.npy {scalar} --target sim -o out.npz")
    with np.load("out.npz") as saved:
        assert (saved["file"] == x * factor).all() and saved["result['rows']"] == 6
        assert saved["result['sum']"] == pytest.approx(x.sum() * factor, rel=1e-5)


@pytest.mark.parametrize("factor", ["-1e-3", "-inf", "nan"])
def test_run_takes_any_float_and_either_byte_order(cli, factor):
    np.save("x.npy", np.array([1, 2], ">f8"))
    cli(f"run kernels.py:scale x.npy --target sim {factor} -o out.npz")
    np.testing.assert_array_equal(np.load("out.npz")["file"], np.array([1, 2]) * float(factor))


def test_for_the_host_the_source_is_what_the_host_builds(cli):
    line = MATMUL.replace("sim", "cpu")
    assert cli(f"emit {line}").out == PROGRAM.auto("cpu").compile(target="cpu").source
    assert "target cpu" in cli(f"show {line} --view kernels").out


def test_the_check_keeps_a_given_number_at_every_size(cli):
    Path("root.py").write_text("import math\ndef root(x, a):\n    return x * math.sqrt(a - 5)\n")
    assert "agrees with the function" in cli("run root.py:root f32[N] 9.0 --target sim --check").out
    assert "math.sqrt has no value" in cli("run root.py:root f32[N] 1.0 --target sim --check", 1).err


def test_a_jitted_function_keeps_its_device(cli):
    assert '"threads_per_block": 64' in cli("emit kernels.py:scale f32[N] --format steps").out


def test_a_jitted_function_keeps_the_order_of_its_sums_if_it_asks_to(cli):
    lines = ["import polysched as ps", "free = lambda x: x.sum()", "strict = ps.jit(free, reassociate=False)"]
    Path("sums.py").write_text("\n".join(lines))
    assert "One thread runs" in cli("emit sums.py:strict f32[4096]").err
    assert "One thread runs" not in cli("emit sums.py:free f32[4096]").err


def test_the_seed_decides_the_data(cli):
    first, again, other = (cli(f"run kernels.py:running i32[9] --target sim --seed {n}").out for n in (1, 1, 2))
    assert first == again != other


def test_a_difference_fails_the_check(cli, monkeypatch):
    compile_ = ps.Schedule.compile
    other = ps.trace(lambda x: None, "i32[N]")
    monkeypatch.setattr(ps.Schedule, "compile", lambda _, target: compile_(other.schedule(), target))
    printed = cli("run kernels.py:running i32[N] --target sim --check", 1)
    assert re.search(r"running differs from its function at N=64:\n  x\[1\] is", printed.err)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("show missing.py:f", "missing.py: No such file"),
        ("show kernels:running", "nor like FILE.py:NAME"),
        ("show kernels.py:scale float32", "file='float32' is a string"),
        ("show .", "Is a directory"),
        ("show kernels.py", "as in kernels.py:NAME; it has matmul, scale, running"),
        ("show kernels.py:np", "no function, program or schedule 'np'"),
        ("show kernels.py:running", "missing a required argument: 'x'. Give each"),
        ("show kernels.py:running x=f32[N] x=3", "x is given twice"),
        ("show kernels.py:running f33[N]", "not like 'f32[M,1024]'"),
        ("show kernels.py:smallest f32[N]", "Unsupported: kernels.py:22: "),
        ("show kernels.py:running f32[N] --step 'reverse(\"i\")'", "S0(i=1) writes x[1]"),
        ("show kernels.py:tiled --step 'tile(q=2)'", "no loop 'q'"),
        ("show kernels.py:tiled --step 'compile()'", "no step 'compile'"),
        ("show kernels.py:tiled --step 'reverse()'", "reverse: missing a required argument"),
        ("show kernels.py:tiled --step 'reverse(i)'", "literal arguments"),
        ("show kernels.py:tiled --step tile", "literal arguments"),
        ('show kernels.py:tiled --step \'split(j=open("made", "w"))\'', "literal arguments"),
        ("show kernels.py:tiled A=f32[3,3]", "traced already"),
        ("run kernels.py:tiled Z=1", "one value for each of A, B, C"),
        ("run kernels.py:tiled --size Q=1", "no size 'Q'; the sizes are M, K, N"),
        ("run kernels.py:tiled --size M=-1", "M = -1"),
        ("run kernels.py:tiled --size M=99999999999", "bytes; the limit"),
        ("run kernels.py:tiled x.npy x.npy", "B has K = 2, but K is 3"),
        ("run kernels.py:running junk.npy", "not an array that np.save wrote"),
        ("run kernels.py:running x.npy -o ./x.npy", "is an input of this command"),
        ("emit kernels.py:tiled -o kernels.py", "is an input of this command"),
        ("emit kernels.py:tiled -o nowhere/a.cu", "nowhere/a.cu: No such file"),
        ("show syntax.py:f", "syntax.py:2 raised SyntaxError"),
        ("show exits.py:f", "exits.py:2 raised SystemExit: 0"),
        ("show junk.pkl", "not a pickle"),
        ("show list.pkl", "holds a value of type list"),
        ("show junk.json", "not valid JSON"),
        ("show junk.yaml", "starts with `domain:`"),
        ("show x.npy", "is not text"),
        ("show empty.yaml", "is empty"),
        ("show kernels.py:tiled --schedule junk.yaml", "ArgumentError"),
    ],
)
def test_bad_input_is_named_and_nothing_is_lost(cli, line, message):
    np.save("x", sample(2, 3))
    texts = {f"junk.{suffix}": "junk" for suffix in ("npy", "pkl", "json", "yaml")}
    for name, text in (texts | {"syntax.py": "\ndef f(:", "exits.py": "import sys\nsys.exit(0)"}).items():
        Path(name).write_text(text)
    Path("empty.yaml").touch()
    Path("list.pkl").write_bytes(pickle.dumps([]))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in cli(f"{line} --target sim", 1).err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    "line",
    ["", "frobnicate", "show", "show a --colour", "run a --size N", "run a --seed -1", "emit a --format pickle"],
)
def test_wrong_usage_exits_with_2(cli, line):
    assert cli(line, 2).err.startswith("usage: polysched")


def test_a_fault_of_our_own_leaves_a_reproducer(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("polysched.compiling.executables.lower", lambda state: {}["planted"])
    script = re.search(r"KeyError: 'planted'\n.*report it with (\S+),", cli("emit kernels.py:tiled", 70).err)[1]
    with pytest.raises(KeyError, match="planted"):
        runpy.run_path(script)


def test_as_a_process_it_imports_neighbours_and_ends_quietly_on_a_closed_pipe(tmp_path):
    (tmp_path / "neighbour.py").write_text("def grow(é):\n    return é + 1\n", "utf-8")
    (tmp_path / "main.py").write_text("from neighbour import grow\n")
    command = [sys.executable, "-m", "polysched", "show", f"{tmp_path / 'main.py'}:grow", "i8[3]", "--schedule=source"]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}, check=True)
    assert rb"\xe9[" in done.stdout
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_the_manual_prints_what_it_shows(cli):
    page = (Path(__file__).parents[2] / "docs" / "cli.md").read_text("utf-8")
    Path("kernels.py").write_text(re.search(r"(?s)```python\n(.*?)```", page)[1])
    sessions = "".join(re.findall(r"(?s)```console\n(.*?)```", page))
    examples = re.findall(r"(?ms)^\$ polysched (.*?)\n(.*?)(?=^\$|\Z)", sessions)
    assert len(examples) == sessions.count("$ ") > 0
    for line, expected in examples:
        printed = cli(line, 1 if expected.startswith("polysched: ") else 0)
        assert printed.out + printed.err == expected


def test_fastmath_goes_into_the_source_and_the_saved_steps(cli):
    Path("residue.py").write_text("def f(x):\n    return x * x - 1\n")
    subject = "residue.py:f f32[N] --target cpu"
    assert "ps::fma(" not in cli(f"emit {subject}").out
    for start in "auto", "source":
        cli(f"emit {subject} --schedule {start} --fastmath -o fast.json")
        assert "ps::fma(" in cli(f"emit {subject} --schedule fast.json").out
