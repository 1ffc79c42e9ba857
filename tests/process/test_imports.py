"""Modules load on first use, and a call loads only what it needs."""

import builtins
import pkgutil
import subprocess
import sys
import threading
from importlib import import_module
from types import ModuleType

import pytest

import polysched as ps
from polysched.process.imports import _StandIn, lazy_imports
from tests.support.machines import printed_by
from tests.support.processes import run_alone

# Modules that need what may not be installed.
OPTIONAL = "polysched.interop", "polysched.runtime.cuda.gpuarrays", "polysched.runtime.export.parts"


@pytest.fixture
def unloaded(tmp_path, monkeypatch):
    """A package `unloaded` that nothing has imported."""
    (tmp_path / "unloaded").mkdir()
    (tmp_path / "unloaded" / "__init__.py").write_text("def double(self):\n    return 2 * self\n")
    (tmp_path / "unloaded" / "part.py").write_text("ANSWER = 42\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in "unloaded", "unloaded.part":
        sys.modules.pop(name, None)


def test_a_module_is_imported_when_a_name_from_it_is_used(unloaded):
    with lazy_imports():
        import unloaded as whole
        from unloaded import double, part

    assert not hasattr(double, "__wrapped__") and "unloaded" not in sys.modules
    assert double(self=4) == 8 and whole.double(1) == 2 and "unloaded.part" not in sys.modules
    assert part.ANSWER == 42


def test_a_missing_module_is_reported_at_each_use():
    with lazy_imports():
        from polysched.no_such_module import function

    for _ in range(2):
        with pytest.raises(ModuleNotFoundError, match="no_such_module"):
            function()


def test_a_dotted_import_is_refused_and_imports_work_as_before():
    usual = builtins.__import__
    with pytest.raises(ImportError, match="from package import module"), lazy_imports():
        import os.path  # noqa: F401
    assert builtins.__import__ is usual


def test_other_modules_import_as_usual_meanwhile():
    with lazy_imports():
        exec("from sys import path", other := {})
    assert other["path"] is sys.path


def test_the_public_names_are_the_objects_themselves():
    from polysched.program import Program

    assert ps.Program is Program and not hasattr(ps, "no_such_name")
    assert all(callable(getattr(ps, name)) and type(getattr(ps, name)) is not _StandIn for name in ps.__all__)


def test_importing_the_package_loads_no_library_and_lists_every_name():
    code = "import sys, polysched as ps; print(set(ps.__all__) - set(dir(ps)), {'numpy', 'islpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set() set()\n"


def import_everything_while_isl_is_locked():
    from polysched.polyhedra.context import LOCK

    def import_everything():
        for found in pkgutil.walk_packages(ps.__path__, "polysched."):
            if not found.name.startswith(OPTIONAL):
                modules.append(import_module(found.name))

    modules = []
    with LOCK:
        (thread := threading.Thread(target=import_everything)).start()
        thread.join()
    assert modules[-1].__name__.startswith("polysched.views.")
    for module in modules:
        for name, value in vars(module).items():
            if type(value) is _StandIn and name not in ("gpuarray_at", "context_owner"):  # They need PyCUDA.
                real = value.__imported__()
                assert callable(real) or isinstance(real, ModuleType), f"{module.__name__}.{name} is a constant"


def test_no_import_waits_for_isl_and_no_stand_in_is_for_a_constant():
    run_alone(import_everything_while_isl_is_locked)


def use_every_name_at_once():
    def use(name):
        barrier.wait()
        found.append(getattr(ps, name).__name__)

    barrier, found = threading.Barrier(len(ps.__all__)), []
    threads = [threading.Thread(target=use, args=[name]) for name in ps.__all__]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(found) == sorted(ps.__all__)


def test_threads_may_load_at_the_same_time():
    run_alone(use_every_name_at_once)


FIRST_SOURCE = """
import sys
import numpy as np
import polysched as ps

def scaled(x, bias):
    return np.tanh(x + bias) * 2

ps.trace(scaled, "f32[8192,8192]", "f32[8192]").auto({target!r}).compile(target={target!r}).source
print(*sys.modules, sep="\\n")
"""
LIBRARIES = ["anywidget", "cuda.bindings", "diskcache", "numpy.ma", "platformdirs", "pycuda", "sqlite3", "tqdm"]
FOLDERS = [
    "analysis.halo", "checking", "cli", "explorer", "frontend.isl", "interop", "isl_tree.import_tree",
    "isl_tree.mark_names", "jitted", "lower.gpu.tensor.product", "passes.fixes", "runtime.call_plan",
    "runtime.cuda.driver", "runtime.cuda.nvrtc", "runtime.export", "runtime.host", "runtime.simulator", "testing",
    "tuning", "views",
]  # fmt: skip
NEEDLESS_FOR = {
    "cuda": ["networkx", "polysched.auto.cpu", "polysched.codegen.cpu", "polysched.lower.cpu"],
    "cpu": ["networkx", "polysched.auto.gpu.choose"],
}


@pytest.mark.parametrize("name", ["cuda", "cpu"])
def test_a_first_source_loads_nothing_that_it_has_no_use_for(name, tmp_path):
    loaded = printed_by(FIRST_SOURCE.format(target=name), tmp_path)
    needless = [*LIBRARIES, *NEEDLESS_FOR[name], *(f"polysched.{folder}" for folder in FOLDERS)]
    assert "polysched.program" in loaded
    assert [module for module in loaded if any(f"{module}.".startswith(f"{one}.") for one in needless)] == []
