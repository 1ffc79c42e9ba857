"""`auto` takes a schedule from the cache if, and only if, nothing that decides it has changed."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import polysched as ps
from polysched.runtime.caching import cache
from polysched.saved import schedules

SCALE = 2.0
X = np.arange(12, dtype=np.float32).reshape(3, 4)

SCRIPT = """
import sys
import numpy as np
import polysched as ps

def centred(x, picks, scale):
    return (x - x.mean(0))[picks] * scale

x = np.arange(12.0).reshape(3, 4)
assert (ps.jit(centred, target="cpu")(x, np.array([2, 0]), 0.5) == centred(x, np.array([2, 0]), 0.5)).all()
print("polysched.auto.cpu.choose" in sys.modules, "polysched.lower.cpu.lower" in sys.modules)
"""


def scaled(x):
    return (x * SCALE).sum(1)


@pytest.fixture
def chosen(monkeypatch, tmp_path):
    """An empty cache, and a list that gains an item whenever `auto` chooses."""
    monkeypatch.setenv("POLYSCHED_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("POLYSCHED_CACHE_SCHEDULES")
    calls, plan = [], ps.Program._plan
    monkeypatch.setattr(ps.Program, "_plan", lambda *arguments: calls.append(1) or plan(*arguments))
    return calls


def test_a_second_process_neither_chooses_nor_lowers(chosen, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    environments = (os.environ | {"PYTHONHASHSEED": seed} for seed in "12")
    printed = [subprocess.check_output([sys.executable, script], env=one, text=True) for one in environments]
    assert printed == ["True True\n", "False False\n"]


def test_a_schedule_from_the_cache_is_the_one_that_was_chosen(chosen, target):
    first, second = (ps.jit(scaled, target=target) for _ in range(2))
    np.testing.assert_array_equal([first(X), second(X)], [scaled(X)] * 2)
    assert len(chosen) == 1
    fresh, kept = first.schedule(X), second.schedule(X)
    assert (kept, kept.steps, kept.notes, repr(kept.explain())) == (
        fresh,
        fresh.steps,
        fresh.notes,
        repr(fresh.explain()),
    )
    assert kept.compile(target, fastmath=True).source == fresh.compile(target, fastmath=True).source
    assert pickle.loads(pickle.dumps(kept)) == fresh
    assert pickle.loads(pickle.dumps(second.module(X)))._as_cuda().source == first.module(X)._as_cuda().source


def test_whatever_decides_a_schedule_is_in_its_key(chosen, monkeypatch):
    def choices(function=scaled, x=X, target="sim", **options):
        before = len(chosen)
        ps.trace(function, x).auto(target, **options)
        return len(chosen) - before

    assert [choices(), choices(), choices(x=X + 1)] == [1, 0, 0]
    arrays = X.T, X[:2], X.astype(np.float64), "f32[M,4]", "f32[N,4]"
    assert [choices(x=x) for x in arrays] == [1] * len(arrays)
    options = {"target": "cpu"}, {"fastmath": True}, {"reassociate": False}, {"device": ps.Device(architecture=90)}
    assert [choices(**some) for some in options] == [1] * len(options)
    assert [choices(lambda x: x + 0.0), choices(lambda x: x + -0.0), choices(lambda x: x - 0.0)] == [1, 1, 1]
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert [choices(), choices()] == [1, 0]
    monkeypatch.setattr(schedules, "_release", lambda: ("another",))
    assert [choices(), choices()] == [1, 0]
    monkeypatch.setenv("POLYSCHED_CACHE_SCHEDULES", "0")
    assert choices() == 1


def test_a_link_to_nowhere_in_the_package_is_passed_over(monkeypatch, tmp_path):
    monkeypatch.setattr(schedules, "_PACKAGE", tmp_path)
    before = schedules._release.__wrapped__()
    (tmp_path / ".#program.py").symlink_to("nowhere")
    assert schedules._release.__wrapped__() == before
    (tmp_path / "program.py").touch()
    assert schedules._release.__wrapped__() != before


def test_a_damaged_entry_is_chosen_again(chosen):
    program = ps.trace(scaled, X)
    source = program.auto("sim").compile("sim").source
    with cache.tolerating_failure():
        (key,) = cache.store()
        cache.store().set(key, cache.store().get(key).replace(b"scaled", b"scalEd"))
    assert [program.auto("sim").compile("sim").source for _ in range(2)] == [source] * 2 and len(chosen) == 2
