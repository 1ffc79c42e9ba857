"""isl's scheduler is given one iteration of a long time loop, unless a parallel loop can come out of it."""

import numpy as np
import pytest

import polysched as ps
from polysched.analysis.dependences import is_parallel
from polysched.auto import scheduler
from polysched.testing import interpret


def sweeps(a, b, across):
    """Eight recurrences down the columns. Only if one reads `across` them do the columns depend on one another."""
    for _ in range(3):
        for k in (1, 2, 3, 4):
            for i in range(1, len(a)):
                b[i] = b[i - 1] / k + (a[i, ::-1] if across and k == 1 else a[i])
            for i in range(1, len(a)):
                a[i] = a[i - 1] * k - b[i]


@pytest.mark.parametrize(("across", "size"), [(True, "f64[5,6]"), (False, "f64[5,6]"), (True, "f64[M,N]")])
def test_the_time_loop_stays_outermost_only_if_it_must(across, size, monkeypatch):
    depths, computed = [], scheduler._computed

    def recording(domains, *rest):
        depths.append(domains[0].n_dim())
        return computed(domains, *rest)

    monkeypatch.setattr(scheduler, "_computed", recording)
    start = ps.trace(sweeps, size, size, across).schedule()
    state = scheduler.scheduled(start._state)
    assert depths == [2 if across else 3] and is_parallel(state, state.tree) != across
    assert all(any(is_parallel(state, loop) for loop in place.loops) for place in state.places)

    found = np.random.default_rng(0).normal(size=(2, 5, 6))
    expected, (a, b) = found.copy(), map(np.copy, found)
    sweeps(*expected, across)
    interpret(state, a, b, across)
    np.testing.assert_array_equal([a, b], expected)
