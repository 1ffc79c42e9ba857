"""Each strategy offers parameters, and their other values lead to other kernels that are right too."""

import numpy as np
import pytest

import polysched as ps
from benchmarks.array_programs import column_sum, softmax, squared_distance, transpose_add
from polysched.model.numerics import Numerics
from polysched.testing import assert_agrees
from tests.support.reductions import SMALL_DEVICE, values
from tests.support.stencils import jacobi


def affine(x):
    return 2 * x + 1


def to_planes(pixels):
    return np.ascontiguousarray(pixels.T)


def paths(d):
    for i in range(1, d.shape[0]):
        for j in range(1, d.shape[1]):
            d[i, j] += min(d[i - 1, j], d[i, j - 1])


CASES = [
    (affine, [values(5003)], {"threads", "virtual"}),
    (transpose_add, [values(130, 132), values(132, 130)], {"height", "length"}),
    (to_planes, [values(5000, 3)], {"length"}),
    (softmax, [values(37, 1000)], {"team", "rows"}),
    (column_sum, [values(300, 256)], {"team", "rows"}),
    (squared_distance, [values(200003), values(200003, seed=1)], {"chunk"}),
    (jacobi, [values(150, 140), values(150, 140, seed=1), 4], {"ahead", "rows"}),
    (paths, [values(70, 90)], {"tile"}),
]


@pytest.mark.parametrize(("function", "arguments", "expected"), CASES, ids=[case[0].__name__ for case in CASES])
def test_other_choices_give_other_kernels_and_the_same_results(function, arguments, expected):
    program = ps.trace(function, *arguments)
    untuned = program._plan("sim", SMALL_DEVICE, Numerics(), {}, {})
    open_choices = [name for name, options in untuned.offered.items() if options > 1]
    assert expected <= {name.rpartition(".")[2] for name in open_choices}

    other = program._planned(program._plan("sim", SMALL_DEVICE, Numerics(), {}, dict.fromkeys(open_choices, 1)))
    assert list(other.steps) != untuned.steps
    assert not any("One thread" in note for note in other.notes)
    assert_agrees(other, function, arguments=arguments)
