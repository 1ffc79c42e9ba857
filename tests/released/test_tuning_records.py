"""Tuning records that release 0.1.0 wrote."""

from pathlib import Path

import numpy as np
import pytest

import polysched as ps


def energy(x):
    total = 0.0
    for i in range(len(x)):
        total += x[i] * x[i]
    return total, np.cumsum(x)[-1], x.prod()


@pytest.mark.parametrize(("where", "reassociate"), [("cpu", True), ("cpu", False), ("sim", True)])
def test_the_records_of_0_1_0_are_found_and_give_numpys_answer(where, reassociate, monkeypatch):
    monkeypatch.setenv("POLYSCHED_TUNING_DIR", str(Path(__file__).parent / "records"))
    x = np.tile(np.float32([2, 0.5]), 20000)
    jitted = ps.jit(energy, target=where, device=ps.Device(), reassociate=reassociate)
    assert jitted.schedule(x).notes[-1].startswith("Tuned on")
    assert jitted.schedule(x).steps.numerics.reassociate == reassociate
    assert jitted(x) == energy(x)
