"""Branches that nest until the assembler saves convergence barriers, which it gets wrong."""

import numpy as np
import pytest

import polysched as ps
from benchmarks.machine_code import disassembled
from polysched.runtime.cuda import nvrtc
from polysched.runtime.cuda.cubins import saves_convergence_barriers


def nested(depth):
    opened = "".join(f"for (int i{n} = 0; i{n} < x[threadIdx.x + {n}]; ++i{n}) {{" for n in range(depth))
    closed = "".join(f"atomicAdd(y + threadIdx.x, i{n}); }}" for n in reversed(range(depth)))
    return f'extern "C" __global__ void k(volatile int* x, int* y) {{ {opened}{closed} __syncthreads(); y[0] = y[1]; }}'


@pytest.mark.parametrize("architecture", [75, 90])
@pytest.mark.parametrize("depth", [2, 20])
def test_such_code_is_found_and_assembled_without_optimisation(monkeypatch, tmp_path, caplog, architecture, depth):
    monkeypatch.setenv("POLYSCHED_CACHE_DIR", str(tmp_path))
    optimised = []
    monkeypatch.setattr(
        nvrtc, "saves_convergence_barriers", lambda c: optimised.append(c) or saves_convergence_barriers(c)
    )
    cubin = nvrtc.compile_source(nested(depth), architecture).cubin
    saves = [line for line in disassembled(optimised[0]).splitlines() if "BMOV.32.CLEAR R" in line and "RZ" not in line]
    assert bool(saves) == (depth == 20) == (cubin != optimised[0]) == ("nest too deeply" in caplog.text)


def best_splits(table):
    for i in range(len(table) - 1, -1, -1):
        for j in range(i + 1, len(table)):
            table[i, j] += max(table[i, j - 1], table[i + 1, j])
            if i < j - 1:
                table[i, j] = max(table[i, j], table[i + 1, j - 1] + 1)
            for k in range(i + 1, j):
                table[i, j] = max(table[i, j], table[i, k] + table[k + 1, j])


def test_the_ragged_copies_of_a_triangle_have_no_such_branches(pycuda, caplog):
    found = np.random.default_rng(0).integers(0, 9, (50, 50), np.int32)
    expected, jitted = found.copy(), ps.jit(best_splits, target="cuda")
    jitted(found)
    best_splits(expected)
    np.testing.assert_array_equal(found, expected)
    assert "||" not in jitted.module(found).source and "nest too deeply" not in caplog.text
