"""The explorer's Python half. `browser/` has the page."""

import json

import pytest

import polysched as ps
from tests.support.programs import diagonal, matmul
from tests.views.pages import Page


@pytest.fixture(scope="module")
def program():
    return ps.trace(diagonal, "f32[M,N]")


def click(explorer, action, value):
    """What the page shows after it has sent a message."""
    explorer._handle_custom_msg({"action": action, "value": value}, [])
    return explorer.get_state()["_shown"]


def pasted(explorer, program):
    names = {"ps": ps, "program": program}
    exec(explorer.code, names)
    return names["schedule"]


@pytest.mark.parametrize("loop", ["i", "j"])
def test_each_move_can_be_taken_pasted_and_undone(program, loop):
    source = program.schedule()
    explorer = ps.explore(source)
    for text, step in zip(click(explorer, "select", loop)["moves"], source.moves(loop), strict=True):
        assert click(explorer, "apply", text)["problem"] == ""
        assert explorer.schedule == source.apply(step) == pasted(explorer, program)
        explorer.undo()
        assert explorer.schedule is source


def test_the_history_starts_with_the_steps_of_auto_and_their_reasons():
    program = ps.trace(matmul, "f32[64,64]", "f32[64,64]", "f32[64,64]")
    chosen = program.auto(target="sim")
    explorer = ps.explore(chosen)
    for count in reversed(range(len(chosen.steps) + 1)):
        shown = click(explorer, "go", count)
        assert explorer.schedule == program.schedule(device=chosen.device).apply(*chosen.steps[:count])
        assert repr(explorer.schedule) in Page(shown["loops"]).text
        assert shown["reason"] == (chosen.explain().reasons[count - 1][1] if count else "")
    explorer.undo()
    explorer.redo()
    assert explorer.schedule.steps == chosen.steps[:1]


def test_a_new_step_replaces_those_that_were_undone(program):
    explorer = ps.explore(program.schedule().split("j", 4).reverse("j.inner").shift("i", 1))
    explorer.go(1)
    explorer.apply(ps.Step("shift", "i", 2))
    explorer.redo()
    assert explorer.schedule == program.schedule().split("j", 4).shift("i", 2)
    assert click(explorer, "go", 0)["steps"] == ['split("j", 4)', 'shift("i", 2)']


def test_code_keeps_the_device_an_adopted_tree_and_names_that_are_keywords(program):
    explorer = ps.explore(program.schedule(device=ps.Device(architecture=90)))
    explorer.apply(lambda tree: ps.Cursor(tree).child().insert_mark("it's mine").tree)
    explorer.apply('.split("j", 4, names=["lambda", "in"])')
    explorer.apply('bind({"in": "thread.x"})')
    again = pasted(explorer, program)
    assert (again.steps, again.device.architecture) == (explorer.schedule.steps, 90)


@pytest.mark.parametrize(
    ("action", "value", "message"),
    [
        ("apply", 'reorder("j", "i")', "reverses a dependence on A"),
        ("apply", "", "cannot read"),
        ("apply", "tile(i=16", "cannot read"),
        ("apply", "tile(i=4).reverse('j')", "expected one step"),
        ("apply", "compile()", "no step 'compile'"),
        ("apply", "reverse(j)", "quoted names"),
        ("apply", "tile(i=len('four'))", "quoted names"),
        ("apply", "reverse()", "missing a required argument"),
        ("apply", "reverse('<b>')", "no loop '<b>'"),
        ("apply", "1" * 3000, "2000 characters"),
        ("select", "k", "no loop 'k'"),
        ("go", 2, "from 0 to 1"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_cannot_be_done_is_shown_and_changes_nothing(program, action, value, message):
    schedule = program.schedule().shift("i", 1)
    explorer = ps.explore(schedule)
    assert message in Page(click(explorer, action, value)["problem"]).text
    assert explorer.schedule is schedule
    assert click(explorer, "select", "j")["problem"] == ""


def test_in_python_a_refusal_is_raised(program):
    with pytest.raises(ps.IllegalSchedule):
        ps.explore(program).apply("reverse('i')")
    with pytest.raises(ps.ArgumentError, match="a schedule or a program, not function"):
        ps.explore(diagonal)


def test_without_a_kernel_the_schedule_stands_in(program):
    data, _ = ps.explore(program)._repr_mimebundle_()
    assert "application/vnd.jupyter.widget-view+json" in data
    assert repr(program.schedule()) in Page(data["text/html"]).text


def test_300_statements_stay_small_and_the_plot_follows_the_loop():
    statements = [(f"[N] -> {{ S{n}[i] : 0 <= i < N }}", f"a{n + 1}[i] = a{n}[i] + 1") for n in range(300)]
    explorer = ps.explore(ps.Program.from_isl(statements, {f"a{n}": "f32[N]" for n in range(301)}))
    shown = click(explorer, "select", "i#200")
    assert len(json.dumps(shown)) < 100_000
    assert 'split("i#200", 4)' in shown["moves"]
    assert "leaves out" not in shown["plot"] and "<svg" in shown["plot"]


def test_its_code_names_the_device():
    program = ps.trace(lambda x: x * 2, "f32[N]")
    device, names = ps.Device(tensor_cores="none", shared_bytes=1024), {"program": program, "ps": ps}
    exec(ps.explore(program.schedule(device=device)).code, names)
    assert names["schedule"].device == device
