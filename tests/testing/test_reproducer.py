"""A reproducer, run on its own, raises what the call did."""

import functools
import math
import runpy

import islpy as isl
import numpy as np
import pytest
from numpy import maximum

import polysched as ps
from polysched.testing import assert_agrees, reproducer
from tests.support.programs import add_rows, diagonal, increment
from tests.support.tracing import sample

WEIGHTS = np.arange(4, dtype=np.float32)
SCALE = 2.5


def helper(x: np.ndarray, floor=SCALE, *, power=2) -> np.ndarray:
    return maximum(x, floor) ** power * math.pi


def shifted_by(SCALE):
    """Its closure has a name that is also one of `helper`'s globals."""

    @ps.jit(target="sim")
    def shifted(x):
        return helper(x) * WEIGHTS + SCALE + globals_scale()

    return shifted


def globals_scale():
    return SCALE


def bottom_up(tree):
    return ps.Cursor(tree).band("i").reorder("j", "i").tree


def waves():
    return ps.trace(diagonal, "f32[M,N]").schedule(device=ps.Device(threads_per_block=64))


def overlapping():
    base = sample(9, 8)
    ps.jit(add_rows, target="sim")(base[:8:2, 1:], base[1:5, :7])


def out_of_bounds_once_symbolic():
    gather = ps.jit(lambda x, p: x[p], target="sim")
    gather(sample(4), np.array([1, 2]))
    gather(sample(6), p=np.array([1, 9, 2]))


def sorting(x):
    x.sort()


FAILURES = {
    "closures": lambda: assert_agrees(ps.trace(helper, "f32[M,4]").auto(target="sim"), shifted_by(7.0), seed=3),
    "options": lambda: assert_agrees(
        ps.trace(np.negative, "f64[N]").schedule().tile({"out.0": 4}),
        functools.partial(np.multiply, np.float32(3)),
        sizes={"N": range(3, 5)},
        prepare=lambda x: x.fill(math.inf),
    ),
    "step": lambda: waves().split(j=4).reorder("j.outer", "i"),
    "device": lambda: waves().split(j=128).bind({"j.inner": "thread.x"}),
    "pass": lambda: waves().apply(bottom_up),
    "tree": lambda: waves().adopt(bottom_up(waves().tree)),
    "isl": lambda: ps.Program.from_isl([(isl.Set("{ S[i] : 0 <= i < 9 }"), "x[i] = 1")], {"x": "f32[4]"}, name="n"),
    "module": lambda: ps.trace(increment, "f32[N]").schedule().compile(target="sim")(sample(9).astype(float)),
    "overlap": overlapping,
    "jit": out_of_bounds_once_symbolic,
}


def failure_of(action):
    with pytest.raises((ps.Error, AssertionError)) as caught:
        action()
    return caught.value


def rerun(error, folder):
    text = reproducer(error)
    assert "tests." not in text, "the script leans on the suite that it came from"
    (folder / "script.py").write_text(text, "utf-8")
    return failure_of(lambda: runpy.run_path(str(folder / "script.py")))


@pytest.mark.parametrize("name", FAILURES)
def test_the_script_fails_in_the_same_way(name, tmp_path):
    error = failure_of(FAILURES[name])
    again = rerun(error, tmp_path)
    assert type(again) is type(error)
    # A message may name the file of the function.
    assert str(again).split(" at ")[0] == str(error).split(" at ")[0] if name == "jit" else str(again) == str(error)


def test_a_function_that_does_not_trace_is_written_as_source(tmp_path):
    error = failure_of(lambda: ps.trace(sorting, x="f32[3]"))
    assert "def sorting(x):\n    x.sort()" in reproducer(error)
    assert rerun(error, tmp_path).construct == error.construct


def test_steps_and_loops_can_be_read():
    text = reproducer(failure_of(FAILURES["step"]))
    assert "    ps.Step('split', 'j', 4),\n" in text and text.endswith("schedule.reorder('j.outer', 'i')\n")
    assert "# for i in range(1, M):" in text


def test_names_stay_text(tmp_path):
    name = 'coding: x\rraise SystemExit\n"""\0'
    program = ps.Program.from_isl([("{ S[i] : 0 <= i < 4 }", "x[i] = 1")], {"x": "f32[4]"}, name=name)
    error = failure_of(lambda: program.schedule().split(**{name: 4}))
    assert str(rerun(error, tmp_path)) == str(error)


def test_what_cannot_be_reproduced_is_refused():
    with pytest.raises(ps.ArgumentError, match="did not come out of a call"):
        reproducer(ValueError("mine"))
    with pytest.raises(ps.ArgumentError, match="needs the source of <lambda>"):
        reproducer(failure_of(lambda: ps.trace(eval("lambda x: x"), "f32[")))
    with pytest.raises(ps.ArgumentError, match="at most 67108864 bytes"):
        reproducer(failure_of(lambda: ps.trace(increment, np.broadcast_to(np.float32(1), 2**30))))
