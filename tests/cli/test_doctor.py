"""`polysched doctor`, on machines that lack one thing each."""

import sys

import pytest

from polysched.cli import main
from polysched.runtime.cuda import devices, nvrtc
from polysched.runtime.targets import default_device
from tests.support.machines import fresh_start, without_driver


def report(capsys):
    """The status, each line by what it is about, and the conclusion."""
    status = main(["doctor"])
    _, *lines, last = capsys.readouterr().out.splitlines()
    return status, {line.split()[1]: line for line in lines}, last


def failing(lines):
    return [name for name, line in lines.items() if not line.startswith("ok")]


@pytest.mark.gpu
def test_a_machine_with_everything(capsys):
    status, lines, last = report(capsys)
    assert (status, last, failing(lines)) == (0, 'Target "auto" is "cuda", and works.', [])
    assert f"sm_{default_device('cuda').architecture}, with" in lines["GPU"] and "a kernel ran" in lines["launch"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("module", "piece", "cure"),
    [("pycuda", "PyCUDA", "Run: polysched install-pycuda"), ("cuda.bindings", "NVRTC", "'polysched[nvrtc]'")],
)
def test_the_one_missing_piece_is_named(capsys, module, piece, cure):
    with fresh_start() as patch:
        patch.setitem(sys.modules, module, None)
        status, lines, _ = report(capsys)
    assert (status, failing(lines)) == (1, [piece]) and cure in lines[piece]


@pytest.mark.gpu
def test_a_pycuda_that_does_not_load_is_told_from_a_missing_one(capsys, tmp_path):
    (tmp_path / "pycuda.py").write_text("raise ImportError('libcurand.so.10: cannot open shared object file')")
    with fresh_start() as patch:
        patch.delitem(sys.modules, "pycuda", raising=False)
        patch.syspath_prepend(tmp_path)
        status, lines, _ = report(capsys)
    assert status == 1 and "libcurand" in lines["PyCUDA"] and "pip uninstall pycuda" in lines["PyCUDA"]


@pytest.mark.parametrize(("release", "blamed"), [("13.0", ["driver"]), ("12.9", [])])
@pytest.mark.gpu
def test_a_driver_is_blamed_only_if_it_is_a_major_version_behind(capsys, monkeypatch, release, blamed):
    monkeypatch.setattr(devices, "driver_version", lambda: "12.8")
    monkeypatch.setattr(nvrtc, "version", lambda: release)
    status, lines, _ = report(capsys)
    assert (status, failing(lines)) == (len(blamed), blamed)
    assert ("cuda-bindings[all]<13" in lines["driver"]) == bool(blamed)


def test_the_host_alone_is_enough(capsys):
    with without_driver() as patch:
        patch.setitem(sys.modules, "cuda.bindings", None)
        status, lines, last = report(capsys)
    assert (status, last) == (0, 'Target "auto" is "cpu", and works.')
    assert "install NVIDIA's driver" in lines["driver"] and "pip install 'polysched[nvrtc]'" in lines["NVRTC"]


def test_no_compiler_and_no_cache(capsys, tmp_path):
    (tmp_path / "file").touch()
    with without_driver() as patch:
        patch.setenv("CXX", "no-such-compiler")
        patch.setenv("POLYSCHED_CACHE_DIR", str(tmp_path / "file"))
        patch.setitem(sys.modules, "cuda.bindings", None)
        status, lines, _ = report(capsys)
    assert status == 1 and "Install g++" in lines["compiler"] and "Set POLYSCHED_CACHE_DIR" in lines["cache"]


def test_it_takes_no_arguments():
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", "kernels.py"])
