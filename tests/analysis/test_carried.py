"""Which loop carries a dependence, beside the distances of its pairs taken one by one."""

from itertools import product

import pytest

import polysched as ps
from polysched.analysis.dependences import carried, carried_if_fused, edges, is_parallel, parallel_loops
from polysched.polyhedra.sets import enumerated
from tests.support.stencils import defined


def pairs_of(found):
    return {(tuple(row[:2]), tuple(row[2:])) for edge in found for row in enumerated(edge.relation.wrap())}


@pytest.mark.parametrize(("down", "across"), list(product((-1, 0, 1), repeat=2)))
def test_a_shifted_copy(down, across):
    loops = " for i in range(1, 5):\n  for j in range(1, 6):\n"
    state = ps.trace(defined(f"def f(a):\n{loops}   a[i, j] = a[i + {down}, j + {across}] + 1\n"), "i64[6,7]")._state
    i, j = state.loop("i"), state.loop("j")
    points = set(product(range(1, 5), range(1, 6)))
    meetings = [(point, (point[0] + down, point[1] + across)) for point in points]
    pairs = {(min(a, b), max(a, b)) for a, b in meetings if b in points and a != b}

    assert pairs_of(carried(state, [i, j])) == pairs
    assert pairs_of(carried(state, [i])) == (pairs if down else set())
    assert pairs_of(carried(state, [j])) == (set() if down else pairs)
    # As if the loops were interchanged.
    assert pairs_of(carried(state, [j], within=[])) == (pairs if across else set())
    assert pairs_of(carried(state, [i], within=[j])) == (set() if across else pairs)
    assert not any(carried(state, [i, j], among=[]))
    assert (is_parallel(state, i), is_parallel(state, j)) == (not down, bool(down or not across))
    assert parallel_loops(state, i, [i, j]) == [i] * (not down) + [j] * (not across)


@pytest.mark.parametrize("shift", [0, 1])
def test_loops_that_are_not_yet_fused(shift):
    source = f"def f(a, b):\n for i in range(8):\n  a[i] = i\n for j in range(7):\n  b[j] = a[j + {shift}]\n"
    state = ps.trace(defined(source), "i64[8]", "i64[7]")._state
    (edge,) = edges(state, state.places)
    assert carried_if_fused(state, edge, [state.loop("i")], [state.loop("j")]) == bool(shift)
