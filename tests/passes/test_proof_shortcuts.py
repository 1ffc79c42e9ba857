"""The proof's two shortcuts, one iteration for all and an earlier order for tiles, let no planted fault pass."""

from dataclasses import replace

import numpy as np
import pytest

import polysched as ps
from benchmarks.cliff_programs import lu_numpy
from polysched.model.index import index
from polysched.model.rewrite import Origin, Rewrite
from polysched.model.statements import Assign
from polysched.model.tree import parts_of, replaced, restricted, sequence, statement_names
from polysched.passes.proof.iterations import one_iteration
from polysched.passes.proof.orders import with_earlier_orders
from polysched.passes.proof.prove import prove

WITHIN = Rewrite(within="t")


def rounds(x, y, z):
    carried, last = np.zeros(3), np.zeros(3)
    for t in range(4):
        for i in range(3):
            y[t, i] = x[t, i] + carried[i]
        for j in range(3):
            carried[j] = x[t, j] * 2
        for k in range(3):
            last[k] = x[t, k] + 1
    for m in range(3):
        z[m] = last[m] * 3


@pytest.fixture(scope="module")
def state():
    return ps.trace(rounds, "f64[4,3]", "f64[4,3]", "f64[3]").schedule()._state


def with_loop(state, name, **changes):
    loop = state.loop(name)
    return state.as_source(tree=replaced(state.tree, loop, replace(loop, **changes)))


def backwards(state, name):
    (dim,) = state.loop(name).dims
    return with_loop(state, name, dims=({statement: value.neg() for statement, value in dim.items()},))


def without(state, loop):
    (lost,) = statement_names(state.loop(loop))
    tree = restricted(state.tree, lambda leaf: None if leaf.statement == lost else leaf.instances)
    return state.as_source(tree=tree, statements={name: x for name, x in state.statements.items() if name != lost})


def another_result(state):
    (name,) = statement_names(state.loop("m"))
    body = state.statements[name].body
    changed = replace(state.statements[name], body=Assign(body.target, body.value.children[0]))
    return state.as_source(statements={**state.statements, name: changed})


def result_too_early(state):
    *fills, loop, result = parts_of(state.tree)
    return state.as_source(tree=sequence([*fills, result, loop]))


FAULTS = {
    "a value for the next iteration is lost": lambda state: without(state, "j"),
    "a value for after the loop is lost": lambda state: without(state, "k"),
    "the iterations run backwards": lambda state: backwards(state, "t"),
    "a statement outside has changed": another_result,
    "a statement has crossed the loop": result_too_early,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_one_iteration_does_not_show_is_caught(state, fault):
    assert one_iteration(state, WITHIN, state.as_source())
    with pytest.raises((ps.IllegalSchedule, ps.InternalError)):
        prove(state, WITHIN, FAULTS[fault](state))


def test_one_iteration_stands_only_for_ordered_ones_that_keep_to_themselves(state):
    (name,) = statement_names(state.loop("i"))
    t, i = map(index, state.statements[name].iterators)
    assert one_iteration(state, replace(WITHIN, origins={name: [Origin(name, (t, i))]}), state)
    assert not one_iteration(state, replace(WITHIN, origins={name: [Origin(name, (t - 1, i))]}), state)
    assert not one_iteration(state, WITHIN, with_loop(state, "t", binding="block.x"))
    assert not one_iteration(state, WITHIN, with_loop(state, "t", child=replace(state.loop("t").child, ordered=False)))


def test_tiles_get_their_earlier_order_only_if_nothing_of_them_has_changed():
    def twice(a):
        for r in range(2):
            lu_numpy(a)
            a[0, 0] += r

    def is_untiled(before, rewritten):
        return with_earlier_orders(before, rewritten) is not rewritten

    tiled = ps.trace(twice, "f64[7,7]").schedule().tile_pivots("k", 3)
    state, (update,) = tiled._state, statement_names(tiled._state.loop(tiled.made["trailing"][0]))
    assert is_untiled(state, state.as_source())
    # Another statement, other loops around, and a part of the tiles only.
    assert not is_untiled(
        state, state.as_source(statements={**state.statements, update: replace(state.statements[update])})
    )
    assert not is_untiled(state, backwards(state, "r"))
    assert not is_untiled(state, with_loop(state, "k.tile"))
