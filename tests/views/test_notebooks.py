"""Each notebook runs from top to bottom without a GPU, and its views survive export."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbconvert import HTMLExporter, MarkdownExporter

from tests.views.pages import Page

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


def test_the_manual_links_to_each():
    manual = (Path(__file__).parents[2] / "docs" / "notebooks.md").read_text("utf-8")
    assert len([path for path in NOTEBOOKS if f"(../notebooks/{path.name})" in manual]) == len(NOTEBOOKS) >= 8


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_exports(path, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "saved outputs go stale"
    NotebookClient(notebook, timeout=600, store_widget_state=False).execute(cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    views = [Page(output.data["text/html"]) for output in outputs if "text/html" in output.get("data", {})]
    assert len(views) >= 4

    for exporter in HTMLExporter(), MarkdownExporter():
        exported = Page(exporter.from_notebook_node(notebook)[0])
        assert [view.text for view in views if view.text not in exported.text] == []
        assert exported.attributes["aria-label"].count("iteration space") == sum(
            view.attributes["aria-label"].count("iteration space") for view in views
        )
