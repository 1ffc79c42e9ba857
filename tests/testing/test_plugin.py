"""The pytest plugin, in a user's suite that pytest runs as the user would."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest_plugins = ["pytester"]

SUITE = """
import polysched as ps

def double(x):
    for i in range(len(x)):
        x[i] *= 2

def test_split(assert_golden):
    schedule = ps.trace(double, "f32[64]").schedule().split(i={factor})
    assert_golden(schedule)
    assert_golden(schedule.compile(target="sim"))
"""


def files(pytester):
    folder = pytester.path / "golden"
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def run(pytester, *flags, **outcomes):
    # A new module each time, whatever the file's size and time.
    result = pytester.runpytest("-p", "no:cacheprovider", "--assert=plain", *flags)
    result.assert_outcomes(**outcomes)
    return result.stdout.str()


@pytest.fixture(autouse=True)
def no_bytecode(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


def test_golden_files_are_written_only_by_the_flag_and_show_a_change(pytester):
    pytester.makepyfile(test_mine=SUITE.format(factor=4))
    output = run(pytester, failed=1)
    assert "test_split.loops.txt does not exist" in output and "run pytest with --polysched-update" in output
    assert not files(pytester)
    run(pytester, "--polysched-update", passed=1)
    before = files(pytester)
    assert sorted(before) == [f"test_mine/test_split.{suffix}" for suffix in ("cu", "loops.txt", "tree.yaml")]
    run(pytester, passed=1)

    pytester.makepyfile(test_mine=SUITE.format(factor=8))
    output = run(pytester, failed=1)
    assert "-for i.outer in range(16):\n" in output and "+for i.outer in range(8):\n" in output
    assert "test_split.tree.yaml differs" in output and files(pytester) == before
    run(pytester, "--polysched-update", passed=1)
    assert all(text != before[name] for name, text in files(pytester).items())


def test_a_golden_file_saved_on_windows_is_the_same_file(pytester):
    pytester.makepyfile(test_mine=SUITE.format(factor=4))
    run(pytester, "--polysched-update", passed=1)
    for name, text in files(pytester).items():
        (pytester.path / "golden" / name).write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n").rstrip())
    run(pytester, passed=1)


def test_each_value_of_each_test_has_a_file_of_its_own(pytester):
    pytester.makepyfile(
        test_mine="""
        import pytest

        @pytest.mark.parametrize("text", ["a/b", "a:b", "../../up", "x" * 300])
        def test_text(assert_golden, text):
            assert_golden(text)
            assert_golden("é" + text, "../second")

        def test_twice(assert_golden):
            assert_golden("one")
            assert_golden("two")

        def test_number(assert_golden):
            assert_golden(3)
        """
    )
    output = run(pytester, "--polysched-update", passed=4, failed=2)
    assert "two values would share test_twice.txt" in output and "or a str, not int" in output
    assert len(files(pytester)) == 9 and all(name.count("/") == 1 for name in files(pytester))
    run(pytester, "-k", "test_text", passed=4, deselected=2)


def test_a_failure_inside_polysched_leaves_a_script(pytester):
    pytester.makepyfile(
        test_mine="""
        import polysched as ps
        from polysched.testing import assert_agrees

        class Secret:
            offset = 2

        def test_wrong():
            assert_agrees(ps.trace(lambda x: x + 1, "i32[N]").schedule(), lambda x: x + 2)

        def test_unwritable():
            secret = Secret()
            assert_agrees(ps.trace(lambda x: x + 1, "i32[N]").schedule(), lambda x: x + secret.offset)

        def test_unrelated():
            assert 1 == 2
        """
    )
    output = run(pytester, "--polysched-reproducers", "found", failed=3)
    (script,) = (pytester.path / "found").iterdir()
    assert str(script) in output and "None was written: a reproducer cannot hold secret" in output
    (pytester.path / "test_mine.py").unlink()
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "differs from its function at N=1" in done.stderr


def test_the_suites_in_the_manual_pass(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "testing.md").read_text("utf-8")
    for number, suite in enumerate(re.findall(r"(?s)```python\n(.*?)```", page)):
        (tmp_path / f"test_{number}.py").write_text(suite)
    command = [sys.executable, "-m", "pytest", "--polysched-update", "--hypothesis-seed=0"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "2 passed" in done.stdout and done.returncode == 0, done.stdout
    assert "__global__" in (tmp_path / "golden" / "test_0" / "test_relu.cu").read_text()
