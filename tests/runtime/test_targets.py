"""Choosing a target, missing tools, and the cache on disk."""

import os
import sys
from dataclasses import replace

import diskcache
import numpy as np
import pytest

from polysched.errors import ArgumentError, ToolError
from polysched.model.device import Device
from polysched.module import Module
from polysched.runtime.caching.cache import cached
from polysched.runtime.cuda.context_state import synchronize
from polysched.runtime.targets import default_device, resolve_target
from tests.support.handwritten import axpy, numbers
from tests.support.machines import fresh_start, python, without_driver


def unseen(program):
    """The same program, under a source that this process has not loaded."""
    return replace(program, source=f"{program.source}\n// {os.environ['PYTEST_CURRENT_TEST']}")


def refusal(module):
    y = numbers(4)
    with pytest.raises(ToolError) as caught:
        module(1.0, numbers(4), y)
    np.testing.assert_array_equal(y, numbers(4))
    return f"{caught.value.tool}: {caught.value}"


def test_with_no_gpu_auto_says_so_once_and_cuda_is_refused_at_the_call(caplog):
    reason = "no CUDA driver"
    with without_driver():
        assert default_device("auto") == default_device("cuda") == Device()
        assert [resolve_target(name) for name in ("sim", "cpu", "cuda")] == ["sim", "cpu", "cuda"]
        assert not caplog.messages
        assert resolve_target("auto") == Module(axpy(), "auto").target == "cpu"
        assert len(caplog.messages) == 1 and reason in caplog.messages[0]
        found = refusal(Module(axpy(), "cuda"))
        assert found.startswith("CUDA driver") and reason in found
        synchronize()


@pytest.mark.gpu
def test_a_driver_with_no_visible_gpu_is_quoted():
    done = python(
        "-c", "import polysched.runtime.targets as r; print(r.resolve_target('auto'))", CUDA_VISIBLE_DEVICES=""
    )
    assert done.stdout == "cpu\n" and "CUDA_ERROR_NO_DEVICE" in done.stderr


@pytest.mark.mock
def test_with_a_gpu_auto_takes_it(caplog):
    with fresh_start():
        assert resolve_target("auto") == "cuda" and not caplog.messages
        assert default_device("auto") == Device(architecture=90, multiprocessors=132)
        assert default_device("sim") == Device()


@pytest.mark.parametrize("name", ["gpu", None, ["sim"]])
def test_an_unknown_target_is_refused(name):
    with pytest.raises(ArgumentError, match="auto, cuda, sim, cpu"):
        Module(axpy(), name)


@pytest.mark.gpu
def test_a_gpu_without_pycuda_does_not_fall_back():
    with fresh_start() as patch:
        patch.setitem(sys.modules, "pycuda", None)
        assert "Run: polysched install-pycuda" in refusal(Module(axpy(), "auto"))


@pytest.mark.gpu
def test_a_gpu_without_nvrtc_does_not_fall_back():
    with fresh_start() as patch:
        patch.setitem(sys.modules, "cuda.bindings", None)
        assert "pip install 'polysched[nvrtc]'" in refusal(Module(axpy(), "auto"))


def test_resources_do_not_depend_on_the_drivers_cache(monkeypatch, tmp_path):
    """Beside a driver, NVRTC skips the assembler for a source that it has seen, and so prints no registers."""
    from cuda.bindings import nvrtc

    def as_if_seen(program, count, options):
        kept = options if b"--no-cache" in options else [one for one in options if b"ptxas" not in one]
        return real(program, len(kept), kept)

    if nvrtc.nvrtcVersion()[1:] < (12, 9):
        pytest.skip("this NVRTC has no cache")
    real = nvrtc.nvrtcCompileProgram
    monkeypatch.setattr(nvrtc, "nvrtcCompileProgram", as_if_seen)
    monkeypatch.setenv("POLYSCHED_CACHE_DIR", str(tmp_path))
    assert all(kernel.registers > 0 for kernel in Module(axpy(), "cuda").resources())


def test_an_architecture_that_nvrtc_does_not_know_is_named():
    with pytest.raises(ToolError, match="sm_999"):
        Module(replace(axpy(), device=Device(architecture=999)), "cuda").resources()


@pytest.mark.parametrize("target", ["sim", "cpu"])
def test_a_missing_compiler_is_named_at_the_call(target, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    module = Module(unseen(axpy()), target)
    assert "no-such-compiler is missing. Install g++" in refusal(module)


def test_a_compilers_complaint_is_passed_on(target):
    assert "undeclared_thing" in refusal(
        Module(replace(axpy(), source=f"{axpy().source} int z = undeclared_thing;"), target)
    )


def test_the_cache_builds_once_and_again_after_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYSCHED_CACHE_DIR", str(tmp_path))
    builds = iter([b"first", b"second", b"third"])
    assert [cached(key, lambda: next(builds)) for key in [("a",), ("b",), ("a",)]] == [b"first", b"second", b"first"]
    with diskcache.Cache(tmp_path) as store:
        for key in list(store):
            store[key] = store[key][:-1]
    assert cached(("a",), lambda: next(builds)) == b"third"
