"""Names and index arithmetic in generated code."""

import numpy as np
import pytest

import polysched as ps
from tests.support.programs import kernels_text, run, run_auto
from tests.support.tracing import sample


def test_any_names_work():
    def int(double, new, threadIdx, α, NULL, t1):
        for c0 in range(double.shape[0]):
            for mod in range(double.shape[1]):
                double[c0, mod] += new[mod] * threadIdx[c0] + α * NULL + t1[c0, mod] * t1[c0, mod]

    program = ps.trace(int, "f32[min,c0]", "f32[c0]", "f32[min]", "f32", "f32", "f32[min,c0]")
    arguments = sample(5, 9), sample(9), sample(5), np.float32(2), np.float32(3), sample(5, 9, seed=1)
    staged = (
        program.schedule().tile(c0=2, mod=4).bind({"mod.point": "thread.x"}).stage("new", scope="shared", at="mod.tile")
    )
    for schedule in program.auto(), staged:
        module = run(schedule, int, *arguments)
    pytest.importorskip("cuda.bindings.nvrtc")
    assert module.resources()[0].registers > 0


def test_a_loops_name_stays_text():
    def increment(a):
        for i in range(9):
            a[i] += 1

    names = ['x */ "\n#error', "\\"]
    schedule = ps.trace(increment, "f32[9]").schedule().split("i", 4, names=names).bind({names[0]: "block.x"})
    assert "#error" not in run(schedule, increment, sample(9)).source
    assert list(ps.trace(increment, "f32[9]").schedule(schedule.text).loops()) == names


def test_a_negative_index_remainder_rounds_down():
    def rotated(x, y):
        for i in range(5):
            y[i] = x[(i - 2) % 5] + x[(i - 7) // 4 + 2]

    run_auto(rotated, sample(5), sample(5, seed=1))
    run(ps.trace(rotated, "f32[5]", "f32[5]").schedule().reverse("i").tile(i=3), rotated, sample(5), sample(5, seed=1))


def test_indices_are_32_bit_only_where_they_fit():
    def add(a, b):
        return a + b

    assert "long long" not in kernels_text(ps.trace(add, "i8[46340,1]", "i8[1,46340]").auto())
    assert "long long" in kernels_text(ps.trace(add, "i8[46341,1]", "i8[1,46341]").auto())


def test_past_two_to_the_31_elements():
    """Only the first and the last blocks run, and memory that is never touched is never taken."""

    def add(a, b, out):
        np.add(a, b, out=out)

    arguments = np.ones((46341, 1), np.int8), np.ones((1, 46341), np.int8), np.zeros((46341, 46341), np.int8)
    ps.trace(add, *arguments).auto().compile(target="sim").traffic(*arguments, edge_blocks=16)
    assert (arguments[2][[0, -1]] == 2).all()
