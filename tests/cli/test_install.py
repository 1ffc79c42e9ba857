"""`polysched install-pycuda` where it has nothing to do, or fails. `make test` and `make wheel` run it in earnest."""

import sys
from importlib.metadata import PackageNotFoundError

import pytest

from polysched.cli import install, main


@pytest.fixture
def no_pycuda(monkeypatch):
    def version(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr(install, "version", version)


def test_an_installed_pycuda_is_left_alone(monkeypatch, capsys):
    monkeypatch.setattr(install, "version", lambda name: "2025.1")
    monkeypatch.setattr(install, "_PIP", ["false"])
    assert main(["install-pycuda"]) == 0 and capsys.readouterr().out == "PyCUDA 2025.1 is installed already.\n"


def test_a_missing_compiler_is_named_before_anything_is_fetched(no_pycuda, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(install, "_PIP", ["false"])
    assert main(["install-pycuda"]) == 1 and "no-such-compiler is missing. Install g++" in capsys.readouterr().err


def test_a_step_that_fails_is_named_with_its_output(no_pycuda, monkeypatch, capsys):
    monkeypatch.setattr(install, "_PIP", [sys.executable, "-c", "raise SystemExit('no network')"])
    assert main(["install-pycuda"]) == 1
    assert "fetching NVIDIA's headers failed:\nno network" in capsys.readouterr().err
