"""Sums of products on the host: panels, and tiles in registers that are ragged or triangular."""

from dataclasses import replace

import numpy as np
import pytest

import polysched as ps
from benchmarks.cpu import by_numpy
from benchmarks.polybench import PROBLEMS
from polysched.lower.cpu import transposes
from polysched.lower.cpu.lower import lower


def whole_numbers(*shapes, dtype=np.float32):
    """Their sums of products are exact in any order."""
    random = np.random.default_rng(0)
    return [random.integers(1, 9, shape).astype(dtype) for shape in shapes]


def on_the_host(function, *specifications):
    return ps.trace(function, *specifications).auto(target="cpu").compile(target="cpu")


def test_a_turned_operand_is_packed_at_every_edge():
    module = on_the_host(lambda a, b: a @ b.T, "f32[M,K]", "f32[N,K]")
    assert "b_panel" in module.source and "a_panel" in module.source
    for m, n, k in (0, 5, 5), (6, 32, 0), (1, 1, 1), (7, 31, 255), (8, 32, 256), (17, 33, 257), (519, 571, 401):
        a, b = whole_numbers((m, k), (n, k))
        np.testing.assert_array_equal(module(a, b), a @ b.T)


def test_a_narrow_result_fills_vectors_with_padding():
    a, b = whole_numbers((211, 67), (67, 3), dtype=np.int32)
    module = on_the_host(lambda a, b: a @ b, a, b)
    assert "b_panel" in module.source and "out_tile" in module.source
    np.testing.assert_array_equal(module(a, b), a @ b)


def convolve(x, w):
    return np.einsum("chwij,ocij->ohw", np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(1, 2)), w)


def test_a_panel_spans_several_loops_of_terms():
    x, w = whole_numbers((23, 5, 37), (13, 23, 3, 3))
    module = on_the_host(convolve, x, w)
    assert "x_panel" in module.source and "out_tile" in module.source
    np.testing.assert_array_equal(module(x, w), convolve(x, w))


@pytest.mark.parametrize(("name", "tiles"), [("symm", ["below_tile", "C_tile"]), ("syrk", ["C_tile"])])
def test_triangular_products_stay_in_registers(name, tiles):
    problem = PROBLEMS[name]
    module = on_the_host(problem.function, *problem.specification("f64"))
    assert all(tile in module.source for tile in tiles)
    found, expected = (problem.inputs({"M": 199, "N": 37}, "f64") for _ in range(2))
    module(*found)
    getattr(by_numpy, name)(*expected)
    np.testing.assert_allclose(found[2], expected[2], 0, 1e-11)


def add_rows(total, rows):
    for block in range(2):
        for k in range(8):
            for i in range(4):
                for j in range(8):
                    total[4 * block + i, j] += rows[k, j]


@pytest.mark.parametrize("in_place", [False, True])
def test_only_an_operand_that_does_not_change_is_packed(in_place):
    found, expected = (whole_numbers((8, 8), (8, 8), dtype=np.int64) for _ in range(2))
    other = 0 if in_place else 1
    module = ps.trace(add_rows, found[0], found[other]).schedule().compile(target="cpu")
    assert ("_panel" in module.source) != in_place
    module(found[0], found[other])
    add_rows(expected[0], expected[other])
    np.testing.assert_array_equal(found, expected)


def test_a_turned_operand_is_packed_in_vectors():
    a, b = whole_numbers((16, 70), (45, 70))
    module = on_the_host(lambda a, b: a @ b.T, a, b)
    assert "out.r0" in repr(module).partition("In vectors")[2].splitlines()[0]
    np.testing.assert_array_equal(module(a, b), a @ b.T)


def test_a_transposition_that_adds_a_column_is_caught(monkeypatch):
    schedule = ps.trace(lambda a, b: a @ b.T, "f32[48,40]", "f32[32,40]").auto(target="cpu")
    versions = transposes._versions
    monkeypatch.setattr(
        transposes, "_versions", lambda loop, *rest: versions(replace(loop, first=loop.first + 1), *rest)
    )
    with pytest.raises(ps.InternalError, match="the copies of loop"):
        lower(schedule._state)
