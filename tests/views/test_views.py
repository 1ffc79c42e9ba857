"""Every view says what it should, as text and as HTML, and stays small and inert whatever the program."""

import pickle
import re
import subprocess
import sys

import numpy as np
import pytest

import polysched as ps
from tests.support.programs import add_rows, diagonal, matmul, mirror, smooth
from tests.views.pages import shown

GRID = {"i.tile": "block.y", "j.tile": "block.x", "i.point": "thread.y", "j.point": "thread.x"}


@pytest.fixture(scope="module")
def product():
    return ps.trace(matmul, "f32[64,K]", "f32[K,32]", "f32[64,32]")


@pytest.fixture(scope="module")
def staged(product):
    return product.schedule().tile(i=16, j=8, k=4).bind(GRID).stage("A", scope="shared", at="k.tile")


def every_view(program, schedule, refusal):
    module = schedule.compile(target="sim")
    asked = schedule.outline(), schedule.loops(), schedule.dependences(), schedule.plot(), schedule.explain()
    return [program, program.statements(), schedule, *asked, program.schedule().diff(schedule), module, refusal]


def test_a_program_shows_its_statements_domains_and_accesses(product):
    facts = ["S0(i, j, k)", "0 <= i <= 63 and 0 <= j <= 31 and 0 <= k < K", "C[i, j], A[i, k], B[k, j]"]
    for text in shown(product).text, repr(product.statements()):
        assert [fact for fact in facts if fact not in text] == []
    assert "A: f32[64, K]" in shown(product).text


def test_the_tree_has_names_extents_flags_bindings_and_marks(staged):
    assert repr(staged.outline()).splitlines() == [
        "band  permutable",
        "| i.tile  = i // 16  extent 4  parallel  block.y",
        "| j.tile  = j // 8  extent 4  parallel  block.x",
        "| k.tile  = k // 4  extent (K + 3) // 4",
        "  mark  Stage('A', 'shared')",
        "    band  permutable",
        "    | i.point  = i - 16*(i // 16)  extent 16  parallel  thread.y",
        "    | j.point  = j - 8*(j // 8)  extent 8  parallel  thread.x",
        "    | k.point  = k - 4*(k // 4)  extent 4",
        "      S0(i, j, k)  C[i, j] += A[i, k] * B[k, j]",
    ]
    page = shown(staged)
    assert page.elements["details"] == 3
    assert page.texts["mark"] == ["block.y", "block.x", "Stage('A', 'shared')", "thread.y", "thread.x"]
    assert repr(staged) in page.text


def test_a_band_that_cannot_be_tiled_is_not_called_permutable():
    source = ps.trace(diagonal, "f32[M,N]").schedule()
    assert shown(source.outline()).texts["u"] == ["parallel"]
    assert shown(source.skew("j", by="i").outline()).texts["u"] == ["permutable", "parallel"]


def test_the_graph_labels_its_arrows_with_distances():
    page = shown(ps.trace(diagonal, "f32[M,N]").schedule().dependences())
    assert page.texts["text"] == ["S0: A[i, j] = A[i - 1, j + 1] + 1.0", "A (1, -1)"]
    assert shown(ps.trace(smooth, "f32[N]", "f32[N]").schedule().dependences()).elements["rect"] == 2
    assert shown(ps.trace(add_rows, "f32[M,N]", "f32[M,N]").schedule().dependences()).text == "no dependences"


def test_a_few_distances_are_listed_and_many_are_a_direction():
    def spread(a, b):
        for i in range(3, len(a)):
            a[i] = a[i - 1] + a[i - 3]
            b[i] = b[3]

    page = shown(ps.trace(spread, "f32[N]", "f32[N]").schedule().dependences())
    assert {"a (1) (3)", "b (+)"} <= set(page.texts["text"])


