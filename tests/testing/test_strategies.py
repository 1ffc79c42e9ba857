"""The Hypothesis strategies, used as docs/testing.md shows."""

import subprocess
import sys

import pytest
from hypothesis import HealthCheck, Phase, find, given, settings
from hypothesis import strategies as st

import polysched as ps
from polysched.testing import assert_agrees
from polysched.testing.strategies import programs, schedules, steps
from tests.support.programs import matmul

STEADY = settings(deadline=None, derandomize=True, database=None, suppress_health_check=[HealthCheck.too_slow])
MATMUL = ps.trace(matmul, "i32[M,K]", "i32[K,N]", "i32[M,N]")


@settings(STEADY, max_examples=8, phases=[Phase.generate])
@given(programs(), st.data())
def test_drawn_schedules_of_drawn_programs_agree(case, data):
    assert_agrees(data.draw(schedules(case.program)), case.function)


def test_a_program_shrinks_to_a_few_lines_that_are_shown():
    case = find(programs(), lambda case: "range(0, n)" in case.source, settings=STEADY)
    assert len(case.source.splitlines()) <= 5 and repr(case).startswith(case.source + "ps.trace(f, 'i32[M,N]'")


def test_steps_are_of_the_kinds_asked_for_and_are_both_accepted_and_refused():
    start, refusals = MATMUL.schedule(), []

    @settings(STEADY, max_examples=300)
    @given(steps(start, ["reverse", "merge"]))
    def collect(step):
        assert step.name in ("reverse", "merge")
        refusals.append(start.why_not(step))

    collect()
    assert None in refusals and any(isinstance(refusal, ps.IllegalSchedule) for refusal in refusals)


def test_schedules_reach_the_gpu_mapping():
    def is_mapped(schedule):
        return {"bind", "stage"} <= {step.name for step in schedule.steps}

    found = find(schedules(MATMUL), is_mapped, settings=settings(STEADY, phases=[Phase.generate]))
    assert MATMUL.replay(found.steps) == found


def test_bad_arguments_are_named():
    with pytest.raises(ps.ArgumentError, match=r"kinds must be a list of some of .* tile, "):
        steps(MATMUL, "tile")
    with pytest.raises(ps.ArgumentError, match="a Program or a Schedule"):
        schedules(matmul)


def test_only_the_strategies_need_hypothesis_and_they_say_so():
    code = "import sys; sys.modules.update(hypothesis=None, pytest=None); import polysched.testing; print('fine')"
    done = subprocess.run(
        [sys.executable, "-c", f"{code}; import polysched.testing.strategies"], capture_output=True, text=True
    )
    assert done.stdout == "fine\n" and "pip install 'polysched[testing]'" in done.stderr
