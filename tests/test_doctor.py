"""`polysched doctor`, on machines that lack one thing each."""

import sys

import pytest

from polysched.cli import main
from polysched.runtime import nvrtc
from tests.support.stand_in.machine import DriverLibrary, machine, stand_in


def no_driver():
    raise OSError("libcuda.so.1: cannot open shared object file")


def report(capsys):
    """The status, each line by what it is about, and the conclusion."""
    status = main(["doctor"])
    _, *lines, last = capsys.readouterr().out.splitlines()
    return status, {line.split()[1]: line for line in lines}, last


def test_a_machine_with_everything(capsys):
    with stand_in():
        status, lines, last = report(capsys)
    assert (status, last) == (0, 'Target "auto" is "cuda", and works.')
    assert [name for name, line in lines.items() if line.startswith("ok")] == [*lines]
    assert "CUDA 12.8" in lines["driver"] and "sm_90, with 132" in lines["GPU"] and "a kernel ran" in lines["PyCUDA"]


def test_a_gpu_without_pycuda(capsys):
    with machine(DriverLibrary) as patch:
        patch.setitem(sys.modules, "pycuda", None)
        status, lines, _ = report(capsys)
    assert status == 1 and "pip install 'polysched[cuda]'" in lines["PyCUDA"]


@pytest.mark.parametrize(
    ("release", "said"), [("13.0", "supports CUDA 12.8, and cannot load what NVRTC 13.0"), ("12.9", "image is invalid")]
)
def test_a_driver_is_blamed_for_a_refused_cubin_only_if_it_is_a_major_version_behind(capsys, release, said):
    def refuse(cubin):
        raise pycuda.driver.LogicError("cuModuleLoadDataEx failed: device kernel image is invalid")

    with stand_in() as pycuda, pytest.MonkeyPatch.context() as patch:
        patch.setattr(pycuda.driver, "module_from_buffer", refuse)
        patch.setattr(nvrtc, "version", lambda: release)
        status, lines, _ = report(capsys)
    assert status == 1 and said in lines["PyCUDA"]
    assert ("cuda-bindings[all]<13" in lines["PyCUDA"]) == (release == "13.0")


def test_the_host_alone_is_enough(capsys):
    with machine(no_driver) as patch:
        patch.setitem(sys.modules, "cuda.bindings", None)
        status, lines, last = report(capsys)
    assert (status, last) == (0, 'Target "auto" is "cpu", and works.')
    assert "install NVIDIA's driver" in lines["driver"] and "pip install 'polysched[nvrtc]'" in lines["NVRTC"]


def test_no_compiler_and_no_cache(capsys, tmp_path):
    (tmp_path / "file").touch()
    with machine(no_driver) as patch:
        patch.setenv("CXX", "no-such-compiler")
        patch.setenv("POLYSCHED_CACHE_DIR", str(tmp_path / "file"))
        patch.setitem(sys.modules, "cuda.bindings", None)
        status, lines, _ = report(capsys)
    assert status == 1 and "Install g++" in lines["compiler"] and "Set POLYSCHED_CACHE_DIR" in lines["cache"]


def test_it_takes_no_arguments():
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", "kernels.py"])
