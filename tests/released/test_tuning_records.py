"""Tuning records that release 0.1.0 wrote are still found and used, and give the right results.

Each file in `records` is as `ps.tune` left it at commit b18651c, for the default `ps.Device`. The files stand for what
users have stored, so they are never regenerated, edited or renamed: a record is found by its name.
"""

import json
import logging
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import polysched as ps
from tests.released.programs import CASES

FOLDER = Path(__file__).parent / "records"

# By case and target. A symbolic case was tuned as a `Program`, and the others as functions.
RECORDS = {
    ("jacobi", "sim"): "jacobi-sim-123be1e4ecbae532-33f3435a7643b62a.json",
    ("jacobi_symbolic", "cpu"): "jacobi-cpu-e91f8fa6e46eb669-a27f9a86ccf759f1.json",
    ("layer", "sim"): "layer-sim-ee76b8bf3719e7c0-e7eafcfc4454c097.json",
    ("layer_large", "cpu"): "layer-cpu-244a223df2938475-46c0538b7f4cddc7.json",
    ("softmax", "cpu"): "softmax-cpu-84be4a5f78dcecc8-b69da919ccfe850c.json",
    ("softmax_symbolic", "sim"): "softmax-sim-6a844c0eaa6e762c-1d8101fab80e4644.json",
    ("transpose", "sim"): "transpose-sim-08c330a02b6cf6d9-ee24f24ebd02c2c7.json",
}


@pytest.fixture(autouse=True)
def copy_of_the_records(tmp_path, monkeypatch):
    """`tune` writes to the folder that it reads."""
    monkeypatch.setenv("POLYSCHED_TUNING_DIR", str(shutil.copytree(FOLDER, tmp_path / "records")))


@pytest.mark.parametrize(("name", "where"), RECORDS)
def test_jit_takes_the_recorded_steps_and_gives_pythons_answer(name, where, caplog):
    case, text = CASES[name], (FOLDER / RECORDS[name, where]).read_text()
    jitted = ps.jit(case.function, target=where, device=ps.Device())
    schedule = jitted.schedule(*case.arguments())
    assert schedule.notes[-1:] == (json.loads(text)["tuning"]["notes"][-1],), caplog.text
    assert schedule.steps == case.trace().replay(text).steps
    case.check(jitted)


def test_tuning_again_starts_from_the_recorded_choices(caplog, monkeypatch):
    case, verdicts = CASES["layer"], []
    choices = json.loads((FOLDER / RECORDS["layer", "sim"]).read_text())["tuning"]["choices"]

    def stop_at_the_first_verdict(entry):
        verdicts.append(entry.getMessage())
        raise KeyboardInterrupt

    caplog.set_level(logging.INFO, "polysched")
    monkeypatch.setattr(logging.getLogger("polysched"), "filters", [stop_at_the_first_verdict])
    with ThreadPoolExecutor() as executor:
        options = {"target": "sim", "device": ps.Device(), "executor": executor, "progress": False}
        best = ps.tune(case.function, *case.arguments(), budget=math.inf, **options)
    assert f"{choices}: timed" in verdicts[0]
    case.check(best.compile(target="sim"))


def energy(x):
    total = 0.0
    for i in range(len(x)):
        total += x[i] * x[i]
    return total, np.cumsum(x)[-1], x.prod()


@pytest.mark.parametrize(("where", "reassociate"), [("cpu", True), ("cpu", False), ("sim", True)])
def test_the_records_of_0_1_0_are_found_and_give_numpys_answer(where, reassociate):
    x = np.tile(np.float32([2, 0.5]), 20000)
    jitted = ps.jit(energy, target=where, device=ps.Device(), reassociate=reassociate)
    assert jitted.schedule(x).notes[-1].startswith("Tuned on")
    assert jitted.schedule(x).steps.numerics.reassociate == reassociate
    assert jitted(x) == energy(x)
