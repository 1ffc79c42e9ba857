"""A step is declared once, in its file, and all else follows from that."""

import inspect
import pickle
import runpy
import shutil
from pathlib import Path

import pytest

import polysched as ps
from polysched.passes.declaration import STEPS, declaration
from tests.support.machines import python

ROOT = Path(__file__).parents[2]


def double(x, y):
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            y[i, j] = 2 * x[i, j]


def total(x, y):
    for j in range(x.shape[0]):
        y[0] += x[j]


@pytest.fixture(scope="module")
def nest():
    return ps.trace(double, "f32[64,32]", "f32[64,32]").schedule(device=ps.Device())


def test_the_stub_and_the_manual_are_what_the_declarations_give():
    tool = runpy.run_path(str(ROOT / "tools" / "write_steps.py"))
    assert tool["stub"]() == tool["STUB"].read_text("utf-8"), "run `make steps`"
    assert tool["manual"]() == tool["MANUAL"].read_text("utf-8"), "run `make steps`"


@pytest.mark.parametrize("name", sorted(STEPS.keys() - {"adopt"}))
def test_a_method_has_the_name_the_help_and_the_arguments_of_its_pass(name, nest):
    method, declared = getattr(nest, name), declaration(name)
    assert name in dir(nest) and method.__name__ == name
    assert inspect.getdoc(method).startswith(inspect.getdoc(declared.run))
    assert declared.takes_all_loops or set(declared.signature.parameters) <= set(inspect.signature(method).parameters)


@pytest.mark.parametrize(
    ("name", "keyword", "value"),
    [
        ("split", "factor", 4),
        ("tile", "size", 4),
        ("unroll", "factor", 4),
        ("shift", "by", 4),
        ("split_tail", "width", 4),
        ("vectorize", "width", 4),
        ("split_reduction", "size", 4),
        ("bind", "axis", "thread.x"),
    ],
)
def test_steps_agree_in_how_they_take_a_loop_and_a_value(name, keyword, value, nest):
    start = ps.trace(total, "f32[64]", "f32[1]").schedule() if name == "split_reduction" else nest
    method = getattr(start, name)
    forms = [method("j", value), method(j=value), method({"j": value}), method("j", **{keyword: value})]
    forms.append(method(loop="j", **{keyword: value}))
    assert forms[0] != start
    assert {form.steps for form in forms} == {forms[0].steps}
    assert start.apply(ps.Step(name, "j", value)) == start.apply(ps.Step(name, j=value)) == forms[0]
    assert start.why_not(name, "j", value) is None


def test_a_loop_may_have_the_name_of_an_argument():
    def f(x):
        for loop in range(8):
            for size in range(8):
                x[loop, size] = 1

    start = ps.trace(f, "f32[8,8]").schedule()
    assert start.tile(loop=2, size=4).made["tile"] == ("loop.tile", "size.tile")
    assert start.split(loop=2).made["inner"] == ("loop.inner",)


def test_calls_are_recorded_as_the_release_recorded_them(nest):
    schedule = nest.skew("j", "i").unroll(loop="i", factor=2).split(j=2, names=["a", "b"]).shift("a", by=1)
    assert list(schedule.steps) == [
        ps.Step("skew", "j", by="i"),
        ps.Step("unroll", "i", 2),
        ps.Step("split", "j", 2, names=["a", "b"]),
        ps.Step("shift", "a", 1),
    ]


@pytest.mark.parametrize("call", [lambda s: s.tile(3), lambda s: s.tile("i"), lambda s: s.split(), lambda s: s.tile()])
def test_a_wrong_form_is_an_argument_error(call, nest):
    with pytest.raises(ps.ArgumentError):
        call(nest)


def test_a_step_tells_which_loops_it_made_even_if_their_usual_names_are_taken(nest):
    taken = nest.split("j", 4, names=["i.tile", "i.point"])
    tiled = taken.tile("i", 8)
    assert tiled.made == {"tile": ("i.tile#2",), "point": ("i.point#2",)}
    assert [tiled.loops()[name].extent for (name,) in tiled.made.values()] == [8, 8]
    assert nest.split(i=4, j=4).made == {"outer": ("i.outer", "j.outer"), "inner": ("i.inner", "j.inner")}
    assert taken.reverse("i").made == {} and nest.made == {}
    assert nest.vectorize("j", 4).made == {"head": (), "groups": ("j",), "lane": ("j.lane",), "tail": ()}
    assert pickle.loads(pickle.dumps(tiled)).made == tiled.made


NEW_STEP = '''
from polysched.passes.declaration import Outcome, declare
from polysched.passes.loops.split import split

@declare(makes={"outer": "i.outer", "inner": "i.inner"})
def halve(state, loop: str) -> Outcome:
    """Take two iterations at a time. Always legal."""
    return split(state, loop, 2)
'''
USE = """
import random, numpy as np, polysched as ps
from polysched.testing.random_steps import random_step
program = ps.trace(np.negative, "f32[8]")
start = program.schedule()
(loop,) = start.loops()
halved = start.halve(loop)
assert program.replay(halved.steps.to_json()) == halved == start.split(loop, 2)
assert halved.steps[0] in start.moves(loop) and halved.steps[0] == random_step(random.Random(0), start, "halve")
print(ps.__file__)
"""


def test_one_new_file_gives_a_method_a_replay_a_move_and_a_random_step(tmp_path):
    shutil.copytree(ROOT / "polysched", tmp_path / "polysched")
    (tmp_path / "polysched" / "passes" / "loops" / "halve.py").write_text(NEW_STEP)
    done = python("-c", f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n{USE}")
    assert done.stdout.startswith(str(tmp_path)), done.stderr
