import itertools

import numpy as np
import pytest

import polysched as ps
from tests.support.programs import run
from tests.support.tracing import sample


def add(a, b):
    return a + b


def test_fixed_shapes_follow_numpy():
    shapes = [shape for rank in range(3) for shape in itertools.product((0, 1, 2, 3), repeat=rank)]
    for left, right in itertools.product(shapes, shapes):
        try:
            expected = np.broadcast_shapes(left, right)
        except ValueError:
            with pytest.raises(ps.BroadcastError):
                ps.broadcast_shapes(left, right)
        else:
            assert ps.broadcast_shapes(left, right) == expected


def test_a_symbol_stays_against_one_and_yields_to_another_constant():
    assert ps.broadcast_shapes((3, 1), ("n",)) == (3, "n")
    assert ps.broadcast_shapes(("n", "m"), (5, 0)) == (5, 0)


def test_two_symbols_are_settled_at_the_call_and_not_by_their_maximum():
    (extent,) = ps.broadcast_shapes(("n",), ("m",))
    assert [extent.at(n=n, m=m) for n, m in [(1, 4), (4, 1), (0, 1), (4, 4)]] == [4, 4, 0, 4]
    with pytest.raises(ps.BroadcastError):
        extent.at(n=2, m=3)


def test_a_mismatch_names_the_axis_and_both_shapes():
    with pytest.raises(ps.BroadcastError, match=r"\(2, 2\) and \(3, 2\).*axis -2") as caught:
        ps.broadcast_shapes((2, 2), (3, 2))
    assert (caught.value.shapes, caught.value.axis) == (((2, 2), (3, 2)), -2)


@pytest.mark.parametrize("shape", [(-1,), (1.5,), (None,)])
def test_an_extent_is_a_name_or_a_count(shape):
    with pytest.raises(ps.ArgumentError, match="extent"):
        ps.broadcast_shapes(shape)


def test_a_symbolic_extent_may_be_one_at_the_call():
    schedule = ps.trace(add, "f32[n,2]", "f32[m,2]").auto(target="sim")
    for n, m in (1, 3), (3, 1), (3, 3), (0, 1), (1, 700):
        module = run(schedule, add, sample(n, 2), sample(m, 2, seed=1))
    with pytest.raises(ps.BroadcastError, match=r"\(2, 2\) and \(3, 2\).*axis -2"):
        module(sample(2, 2), sample(3, 2))


def test_a_symbol_against_a_constant_may_be_one_at_the_call():
    schedule = ps.trace(add, "f32[n]", "f32[8]").auto(target="sim")
    for n in 1, 8:
        run(schedule, add, sample(n), sample(8))


def test_zero_against_one_launches_nothing():
    module = ps.trace(add, np.ones((3, 0)), np.ones((3, 1))).auto().compile(target="sim")
    assert module(np.ones((3, 0)), np.ones((3, 1))).shape == (3, 0)
    assert module.traffic(np.ones((3, 0)), np.ones((3, 1))).launches == 0