def test_a_module_shows_its_launch_its_resources_and_its_source(staged):
    pytest.importorskip("cuda.bindings.nvrtc")
    module = pickle.loads(pickle.dumps(staged.compile(target="sim")))
    page = shown(module)
    facts = ["(4, 4, 1)", "(8, 16, 1)", f"{16 * 4 * 4} bytes", str(module.resources()[0].registers)]
    assert page.texts["td"][1:] == facts == [line[17:] for line in repr(module).splitlines()[2:]]
    assert "__syncthreads" in page.texts["var"]
    assert module.source[module.source.index('extern "C"') :] in page.text
    assert isinstance(module, ps.Module) and str(module).endswith(module.source)


def test_a_refusal_marks_its_two_instances():
    refusal = ps.trace(diagonal, "f32[M,N]").schedule().why_not("reorder", "j", "i")
    for copy in refusal, pickle.loads(pickle.dumps(refusal)):
        assert repr(copy).splitlines()[3:6] == ["  i \\ j | 0 1 2 3 4", "      1 | . 1 . . .", "      2 | 2 . . . ."]
    page = shown(refusal)
    (x, u), (y, v) = (map(float, page.attributes[name]) for name in ("cx", "cy"))
    assert x - u == v - y > 0, "the second is one down and one to the left"
    assert 'It is legal after .skew("j", by="i").' in page.text


def test_a_drawn_refusal_is_still_the_error_that_the_step_raises():
    source = ps.trace(diagonal, "f32[M,N]").schedule()
    with pytest.raises(ps.IllegalSchedule) as raised:
        source.reverse("i")
    with pytest.raises(ps.IllegalSchedule) as returned:
        raise source.why_not("reverse", "i")
    assert str(returned.value) == str(raised.value)
    assert vars(raised.value).items() <= vars(returned.value).items()


def test_a_refusal_keeps_its_sizes_where_larger_ones_would_part_the_pair():
    def flip(x, t, y):
        for i in range(len(x)):
            t[i] = x[i]
        for j in range(len(x)):
            y[j] = t[len(x) - 1 - j]

    refusal = ps.trace(flip, "f32[N]", "f32[N]", "f32[N]").schedule().why_not("fuse", "i", "j")
    assert repr(refusal).splitlines()[-3:-1] == ["    S0 | . 1", "    S1 | 2 ."]


def test_a_refusal_shows_instances_that_lie_far_apart():
    def far(a):
        for i in range(500, 1000):
            a[i] = a[i - 300]

    refusal = ps.trace(far, "f32[1000]").schedule().why_not("reverse", "i")
    columns, marks = (line.partition("|")[2].split() for line in repr(refusal).splitlines() if "|" in line)
    assert [column for column, mark in zip(columns, marks, strict=True) if mark != "."] == ["500", "800"]


def test_a_refusal_without_a_dependence_is_its_message(product):
    refusal = product.schedule().bind(i="thread.y").why_not("bind", j="thread.x")
    assert isinstance(refusal, ps.DeviceLimit) and refusal.need == 2048
    assert shown(refusal).text == f"DeviceLimit {refusal}"


def test_a_diff_has_what_went_and_what_came():
    source = ps.trace(mirror, "f32[6]").schedule()
    diff = source.diff(source.reverse("i#2"))
    changed = [line for line in repr(diff).splitlines() if line[0] in "+-"]
    assert changed == [
        '+ .reverse("i#2")',
        "-   | i#2  = i  extent 6  parallel",
        "+   | i#2  = -i  extent 6  parallel",
        "- for i#2 in range(6):",
        "+ for i#2 in reversed(range(6)):",
    ]
    assert (shown(diff).elements["ins"], shown(diff).elements["del"]) == (3, 2)
    assert diff and not source.diff(source.shift("i", 1).shift("i", -1))
    with pytest.raises(ps.ArgumentError, match="another schedule, not str"):
        source.diff("reverse")


