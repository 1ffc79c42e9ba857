"""What `auto` gives up is in the notes, once, and what it never wanted is not."""

import numpy as np
import pytest

import polysched as ps
from polysched.auto import plan as plans
from polysched.auto.plan import Candidate, Declined, Plan
from polysched.auto.strategy import run
from polysched.testing.random_programs import function_of


def automatic(body, specifications, target, **options):
    names = ", ".join("xyz"[: len(specifications)])
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    return ps.trace(function_of(f"def f({names}):\n{lines}"), *specifications).auto(target, ps.Device(), **options)


def refuse(monkeypatch, name):
    def apply(state, step, real=plans.apply):
        if step.name == name:
            raise ps.IllegalSchedule("planted")
        return real(state, step)

    monkeypatch.setattr(plans, "apply", apply)


SEARCH = "best, at = x[0], 0\nfor i in range(len(x)):\n    if x[i] > best:\n        best, at = x[i], i\nreturn at"
TRIANGLE = "for i in range(len(x)):\n    for j in range(i):\n        y[0] += x[i, j]"
HISTOGRAM = "for i in range(len(x)):\n    for j in range(len(x)):\n        y[x[i, j]] += 1"
FILL = "t = np.zeros(900, np.float32)\ny[...] = np.sin(y)\nt[...] += x\nt[...] *= z\nreturn t"
SUBSTITUTION = "for i in range(len(y)):\n    for j in range(i):\n        y[i] -= x[i, j] * y[j]"
SCRATCH = "t = np.empty(900, np.float32)\nfor i in range(900):\n    t[:] = np.exp(x[i])\n    y[i] = t + t[::-1]"
SQUARE, VECTOR = "f32[900,900]", "f32[900]"

# A program, a step that `auto` takes for it, and words of the note if that step is refused.
REFUSED = [
    ("sim", "return np.sqrt(((x[:, None] - x) ** 2).sum(2))", ["f32[900,3]"], "write_out", "stays a loop"),
    ("sim", SEARCH, ["f32[9000]"], "locate", "The search in loop i stays serial"),
    ("sim", TRIANGLE, [SQUARE, "f32[1]"], "split_reduction", "The sums of loop i stay serial"),
    ("sim", HISTOGRAM, ["u8[900,900]", "i32[256]"], "atomic", "The writes to y stay serial"),
    ("sim", FILL, [VECTOR, "f32[70]", VECTOR], "move", "is a kernel of its own"),
    ("sim", "y[...] = x + 1\nz[...] = x.T * 2", [SQUARE] * 3, "reorder", "shares no loads with"),
    ("sim", "return x + y", [SQUARE, VECTOR], "flatten", "is not vectorised"),
    ("sim", "return (x * 2) @ y", [SQUARE] * 2, "inline", "takes a kernel of its own"),
    ("sim", "return np.einsum('abk,kc->abc', x, y)", ["f32[30,30,64]", "f32[64,900]"], "flatten", "only the last"),
    ("sim", "return x.transpose(2, 0, 1).copy()", ["f32[30,30,64]"], "flatten", "A tile covers only"),
    ("sim", "return x + y.T", [SQUARE] * 2, "stage", "loads its other operands after the barrier"),
    ("sim", "return x + y.T", [SQUARE] * 2, "stage", "An array stays in global memory"),
    ("sim", "x[0] = x[1] + 1", [VECTOR], "mark_scalars", "not marked as a kernel"),
    ("cpu", "y[...] = x + 1\nz[...] = x * y", [SQUARE] * 3, "fuse", "are not fused"),
    ("cpu", "return (x @ y) @ x", ["f32[2000,2000]", "f32[2000]"], "fuse", "each read x"),
    ("cpu", SUBSTITUTION, ["f32[2000,2000]", "f32[2000]"], "accumulate", "gets no accumulator"),
    ("cpu", SCRATCH, [SQUARE] * 2, "privatize", "to reuse temporaries"),
]


@pytest.mark.parametrize(("target", "body", "specifications", "step", "words"), REFUSED, ids=[x[-1] for x in REFUSED])
def test_a_refused_step_leaves_a_note(target, body, specifications, step, words, monkeypatch):
    assert words not in str(automatic(body, specifications, target).notes)
    refuse(monkeypatch, step)
    schedule = automatic(body, specifications, target)
    assert step not in [taken.name for taken in schedule.steps]
    assert any(words in note and "planted" in note for note in schedule.notes), schedule.notes
    assert len(set(schedule.notes)) == len(schedule.notes) and "fault" not in str(schedule.notes)


@pytest.mark.parametrize("target", ["sim", "cpu"])
def test_a_sum_that_cannot_be_widened_leaves_a_note(target, monkeypatch):
    refuse(monkeypatch, "widen")
    note = automatic("return x.sum()", ["f32[9000]"], target, reassociate=False).notes[0]
    assert "may lose bits" in note and "planted" in note


@pytest.mark.parametrize(
    ("target", "body", "specifications"),
    [
        ("sim", "return np.maximum(x @ y, 0)", [SQUARE] * 2),  # Too long to write out, and no instruction takes it.
        ("cpu", "return np.maximum(x @ y, 0)", [SQUARE] * 2),
        ("cpu", "y[...] = x + 1\nz[...] = y[::-1]", ["f32[900000]"] * 3),  # Fused, they would not be parallel.
    ],
)
def test_a_step_that_does_not_apply_is_not_proposed(target, body, specifications):
    assert automatic(body, specifications, target).notes == ()


@pytest.fixture
def plan():
    def running(x, y):
        for i in range(1, len(x)):
            x[i] = np.sin(x[i - 1])
        for j in range(len(y)):
            y[j] += 1

    return Plan(ps.trace(running, "f32[64]", "f32[64]")._state, {})


def test_the_first_accepted_candidate_stays_and_each_refusal_is_noted_once(plan):
    def halfway(plan):
        plan.take("split", "j", 2, why="")
        plan.take("reverse", "i", why="")

    def strategy(plan, _):
        yield Candidate("Loop i runs forwards", halfway)
        yield Candidate("Loop j runs forwards", Plan.take, "reverse", "j", why="")
        yield Candidate("Loop j is whole", Plan.take, "split", "j", 4, why="")

    assert run(plan, strategy, [None, None])
    assert list(map(str, plan.steps)) == ['reverse("j")'] * 2
    (note,) = plan.notes
    assert note.startswith('Loop i runs forwards: reverse("i")')


def test_a_declined_candidate_is_undone_with_its_own_words(plan, caplog):
    def steps(plan):
        plan.take("reverse", "j", why="")
        raise Declined("it would gain nothing")

    assert not plan.take_first([Candidate("Loop j runs forwards", steps)])
    assert (plan.steps, plan.notes, caplog.text) == ([], ["Loop j runs forwards: it would gain nothing."], "")


def test_a_later_candidate_with_the_same_aim_takes_the_note_back(plan):
    assert plan.take_first(Candidate("No loop is reversed", Plan.take, "reverse", loop, why="") for loop in "ij")
    assert plan.notes == []


def test_scalars_that_could_not_be_privatised_get_a_note(monkeypatch):
    def squares(x, y):
        for i in range(len(x)):
            t = x[i] + 1
            y[i] = t * t
            x[i] = t

    assert ps.trace(squares, "f32[N]", "f32[N]").schedule().notes == ()
    monkeypatch.setattr("polysched.program.PRIVATIZING_BUDGET", 1)
    (note,) = ps.trace(squares, "f32[N]", "f32[N]").schedule().notes
    assert note.startswith("Iterations share their temporaries: privatising the temporaries")
