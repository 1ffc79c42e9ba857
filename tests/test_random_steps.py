"""Random steps on random programs: what is accepted gives plain Python's result, and what is refused says why."""

import pickle
import random

import pytest

import polysched as ps
from tests.support.random_programs import random_program
from tests.support.random_steps import check_witness, random_kinds, random_step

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
    except (ps.ArgumentError, ps.DeviceLimit):
        assert step.name != "adopt", "a schedule's own tree loads"
        return schedule


def after_random_steps(seed, program):
    rng = random.Random(seed)
    schedule = program.schedule(device=rng.choice(DEVICES))
    for kind in random_kinds(rng):
        if step := random_step(rng, schedule, kind):
            print(step)
            schedule = attempt(schedule, step)
    return schedule


def check_saved(program, schedule, source):
    assert program.replay(schedule.steps.to_json()) == schedule
    assert pickle.loads(pickle.dumps(schedule)).compile(target="sim").source == source


@pytest.mark.parametrize("seed", range(30))
def test_accepted_steps_keep_the_result(seed):
    case = random_program(seed)
    print(case.source)
    program = case.trace()
    schedule = after_random_steps(seed, program)
    case.check(module := schedule.compile(target="sim"))
    check_saved(program, schedule, module.source)
