"""The pytest plugin: the fixture `assert_golden`, and a reproducer for each test that fails inside polysched."""

import difflib
import hashlib
import re
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from polysched.errors import ArgumentError
from polysched.module import Module
from polysched.program import Program
from polysched.schedule import Schedule
from polysched.testing.reproducer import failed_call, reproducer

FLAG = "--polysched-update"

# The test that each golden file of this run belongs to, by its path in lower case.
_OWNERS = pytest.StashKey[dict[str, str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("polysched")
    group.addoption(FLAG, action="store_true", help="write the files of assert_golden, in place of comparing them")
    group.addoption("--polysched-reproducers", metavar="DIR", help="write a script there for each failure in polysched")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[Any]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    folder = item.config.getoption("--polysched-reproducers")
    if folder and report.failed and call.excinfo and failed_call(call.excinfo.value):
        path = item.config.invocation_params.dir / folder / f"{_file_name(item.nodeid)}.py"
        try:
            _write(path, reproducer(call.excinfo.value))
            report.sections.append(("polysched reproducer", str(path)))
        except (ArgumentError, OSError) as error:
            report.sections.append(("polysched reproducer", f"None was written: {error}"))
    return report


class Golden:
    """Compares values with the files `golden/<test module>/<test>[.<name>].<suffix>` beside a test."""

    def __init__(self, test: pytest.Item) -> None:
        self._test = test
        self._used: set[Path] = set()

    def __call__(self, value: Schedule | Module | Program | str, name: str | None = None) -> None:
        """A schedule is held as its loops and its tree, a module as its source, a program or a string as its text."""
        __tracebackhide__ = True
        stem = _file_name(
            self._test.nodeid.partition("::")[2].replace("::", ".") + ("" if name is None else f".{name}")
        )
        folder = self._test.path.parent / "golden" / self._test.path.stem
        problems = [self._compare(folder / f"{stem}.{suffix}", text) for suffix, text in _texts(value).items()]
        if any(problems):
            advice = f"If this is as it should be, run pytest with {FLAG}."
            pytest.fail("\n\n".join([*filter(None, problems), advice]), pytrace=False)

    def _compare(self, path: Path, text: str) -> str | None:
        config, test = self._test.config, self._test.nodeid
        if path in self._used or config.stash.setdefault(_OWNERS, {}).setdefault(str(path).lower(), test) != test:
            raise ArgumentError(f"two values would share {path.name}: give each its own name", argument="name")
        self._used.add(path)
        text = _clean(text)
        old = _clean(path.read_text("utf-8", errors="replace")) if path.exists() else None
        if old == text:
            return None
        if config.getoption(FLAG):
            _write(path, text)
            return None
        shown = path.relative_to(config.rootpath) if path.is_relative_to(config.rootpath) else path
        lines = difflib.unified_diff((old or "").splitlines(), text.splitlines(), "golden", "now", lineterm="")
        return "\n".join([f"{shown} {'does not exist' if old is None else 'differs'}:", *lines])


@pytest.fixture
def assert_golden(request: pytest.FixtureRequest) -> Golden:
    """`assert_golden(value, name=None)` compares a schedule, module, program or string with files beside the test."""
    return Golden(request.node)


def _texts(value: object) -> dict[str, str]:
    match value:
        case Schedule():
            return {"loops.txt": repr(value), "tree.yaml": value.text}
        case Module():
            return {"cu": value.source}
        case Program() | str():
            return {"txt": str(value)}
    raise ArgumentError(f"assert_golden takes a Schedule, a Module, a Program or a str, not {type(value).__name__}")


def _clean(text: str) -> str:
    """Without what an editor or a checkout may change."""
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")).rstrip("\n") + "\n"


def _file_name(text: str) -> str:
    """A name that any file system takes. If `text` is not one, a digest keeps it apart from others."""
    if re.fullmatch(r"[\w.\[\]-]{1,100}", text, re.ASCII):
        return text
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
    return re.sub(r"[^\w\[\]-]+", "_", text, flags=re.ASCII)[-90:] + f"-{digest}"


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8", newline="\n")
