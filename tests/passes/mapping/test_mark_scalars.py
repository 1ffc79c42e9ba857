import numpy as np
import pytest

import polysched as ps
from tests.support.programs import increment, run, run_auto
from tests.support.tracing import sample


def two_scalars(a, b):
    a[()] += 1
    b[()] += 2


def kinds(schedule):
    cursor, found = schedule.root, []
    while True:
        found.append(cursor.kind)
        if cursor.kind in ("leaf", "sequence", "set"):
            return found
        cursor = cursor.child(0)


def under(inner):
    return f'{{ domain: "{{ S0[]; S1[] }}", child: {inner} }}'


SET = '{ set: [ { filter: "{ S0[] }" }, { filter: "{ S1[] }" } ] }'


@pytest.fixture
def program():
    return ps.trace(two_scalars, "f32[]", "f32[]")


@pytest.mark.parametrize(("tree", "last"), [(None, "sequence"), (under(SET), "set")])
def test_an_empty_permutable_band_and_a_mark_go_where_the_outer_band_would_be(program, tree, last):
    marked = program.schedule(tree).mark_scalars()
    assert kinds(marked) == ["domain", "mark", "band", last]
    band = marked.tree.get_root().child(0).child(0)
    assert (band.band_n_member(), band.band_get_permutable()) == (0, True)
    assert len(run(marked, two_scalars, sample(), sample(seed=1)).kernels) == 1


def test_a_single_statement_is_marked_at_its_leaf():
    marked = ps.trace(lambda a: a + 1, "f32[]").schedule().mark_scalars()
    assert kinds(marked) == ["domain", "mark", "band", "leaf"]


def test_applying_it_twice_changes_nothing(program):
    once = program.schedule().mark_scalars()
    assert once.mark_scalars().text == once.text
    assert program.schedule(once.text).mark_scalars().text == once.text


def test_a_statement_with_a_dimension_leaves_the_tree_as_it_is():
    schedule = ps.trace(increment, "f32[1]").schedule()
    assert schedule.mark_scalars().text == schedule.text


@pytest.mark.parametrize(
    ("flags", "coincident", "marks"),
    [
        ("", False, True),
        (", permutable: 1", False, False),
        (", permutable: 1", True, True),
        (", permutable: 1, coincident: [ 1 ]", True, False),
    ],
)
def test_a_permutable_band_with_a_member_stops_it(program, flags, coincident, marks):
    schedule = program.schedule(under(f'{{ schedule: "[{{ S0[] -> [0]; S1[] -> [1] }}]"{flags} }}'))
    assert (schedule.mark_scalars(coincident=coincident).text != schedule.text) == marks


def test_a_scalar_statement_runs_once_beside_parallel_ones():
    def counted(c, x, y):
        c[()] += 1
        for i in range(x.shape[0]):
            y[i] = x[i]

    run_auto(counted, np.array(5.0), sample(1000), sample(1000, seed=1))


def test_a_scalar_statement_runs_once_for_each_block_among_threads():
    def counted(c, x):
        for i in range(x.shape[0]):
            c[i] += 1
            for j in range(x.shape[1]):
                x[i, j] += c[i]

    schedule = ps.trace(counted, "f32[3]", "f32[3,40]").schedule().bind(i="block.x", j="thread.x")
    run(schedule, counted, sample(3), sample(3, 40))
