"""Random programs under the host's strategies, with thresholds so low that small arrays get tiles and threads."""

import random

import numpy as np
import pytest

import polysched as ps
from polysched.auto.cpu import substitutions, sums, threads
from polysched.codegen.cpu import printer
from polysched.cost import host_time
from polysched.lower.cpu import interiors
from polysched.testing import assert_agrees
from polysched.testing.random_programs import function_of, random_program
from tests.auto.gpu.test_random_chains import chain
from tests.whole_programs.test_random_jit import random_reduction

SEEDS = range(4)


@pytest.fixture(autouse=True)
def low_thresholds(monkeypatch):
    monkeypatch.setattr(host_time, "CALL_SECONDS", 0)
    monkeypatch.setattr(host_time, "WAKING_SECONDS", 0)
    monkeypatch.setattr(ps.Host, "present", lambda: ps.Host(core_cache_bytes=48))
    monkeypatch.setattr(sums, "CHUNK", 20)
    monkeypatch.setattr(sums, "LEAST_TERMS", 2)
    monkeypatch.setattr(substitutions, "COLUMNS", 3)
    monkeypatch.setattr(interiors, "SHORTEST", 3)
    monkeypatch.setattr(printer, "LEAST_SHARED", 1)
    for name, value in {"STRIP": 24, "NARROWEST_STRIP": 8}.items():
        monkeypatch.setattr(threads, name, value)


@pytest.mark.parametrize("seed", SEEDS)
def test_loops(seed):
    print(case := random_program(random.Random(seed)))
    sizes = {"M": [0, 1, 5, 33], "N": [0, 1, 8, 67]} if "M" in case.specifications[0] else None
    assert_agrees(case.program.auto(target="cpu"), case.function, sizes=sizes, target="cpu")


@pytest.mark.filterwarnings("ignore:f is not compared")
@pytest.mark.parametrize("seed", SEEDS)
def test_reductions_and_scans(seed):
    source, *specifications = random_reduction(random.Random(seed))
    print(source, specifications)
    function = function_of(source)
    assert_agrees(ps.trace(function, *specifications).auto(target="cpu"), function, target="cpu")


@pytest.mark.parametrize("seed", SEEDS)
def test_chains(seed):
    function, x = chain(random.Random(seed))
    np.testing.assert_array_equal(ps.jit(function, target="cpu")(x), function(x))


def halved(A, B, x):
    n = len(x)
    for i in range(0, n, 2):
        A[i, i] = x[i] if i + i < n else i
        s = A[i, 0]
        for k in range(3):
            s += B[n - 1 - i, k] * x[k]
        B[max(i - 1, 0), i] = s + 1


def test_a_statement_that_stands_in_several_nests():
    schedule = ps.trace(halved, "i64[35,35]", "i64[35,35]", "i64[35]").auto(target="cpu")
    assert_agrees(schedule, halved, target="cpu")
