import re

import pytest
from playwright.sync_api import expect

WAVE = """
import polysched as ps

def wave(A):
    for i in range(1, A.shape[0]):
        for j in range(A.shape[1] - 1):
            A[i, j] = A[i - 1, j + 1] + A[i - 1, j]

program = ps.trace(wave, "f32[M,N]")
source = program.schedule()
"""

# The least contrast of any text with what lies behind it, as WCAG defines it. A canvas does the blending.
CONTRAST = """(root) => {
    const pen = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
    const paint = (colour) => {
        pen.fillStyle = colour;
        pen.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = (e) => e ? (behind(e.parentElement), paint(getComputedStyle(e).backgroundColor)) : paint("white");
    const ratios = [...root.querySelectorAll(":not(style, svg *, :disabled)")]
        .filter((e) => [...e.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim()))
        .map((e) => [behind(e), paint(getComputedStyle(e).color)])
        .map(([a, b]) => Math.max(a / b, b / a));
    return ratios.length ? Math.min(...ratios) : 0;
}"""


class Controls:
    def __init__(self, output):
        self.root = output.locator(".explorer")
        expect(self.root).to_be_visible()

    def __getitem__(self, name):
        return self.root.locator(f'[data-part="{name}"]')

    def click(self, part, text=None, **options):
        (self[part].get_by_role("button", name=text, exact=True) if text else self[part]).click(**options)
        expect(self.root).to_have_attribute("aria-busy", "false")

    def type(self, text):
        self["typed"].fill("")
        self["typed"].press_sequentially(text)
        self["typed"].press("Enter")
        expect(self.root).to_have_attribute("aria-busy", "false")

    def panels(self):
        return [self[name].inner_html() for name in ("tree", "loops", "plot", "cuda")]


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_a_session_with_the_explorer(lab, screenshots, theme):
    paste = "exec(explorer.code); print(schedule == explorer.schedule, schedule.steps)"
    notebook = lab(WAVE, "explorer = ps.explore(source); explorer", paste, "explorer.undo()", theme=theme)
    notebook.run(0)
    explorer = Controls(notebook.run(1))
    first = explorer.panels()
    expect(explorer["undo"]).to_be_disabled()

    assert "bind" not in explorer["moves"].inner_text()
    explorer.click("names", "j")
    assert 'bind(j="thread.x")' in explorer["moves"].inner_text()
    assert "reorder" not in explorer["moves"].inner_text()

    explorer.type('reorder("j", "i")')
    expect(explorer["problem"]).to_contain_text('It is legal after .skew("j", by="i")')
    expect(explorer["problem"].locator("svg circle")).to_have_count(2)
    assert explorer.panels() == first
    explorer.root.screenshot(path=screenshots / f"refusal-{theme}.png")

    explorer.click("moves", 'skew("j", by="i")')
    expect(explorer["problem"]).to_be_empty()
    skewed = explorer.panels()
    explorer.click("names", "i")
    explorer.click("moves", "tile(i=16, j=16)", modifiers=["Shift"])
    expect(explorer["typed"]).to_have_value("tile(i=16, j=16)")
    explorer.type("tile(i=4, j=4)")
    tiled = explorer.panels()
    assert all(before != after for before, after in zip(skewed, tiled, strict=True))
    expect(explorer["names"].locator('[aria-pressed="true"]')).to_have_text("i.tile")

    explorer.click("undo")
    assert explorer.panels() == skewed
    explorer.click("steps", "source")
    assert explorer.panels() == first
    explorer.click("redo")
    explorer.click("redo")
    assert explorer.panels() == tiled

    explorer.click("names", "j.point")
    explorer.click("moves", 'bind({"j.point": "thread.x"})')
    expect(explorer["cuda"]).to_contain_text("threadIdx.x")
    expect(explorer["plot"]).to_contain_text("same thread")
    explorer.click("colors", "tile")
    expect(explorer["plot"]).to_contain_text("one tile")
    explorer.root.screenshot(path=screenshots / f"explorer-{theme}.png")
    assert explorer.root.evaluate(CONTRAST) >= 4.5

    explorer["copy"].click()
    expect(explorer["copy"]).to_have_text("copied")
    assert notebook.page.evaluate("navigator.clipboard.readText()") == explorer["code"].inner_text()
    expect(notebook.run(2)).to_have_text('True (skew("j", by="i"), tile(i=4, j=4), bind({"j.point": "thread.x"}))')
    notebook.run(3)
    expect(explorer["cuda"]).not_to_contain_text("threadIdx.x")


VIEWS = {
    "program": "program",
    "schedule": "tiled",
    "dependences": "source.dependences()",
    "refusal": 'source.why_not("reorder", "j", "i")',
    "diff": "source.diff(tiled)",
    "plot": 'tiled.plot(M=9, N=13, color="tile")',
    "explain": 'program.auto(target="sim").explain()',
    "module": 'tiled.compile(target="sim")',
}


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_every_view_reads_in_the_theme_and_the_tree_folds(lab, screenshots, theme):
    tiled = 'tiled = source.skew("j", by="i").tile(i=4, j=4).bind({"j.point": "thread.x"})'
    notebook = lab(WAVE + tiled, *VIEWS.values(), theme=theme)
    notebook.run(0)
    for number, name in enumerate(VIEWS, 1):
        view = notebook.run(number).locator("div.ps")
        view.screenshot(path=screenshots / f"view-{name}-{theme}.png")
        assert view.evaluate(CONTRAST) >= 4.5, name
    tree = notebook.page.locator("div.ps .tree")
    expect(tree.get_by_text("S0(i, j)")).to_be_visible()
    tree.locator("summary").first.click()
    expect(tree.get_by_text("S0(i, j)")).to_be_hidden()


def test_names_stay_text_for_the_browser_and_for_mathjax(lab):
    name = "<s>$a^2$</s>&amp;"
    make = f'named = source.split("j", 4, names=[{name!r}, "rest"])'
    notebook = lab(WAVE + make, "named", "ps.explore(named)")
    notebook.run(0)
    expect(notebook.run(1).locator(".tree")).to_contain_text(name)
    explorer = Controls(notebook.run(2))
    explorer.click("names", name)
    explorer.click("moves", f'reverse("{name}")')
    expect(explorer["steps"]).to_contain_text(re.compile(f"reverse.*{re.escape(name)}"))
    expect(notebook.page.locator("div.ps s, div.ps mjx-container")).to_have_count(0)
