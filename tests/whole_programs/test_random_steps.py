"""Random steps on random programs: what is accepted gives plain Python's result, and what is refused says why."""

import pickle
import random

import pytest

import polysched as ps
from polysched.testing import assert_agrees
from polysched.testing.random_programs import random_program
from polysched.testing.random_steps import last_that_fits, random_kinds, random_step
from tests.support.witness import check_witness

# A grid this small makes each block do the work of several.
DEVICES = [ps.Device(), ps.Device(), ps.Device(), ps.Device(grid_limits=(2, 2, 1))]


def attempt(schedule, step):
    """The schedule after `step`, with the fix if one is offered, or the same schedule after a true refusal."""
    try:
        return schedule.apply(step)
    except ps.IllegalSchedule as refusal:
        assert step.name != "adopt", "a schedule's own tree is legal"
        if refusal.distance is not None:
            check_witness(schedule, refusal)
        return schedule.apply(*refusal.fix, step) if refusal.fix else schedule
    except (ps.ArgumentError, ps.BudgetExceeded, ps.DeviceLimit):
        assert step.name != "adopt", "a schedule's own tree loads"
        return schedule


def after_random_steps(rng, program):
    way = [program.schedule(device=rng.choice(DEVICES))]
    for kind in random_kinds(rng):
        if step := random_step(rng, way[-1], kind):
            print(step)
            way.append(attempt(way[-1], step))
    return last_that_fits(way)


@pytest.mark.parametrize("seed", range(28))
def test_accepted_steps_keep_the_result(seed):
    rng = random.Random(seed)
    print(case := random_program(rng))
    schedule = after_random_steps(rng, case.program)
    assert_agrees(schedule, case.function)
    assert case.program.replay(schedule.steps.to_json()) == schedule
    assert pickle.loads(pickle.dumps(schedule)).compile(target="sim").source == schedule.compile(target="sim").source


@pytest.mark.parametrize("seed", range(100, 112))
def test_auto_keeps_the_result(seed):
    print(case := random_program(random.Random(seed)))
    symbolic = "M" in case.specifications[0]
    sizes = {"M": [0, 1, 5, 33], "N": [0, 1, 8, 67]} if symbolic else None
    assert_agrees(case.program.auto(target="sim"), case.function, sizes=sizes)
