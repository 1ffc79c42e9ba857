"""Every example in the manual and in the package's docstrings runs, and prints what it shows."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

import polysched as ps

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCES = sorted((ROOT / "polysched").rglob("*.py"))


def with_examples(paths):
    return [pytest.param(path, id=str(path.relative_to(ROOT))) for path in paths if ">>> " in path.read_text("utf-8")]


def run(examples):
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.REPORT_UDIFF)
    for example in examples:
        runner.run(example, out=report.append)
    assert runner.tries, "no example was found"
    if runner.failures:
        pytest.fail("".join(report), pytrace=False)


@pytest.mark.parametrize("page", with_examples(PAGES))
def test_a_page_prints_what_it_shows(page, tmp_path, monkeypatch):
    if page.name == "pytorch.md":
        pytest.importorskip("torch", reason="`make pytorch` runs this page")
    monkeypatch.chdir(tmp_path)
    # The pages show the default device, which on a machine with a GPU is that GPU.
    for module in "polysched.program", "polysched.jitted.function":
        monkeypatch.setattr(importlib.import_module(module), "default_device", lambda target: ps.Device())
    # A closing fence is not part of the output before it.
    text = re.sub(r"(?m)^```$", "", page.read_text("utf-8"))
    run([doctest.DocTestParser().get_doctest(text, {"__name__": "__main__"}, page.name, str(page), 0)])


@pytest.mark.parametrize("source", with_examples(SOURCES))
def test_a_docstring_prints_what_it_shows(source):
    name = ".".join(source.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    run(doctest.DocTestFinder().find(importlib.import_module(name)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text("utf-8"))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name} links to {path}"
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_error_has_its_entry():
    errors = (ROOT / "docs" / "errors.md").read_text("utf-8")
    kinds = [name for name, kind in vars(ps).items() if isinstance(kind, type) and issubclass(kind, ps.Error)]
    assert [name for name in kinds if f"| `{name}` |" not in errors] == ["Error"], "only the base has no row"
