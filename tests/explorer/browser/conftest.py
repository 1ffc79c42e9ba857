"""A real JupyterLab on the loopback address, and Chromium to drive it. `make browser` runs these tests."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE = 120  # seconds

SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "apputils-extension/themes": {"adaptive-theme": True},
    "notebook-extension/tracker": {"windowingMode": "none"},
}

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="session")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if not path:
        pytest.fail("install Chromium, or set CHROMIUM to the path of a Chrome", pytrace=False)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="session")
def screenshots(pytestconfig):
    return pytestconfig.rootpath / "build" / "screenshots"


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Its folder, its address and its token. It reads none of the user's settings, and asks nothing of the network."""
    home, token = tmp_path_factory.mktemp("jupyter"), secrets.token_hex()
    for name, values in SETTINGS.items():
        path = home / "config/lab/user-settings/@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    folders = {f"JUPYTER_{name.upper()}_DIR": str(home / name) for name in ("config", "data", "runtime")}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--expose-app-in-browser"]
    options += ["--LabApp.extension_manager=readonly", "--LabApp.news_url=None"]
    with (home / "log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options],
            cwd=home,
            env={**os.environ, **folders, "JUPYTER_TOKEN": token, "IPYTHONDIR": str(home / "ipython")},
            stdout=log,
            stderr=log,
        )
    try:
        deadline = time.monotonic() + PATIENCE
        while not (home / "runtime" / f"jpserver-{process.pid}-open.html").exists():
            assert process.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.2)
        yield home, json.loads((home / "runtime" / f"jpserver-{process.pid}.json").read_text())["url"], token
    finally:
        process.terminate()
        process.wait(PATIENCE)


class Notebook:
    def __init__(self, page):
        self.page = page

    def run(self, number):
        """Run a cell, and return its output."""
        cell = self.page.locator(".jp-Notebook .jp-Cell").nth(number)
        self.page.evaluate(
            """async (number) => {
                jupyterapp.shell.currentWidget.content.deselectAll();
                jupyterapp.shell.currentWidget.content.activeCellIndex = number;
                await jupyterapp.commands.execute("notebook:run-cell");
            }""",
            number,
        )
        expect(cell.locator('[data-mime-type="application/vnd.jupyter.stderr"]')).to_have_count(0, timeout=1)
        return cell.locator(".jp-OutputArea-output")


@pytest.fixture
def lab(browser, server):
    """Opens a notebook of the given cells. A request that would leave the server is stopped, and fails the test."""
    home, url, token = server
    context = browser.new_context(viewport={"width": 1400, "height": 1500})
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    outside = []
    context.route(
        lambda address: not address.startswith(url), lambda route: (outside.append(route.request.url), route.abort())
    )

    def open_notebook(*cells, theme="light"):
        name = secrets.token_hex(4)
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell.strip()) for cell in cells])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, home / f"{name}.ipynb")
        page = context.new_page()
        page.emulate_media(color_scheme=theme)
        page.goto(f"{url}lab/workspaces/{name}/tree/{name}.ipynb?token={token}", timeout=PATIENCE * 1000)
        expect(page.locator("body")).to_have_attribute("data-jp-theme-light", str(theme == "light").lower())
        idle = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        page.wait_for_function(idle, timeout=PATIENCE * 1000)
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)
        page.evaluate("jupyterapp.shell.collapseLeft()")
        return Notebook(page)

    yield open_notebook
    context.close()
    assert outside == []
