"""`sieve` and a common scale keep their promises, and the verifier refuses what differs from a step's passes."""

import math
from dataclasses import replace

import numpy as np
import pytest

import polysched as ps
from polysched.model.index import at_least, index
from polysched.model.rewrite import Expanded
from polysched.model.sizes import Assumption
from polysched.model.tree import Loop, chain, replaced, sequence, statement_names
from polysched.passes.declaration import declaration
from polysched.passes.verify import verify
from polysched.testing import interpret


def add(y, i, x):
    for k in range(len(i)):
        y[i[k]] += x[k]


def store(y, i, x):
    for k in range(len(i)):
        y[i[k]] = x[k]


def decay(y, i, x):
    for k in range(len(i)):
        y[i[k]] = y[i[k]] / 2 + x[k]


@pytest.mark.parametrize(
    ("function", "step", "options"),
    [
        (store, "elect", {}),
        (store, "elect", {"gather": True, "parts": 2}),
        (decay, "elect", {"rounds": 2, "gather": True}),
        (add, "fixed_point", {"rows": "written"}),
        (add, "fixed_point", {"rows": "by_term"}),
        (add, "fixed_point", {"common": True}),
    ],
)
def test_tables_under_a_sieve_have_room_for_one_part(function, step, options):
    sieved = ps.trace(function, "f32[N]", "i32[13]", "f32[13]").schedule().sieve("k", 4)
    schedule = getattr(sieved, step)(*sieved.made["inner"], **options)
    tables = [array for array in schedule._state.arrays.values() if array.role == "temporary"]
    assert all(array.size.is_constant and array.size.constant in (1, 4, 13) for array in tables)
    random = np.random.default_rng(0)
    for rows in 1, 4, 5, 11:
        index, x = random.integers(-rows, rows, 13, np.int32), random.integers(-9, 9, 13).astype(np.float32)
        ours, theirs = np.ones(rows, np.float32), np.ones(rows, np.float32)
        interpret(schedule, ours, index, x)
        function(theirs, index, x)
        assert ours.tolist() == theirs.tolist()
    index[5] = rows
    with pytest.raises(ps.DataError):
        interpret(schedule, ours, index, x)


def test_a_sieve_takes_the_longest_axis_and_any_number_of_statements():
    def in_a_table(y, i, x):
        for k in range(len(i)):
            y[i[k] % 2, i[k]] += x[k]
            y[1, 8 - i[k]] += 1

    sieved = ps.trace(in_a_table, "f32[2,9]", "i32[9]", "f32[9]").schedule().sieve("k", 4)
    assert sieved.loops()["y.part"].extent == 3
    ours, theirs, arguments = *np.ones((2, 2, 9), np.float32), (np.arange(9, dtype="i4"), np.arange(9, dtype="f4"))
    interpret(sieved.fixed_point(*sieved.made["inner"]), ours, *arguments)
    in_a_table(theirs, *arguments)
    assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("odd", [1.0, 1e30, np.inf, np.nan])
@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_a_common_scale_loses_no_small_term_and_no_sign(dtype, odd, zero):
    random = np.random.default_rng(0)
    scales = [1, 1e-6, 1e-9, 1e-20, np.finfo(dtype).smallest_normal / 4]
    groups = [random.random(4) * scale for scale in scales] + [[odd], [0.75, -0.75], [0.5, 1e-12, -0.5], [-0.0], []]
    index, x = np.repeat(np.arange(len(groups)), list(map(len, groups))), np.concatenate(groups).astype(dtype)
    ours, theirs = np.full((2, len(groups)), zero, dtype)
    interpret(ps.trace(add, ours, index, x).schedule().fixed_point("k", common=True), ours, index, x)
    add(theirs, index, x)
    exact = np.array([math.fsum(x[index == n]) for n in range(len(groups))], dtype)
    np.testing.assert_allclose(np.delete(ours, 7), np.delete(exact, 7), rtol=np.finfo(dtype).eps)
    assert ours[7] == pytest.approx(1e-12, rel=1e-4)
    assert np.signbit(ours).tolist() == np.signbit(theirs).tolist()


@pytest.mark.parametrize(("dtype", "length", "rows"), [("c64", 9, "all"), ("f32", "N", "all"), ("f32", 9, "written")])
def test_a_common_scale_is_refused(dtype, length, rows):
    start = ps.trace(add, f"{dtype}[5]", f"i32[{length}]", f"{dtype}[{length}]").schedule()
    with pytest.raises(ps.IllegalSchedule, match="for a common scale"):
        start.fixed_point("k", rows=rows, common=True)


