"""`compose` and `alternate` by hand, and `tile_time` around the edge of a grid, against NumPy."""

from dataclasses import replace

import numpy as np
import pytest

import polysched as ps
from polysched.analysis.exits import exit_of
from polysched.model.expressions import Element, rewrite
from polysched.model.tree import restricted
from polysched.passes.declaration import declaration
from polysched.passes.verify import verify
from polysched.testing.interpreter import interpret


def check(function, schedule, shapes, steps):
    for shape in shapes:
        for count in steps:
            ours, theirs = (np.random.default_rng(0).integers(1, 9, shape) for _ in range(2))
            np.testing.assert_array_equal(interpret(schedule, ours, count), function(theirs, count))
            np.testing.assert_array_equal(ours, theirs)


def walls(p, steps):
    for t in range(steps):
        q = p.copy()
        p[1:-1, 1:-1] = q[2:, 1:-1] - 2 * q[1:-1, :-2]
        p[:, -1] = p[:, -2]
        p[0] = p[1] + t


def settles(u, steps):
    for t in range(steps):
        old = u.copy()
        u[1:-1] = (old[:-2] + old[2:]) // 2
        if np.abs(u - old).max() < 2:
            return t
    return -1


def lattice(f, steps):
    for t in range(steps):  # noqa: B007
        density = f[0] + f[1] + f[2]
        for i, shift in (0, 0), (1, 1), (2, -1):
            f[i] = np.roll(density - 2 * f[i], shift)


def ring(a, steps):
    for t in range(steps):  # noqa: B007
        a[:] = np.roll(a, 1) - 2 * np.roll(a, -1)


def sweeps(schedule):
    state = schedule._state
    return [place.leaf.statement for place in state.places_under(state.loop("t")) if len(place.loops) > 1]


def composed(function, spec):
    start = ps.trace(function, spec, "size").schedule()
    return start.compose(*sweeps(start))


def test_edges_join_the_sweep_at_any_size_and_number_of_steps():
    schedule = composed(walls, "i64[N,M]").alternate("t")
    assert sweeps(schedule) == ["next_p", "next_p_odd", "copy_p"]
    check(walls, schedule, [(2, 2), (3, 4), (5, 3)], [0, 1, 2, 3])


def test_a_loop_that_data_ends_keeps_its_exit_and_may_end_after_either_turn():
    schedule = composed(settles, "i64[N]").alternate("t")
    assert exit_of(schedule._state, schedule._state.loop("t"))
    check(settles, schedule, [(3,), (5,), (6,), (9,), (12,)], [1, 9])


def test_a_spare_that_holds_anything_but_a_copy_is_no_sign_of_an_idle_loop():
    state = composed(settles, "i64[8]")._state

    def mirror(node):
        is_own = isinstance(node, Element) and node.array == "u"
        return replace(node, subscripts=(7 - node.subscripts[0],)) if is_own else node

    wrong = state.statements["next_u"].mapped(lambda root: rewrite(root, mirror))
    state = state.as_source(statements={**state.statements, "next_u": wrong})
    assert exit_of(state, state.loop("t")) is None


def test_fields_that_move_apart_are_computed_where_they_start():
    schedule = composed(lattice, "i64[3,7]").alternate("t")
    reads = (a.element for a in schedule._state.statements["next_f_2"].accesses if not a.writes)
    assert len({read.subscripts[1] for read in reads}) == 1
    check(lattice, schedule, [(3, 7)], [2, 3])


def test_a_halo_wraps_around_and_a_smaller_grid_takes_no_pass():
    schedule = ps.trace(ring, "i64[N]", "size").schedule().tile_time("t", 3, tile=[4])
    check(ring, schedule, [(1,), (6,), (7,), (9,)], [3, 7])
    assert "no smaller than the halo" in str(
        ps.trace(ring, "i64[2]", 3).schedule().why_not("tile_time", "t", 3, tile=[4])
    )


def test_a_time_loop_inside_another_gets_tiles():
    def nested(a, steps):
        for outer in range(2):
            a[0] += outer
            for t in range(steps):  # noqa: B007
                a[1:-1] = a[:-2] - a[2:]

    check(nested, ps.trace(nested, "i64[9]", "size").schedule().tile_time("t", 2, tile=[4]), [(9,)], [1, 2, 5])


def test_what_needs_a_whole_fold_is_refused():
    def centre(a, steps):
        for t in range(steps):  # noqa: B007
            a[:] = np.roll(a, 1) - a.max()

    with pytest.raises(ps.IllegalSchedule, match="needs all of"):
        composed(centre, "i64[8]")


def test_a_copy_that_moves_with_the_time_does_not_alternate():
    def history(a, peaks):
        for t in range(4):
            a *= 2
            peaks[t] = a.max()

    with pytest.raises(ps.IllegalSchedule, match="needs a copy from a temporary"):
        ps.trace(history, "i64[8]", "i64[4]").schedule().alternate("t")


def test_the_proof_of_one_iteration_sees_a_temporary_that_the_next_one_reads():
    def carried(a, steps):
        b = a.copy()
        for t in range(steps):  # noqa: B007
            b[:] = np.roll(b, 1)
            a += b

    start = ps.trace(carried, "i64[8]", 3).schedule()
    after = declaration("compose").run(start._state, *sweeps(start)).state
    tree = restricted(after.tree, lambda leaf: None if leaf.statement == "copy_b" else leaf.instances)
    statements = {name: statement for name, statement in after.statements.items() if name != "copy_b"}
    with pytest.raises((ps.IllegalSchedule, ps.InternalError), match=r"\bb\b"):
        verify(start._state, replace(after, tree=tree, statements=statements))