def test_explain_has_a_reason_for_each_step_of_auto_and_its_notes():
    def scan(a, b):
        for i in range(1, len(a)):
            a[i] += a[i - 1]
        b += 1

    chosen = ps.trace(scan, "f32[N]", "f32[M]").auto(target="sim")
    *automatic, (step, reason) = (explanation := chosen.shift("i", 1).explain()).reasons
    assert [step for step, reason in automatic if reason] == list(chosen.steps) != []
    assert (step, reason) == (ps.Step("shift", "i", 1), "")
    assert chosen.notes
    for text in shown(explanation).text, " ".join(repr(explanation).split()):
        assert all(fact in text for fact in [*chosen.notes, *(reason for _, reason in automatic), "by hand"])


def test_names_stay_text():
    name = '</pre><s title="x">$a$&amp;'
    program = ps.Program.from_isl(
        [("[N] -> { S[i] : 1 <= i < N }", "größe[i] = größe[i - 1] < 2")], {"größe": "f32[N]"}, name=name
    )
    schedule = program.schedule().apply(lambda tree: ps.Cursor(tree).child().insert_mark("<s>").tree)
    schedule = schedule.split("i", 4, names=[name, "rest"])
    texts = [shown(view).text for view in every_view(program, schedule, schedule.why_not("reverse", name))]
    assert sum("</pre><s title=" in text for text in texts) == 9


@pytest.mark.parametrize("together", [False, True], ids=["apart", "in one nest"])
def test_views_of_300_statements_are_cut_short_and_say_so(together):
    domain = "[N] -> {{ S{}[i, j] : 1 <= i < N and 0 <= j < N }}"
    statements = [(domain.format(n), f"a{n + 1}[i, j] = a{n}[i, j] * a{n + 1}[i - 1, j]") for n in range(300)]
    order = f"{{ {'; '.join(f'S{n}[i, j] -> [i, j, {n}]' for n in range(300))} }}" if together else None
    program = ps.Program.from_isl(statements, {f"a{n}": "f32[N,N]" for n in range(301)}, order=order)
    schedule = program.schedule().split("j", 4)
    assert all(shown(view).text for view in every_view(program, schedule, schedule.why_not("reverse", "i")))
    page = shown(schedule)
    left_out = sum(map(int, re.findall(r"(\d+) more statements; print", page.text)))
    assert sum(text.startswith("S") for text in page.texts["em"]) + left_out == 300
    assert together or left_out
    assert "It leaves out 294 statements" in shown(schedule.plot()).text
    assert repr(program.statements()).count("domain") == 300


@pytest.mark.parametrize("function", [lambda a: None, lambda a: a[:0] + np.float32(1)], ids=["nothing", "empty"])
def test_a_program_that_does_nothing_has_views_too(function):
    program = ps.trace(function, "f32[3]")
    schedule = program.auto(target="sim")
    assert all(repr(view) and shown(view) for view in every_view(program, schedule, program))
    assert "No instance runs" in repr(schedule.plot())


def test_only_the_widget_needs_an_extra(pytestconfig):
    script = """
import sys
sys.modules.update(dict.fromkeys(["anywidget", "ipywidgets", "traitlets", "IPython", "matplotlib", "pygments", "cuda"]))
import polysched as ps
from tests.support.programs import diagonal
schedule = ps.trace(diagonal, "f32[M,N]").schedule()
for view in schedule.plot(), schedule.why_not("reverse", "i"), schedule.dependences():
    assert "<svg" in view._repr_html_()
print(repr(schedule.compile(target="sim")))
ps.explore(schedule)
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=pytestconfig.rootpath, capture_output=True, text=True, check=False
    )
    assert "Registers are not counted" in result.stdout and "[nvrtc]" in result.stdout
    last = result.stderr.splitlines()[-1]
    assert "ToolError: explore needs anywidget" in last and "[notebook]" in last


def test_a_module_for_the_host_shows_no_launch():
    module = ps.trace(lambda x: x * 2, "f32[N]").auto("cpu").compile(target="cpu")
    assert "for the host" in repr(module)
    assert not any(word in repr(module) or f">{word}" in module._repr_html_() for word in ("grid", "registers", "sm_"))