def in_steps(y, i, x, z):
    for t in range(2):
        for n in range(len(z)):
            z[n] = z[n] * 2 + t
        for k in range(len(i)):
            y[i[k]] += x[k] + z[k]


def another_neighbour(state):
    body = state.statements["S0"].body
    changed = replace(state.statements["S0"], body=replace(body, value=body.target))
    return {"statements": {**state.statements, "S0": changed}}


def a_neighbour_backwards(state):
    loop = state.loop("n")
    backwards = tuple({name: value.neg() for name, value in dim.items()} for dim in loop.dims)
    return {"tree": replaced(state.tree, loop, replace(loop, dims=backwards))}


def a_narrower_table(state):
    table = state.arrays["y_sum"]
    return {"arrays": {**state.arrays, "y_sum": replace(table, dtype=np.dtype("i4"))}}


def fewer_sizes(state):
    return {"sizes": state.sizes.require(Assumption(at_least(index("N"), 5), "a fault"))}


def passes_in_one_loop(state):
    """A term would be scaled before all peaks are known."""
    measure, add = (state.places_of(name)[0].loops[-1] for name in ("S1_peak", "S1_add"))
    fused = Loop(measure.name, ({**measure.dims[0], **add.dims[0]},), sequence([measure.child, add.child]))
    others = [fused if part is measure else part for part in state.loop("t").child.children if part is not add]
    return {"tree": replaced(state.tree, state.loop("t").child, sequence(others))}


def a_pass_in_a_time_loop_of_its_own(state):
    time, (*others, last) = state.loop("t"), chain(state.loop("t"))[-1].child.children

    def around(name, body):
        return Loop(name, ({one: time.dims[0][one] for one in statement_names(body)},), body)

    return {"tree": replaced(state.tree, time, sequence([around("t", sequence(others)), around("u", last)]))}


def other_options(state):
    claim = Expanded("fixed_point", "k", ("written", True, False))
    before, rewrite = state.unproved
    return {"unproved": (before, replace(rewrite, assumes=[claim]))}


@pytest.mark.parametrize(
    ("plant", "words"),
    [
        (another_neighbour, "not all that has taken"),
        (a_neighbour_backwards, "not all that has taken"),
        (a_narrower_table, "not all that has taken"),
        (fewer_sizes, "not all that has taken"),
        (other_options, "not all that has taken"),
        (a_pass_in_a_time_loop_of_its_own, "is not the line"),
        (passes_in_one_loop, "share the wrong loops"),
    ],
)
def test_a_fault_beside_the_lines_is_caught(plant, words):
    before = ps.trace(in_steps, "f32[N]", "i32[9]", "f32[9]", "f32[9]").schedule()._state
    after = declaration("fixed_point").run(before, "k").state
    verify(before, after)
    with pytest.raises(ps.InternalError, match=words):
        verify(before, replace(after, **plant(after)))


def nested(y, i, x):
    for j in range(len(x)):
        y[i[j]] = x[j]
        for k in range(len(i)):
            y[i[k]] = x[j]


def checked(y, i, x):
    for k in range(len(i)):
        y[i[k]] = x[y[i[k]]]


def triangle(y, i, x):
    for j in range(len(i)):
        for k in range(len(i) - 1 - j, len(i)):
            y[i[k]] = x[j]


def looked_up_by_column(y, i, x):
    for k in range(len(i)):
        for c in range(y.shape[1]):
            y[i[k], c] = x[i[c]]


@pytest.mark.parametrize(
    ("function", "array", "steps", "words"),
    [
        (nested, "i32[5]", lambda s: s.elect("j"), "in the same loops"),
        (checked, "i32[5]", lambda s: s.elect("k"), "cannot fail by its old value"),
        (triangle, "i32[5]", lambda s: s.elect("j", gather=True), "rectangle of loops"),
        (looked_up_by_column, "i32[5,3]", lambda s: s.elect("k", gather=True), "column by column"),
        (add, "i32[5]", lambda s: s.atomic("k").sieve("k", 2), "with no mark"),
    ],
)
def test_a_loop_that_the_passes_do_not_stand_for_is_refused(function, array, steps, words):
    with pytest.raises(ps.IllegalSchedule, match=words):
        steps(ps.trace(function, array, "i32[9]", "i32[9]").schedule())
