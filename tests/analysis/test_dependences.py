"""Nests that write each element very many times, where the search for the last write is left out."""

import numpy as np
import pytest

import polysched as ps
from tests.support.stencils import defined


def nest(depth, statement):
    loops = "".join(f"{' ' * n} for i{n} in range(2):\n" for n in range(depth))
    element = f"x[{' + '.join(f'i{n}' for n in range(depth))}]"
    return defined(f"def f(x):\n{loops}{' ' * depth} {statement.format(x=element)}\n")


def test_a_deep_nest_runs():
    function, x = nest(12, "{x} = ({x} * 3 + i0 - i11) % 1009"), np.arange(1, 14)
    function(expected := x.copy())
    ps.jit(function, target="cpu")(x)
    np.testing.assert_array_equal(x, expected)


def test_the_order_of_its_writes_is_still_kept():
    schedule = ps.trace(nest(7, "{x} = {x} * 3 + i6"), "i64[8]").schedule()
    with pytest.raises(ps.IllegalSchedule, match="reverses a dependence on x"):
        schedule.reorder("i6", "i5")
    # No two iterations of the innermost loop meet.
    assert schedule.why_not("reverse", "i6") is None
