"""The code of a dropped module does not stay loaded. `make soak` measures the same at length."""

import gc
from dataclasses import replace
from pathlib import Path

import numpy as np

import polysched as ps
from polysched.module import Module
from polysched.runtime.simulator.engine import load_program
from tests.support.handwritten import axpy, numbers


def called(number, target):
    """A module with a source of its own and 16 launches, which has run often enough to get a graph."""
    program = axpy()
    module = Module(replace(program, source=f"{program.source}\n// {number}", host=program.host * 16), target)
    for _ in range(3):
        module(1.0, numbers(8), y := numbers(8))
    np.testing.assert_array_equal(y, 17 * numbers(8))
    return module


def test_the_gpu_keeps_the_code_of_live_modules_only(mock):
    kept = called(0, "cuda")
    assert mock["modules"] == 2, "PyCUDA's, and the graph's"
    for number in 1, 2, 3:
        called(number, "cuda")
        gc.collect()
    assert mock["modules"] == 4, "the last waits for the next to be loaded"
    ps.release_memory()
    loads = mock["loads"]
    kept(1.0, numbers(8), numbers(8))
    assert (mock["modules"], mock["loads"]) == (2, loads)


def test_the_host_keeps_the_code_of_live_modules_only():
    def mapped():
        load_program.cache_clear()
        gc.collect()
        return {line.split()[5] for line in Path("/proc/self/maps").read_text().splitlines() if ".so (deleted)" in line}

    kept = called("kept", "sim")
    before, dropped = mapped(), called("dropped", "sim")
    assert len(mapped() - before) == 1
    del dropped
    kept(1.0, numbers(8), numbers(8))
    assert mapped() == before
