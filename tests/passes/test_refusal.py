"""What a refusal says, and that the verifier catches what a faulty pass would do."""

import pickle

import pytest

import polysched as ps
from polysched.model.index import index
from polysched.model.tree import Leaf, Sequence, leaves, replaced
from polysched.passes.verify import verify
from tests.support.programs import diagonal, increment, matmul, mirror, run, smooth
from tests.support.tracing import sample


def seidel(A):
    for _t in range(3):
        for i in range(1, A.shape[0] - 1):
            for j in range(1, A.shape[1] - 1):
                A[i, j] = A[i - 1, j] + A[i + 1, j] + A[i, j - 1] - A[i, j + 1]


def prefix_sums(A):
    for i in range(1, A.shape[0]):
        for j in range(1, A.shape[1]):
            A[i, j] += A[i - 1, j] + A[i, j - 1]


def lagging(x, y):
    for i in range(1, x.shape[0]):
        x[i] += 1
        y[i] = x[i - 1]


def test_a_refusal_names_the_step_the_dependence_two_instances_and_a_fix():
    with pytest.raises(ps.IllegalSchedule) as caught:
        ps.trace(diagonal, "f32[M,N]").schedule().reorder("j", "i")
    assert str(caught.value) == (
        'reorder("j", "i") reverses a dependence on A, distance (1, -1).\n'
        "  S0(i=1, j=1) writes A[1, 1]; S0(i=2, j=0) reads it, and would now run first.\n"
        '  It is legal after .skew("j", by="i").'
    )
    refusal = pickle.loads(pickle.dumps(caught.value))
    assert (refusal.step, refusal.array, refusal.element) == (ps.Step("reorder", "j", "i"), "A", (1, 1))
    assert (refusal.sink.iterators, refusal.sizes) == ({"i": 2, "j": 0}, {"M": 3, "N": 3})


@pytest.mark.parametrize(
    ("function", "shapes", "step", "kinds"),
    [
        (seidel, [(7, 6)], ps.Step("tile", {"_t": 2, "i": 2, "j": 2}), {"skew"}),
        (prefix_sums, [(7, 6)], ps.Step("bind", {"j": "thread.x"}), {"skew"}),
        (smooth, [(9,), (9,)], ps.Step("fuse", "p", "i"), {"shift"}),
        (mirror, [(6,)], ps.Step("fuse", "i", "i#2"), {"shift"}),
        (lagging, [(9,), (9,)], ps.Step("bind", {"i": "block.x"}), {"distribute"}),
    ],
)
def test_an_offered_fix_works(function, shapes, step, kinds):
    arguments = [sample(*shape, dtype="i4", seed=n) for n, shape in enumerate(shapes)]
    schedule = ps.trace(function, *arguments).schedule()
    fix = schedule.why_not(step).fix
    assert {mend.name for mend in fix} == kinds
    run(schedule.apply(*fix, step), function, *arguments)


def test_no_fix_is_offered_where_there_is_none():
    refusal = ps.trace(matmul, "f32[M,K]", "f32[K,N]", "f32[M,N]").schedule().why_not("bind", k="thread.x")
    assert (refusal.array, refusal.distance) == ("C", (0, 0, 1))
    assert "since k is bound to thread.x" in str(refusal)
    assert ps.trace(diagonal, "f32[M,N]").schedule().why_not("bind", i="block.x").fix == ()


def test_a_later_step_cannot_break_an_earlier_binding():
    bound = ps.trace(prefix_sums, "f32[M,N]").schedule().skew("i", by="j").bind(j="block.x")
    assert bound.why_not("reorder", "j", "i").array == "A"


def test_why_not_is_none_for_a_legal_step_in_each_of_its_forms():
    schedule = ps.trace(diagonal, "f32[M,N]").schedule()
    assert schedule.why_not("split", "i", 4) is None
    assert schedule.why_not(ps.Step("reverse", "j")) is None
    assert schedule.why_not(lambda tree: tree) is None


def test_moves_are_the_legal_steps():
    schedule = ps.trace(diagonal, "f32[M,N]").schedule()
    inner, outer = schedule.moves("j"), schedule.moves("i")
    assert {ps.Step("bind", {"j": "block.x"}), ps.Step("vectorize", "j"), ps.Step("skew", "j", by="i")} <= set(inner)
    assert ps.Step("reorder", "j", "i") not in inner + outer
    assert not any(step.name in ("bind", "reverse") for step in outer)
    assert all(schedule.apply(step) != schedule for step in inner + outer)


@pytest.mark.parametrize("fault", ["never", "twice"])
def test_the_verifier_catches_a_pass_that_drops_or_repeats_instances(fault):
    state = ps.trace(increment, "f32[N]").schedule()._state
    (leaf,) = leaves(state.tree)
    some = Leaf(
        leaf.statement, leaf.instances.intersect(state.statements[leaf.statement].function(index("i")).pos_set())
    )
    faulty = state.reordered(replaced(state.tree, leaf, some if fault == "never" else Sequence((leaf, some))))
    with pytest.raises(ps.InternalError, match=f"would run {fault}") as caught:
        verify(state, faulty)
    assert caught.value.tree.startswith("domain:")
