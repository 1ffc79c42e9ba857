"""Machines that lack something, and scripts in processes of their own."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from polysched.runtime import targets
from polysched.runtime.cuda import devices, driver

ROOT = Path(__file__).parents[2]


@contextmanager
def fresh_start():
    """A process that has not looked for a GPU or for PyCUDA yet. Yields a `MonkeyPatch`, to take things away with."""

    def forget():
        for cached in devices.probe, targets._choose, driver.start, driver.pycuda:
            cached.cache_clear()

    forget()
    try:
        with pytest.MonkeyPatch.context() as patch:
            yield patch
    finally:
        forget()


@contextmanager
def without_driver():
    def load_driver():
        raise OSError("libcuda.so.1: cannot open shared object file")

    with fresh_start() as patch:
        patch.setattr(devices, "load_driver", load_driver)
        yield patch


def python(*arguments, **environment):
    """Runs Python, which can import the tests' helpers."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": paths, **environment}
    return subprocess.run([sys.executable, *arguments], env=variables, capture_output=True, text=True, timeout=1500)


def printed_by(script, folder, quietly=False, **environment):
    """The lines that a script prints, which must end well. It is a file, so that `jit` can read its functions."""
    (path := folder / "script.py").write_text(script)
    done = python(path, **environment)
    assert done.returncode == 0 and not (quietly and done.stderr), done.stderr
    return done.stdout.splitlines()
