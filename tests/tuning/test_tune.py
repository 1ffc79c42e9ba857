"""`tune`, mostly on the mock driver, whose events count launched threads: there the fastest is known."""

import dataclasses
import logging
import math
import multiprocessing
from concurrent.futures import Executor, Future, ProcessPoolExecutor

import numpy as np
import pytest

import polysched as ps
from polysched.model.numerics import Numerics
from polysched.runtime.cuda.context_state import default_context
from polysched.saved import records
from polysched.tuning import candidates, timing

EVERYTHING = {"budget": math.inf, "progress": False}


def grow(x, y):
    y += 2 * x


def operands(count=1024):
    return np.arange(count, dtype=np.float32), np.ones(count, np.float32)


def threads(schedule):
    (kernel,) = schedule.compile(target="cuda").kernels
    return math.prod(kernel.grid) * math.prod(kernel.block)


class Inline(Executor):
    """Builds each candidate at once, and hands it to `change`."""

    def __init__(self, change=lambda candidate: candidate):
        self.change, self.built = change, []

    def submit(self, function, *args):
        future = Future()
        self.built.append(function(*args))
        future.set_result(self.change(self.built[-1]))
        return future


def test_the_fastest_candidate_wins_and_jit_uses_it(mock, store, capsys):
    x, y = operands()
    jitted = ps.jit(grow)
    jitted(*operands())
    untuned = jitted.schedule(x, y)
    best = ps.tune(jitted, x, y, budget=600)
    assert (threads(untuned), threads(best)) == (256, 128)
    assert "Tuned on cuda: 1.1 us against 1.3 us untuned" in best.notes[-1]
    assert "tuning grow" in (bar := capsys.readouterr().err) and "best 1.1 us" in bar
    np.testing.assert_array_equal([x, y], operands())

    with default_context():
        seconds = timing.seconds_on_gpu(lambda: jitted(x, y))
    assert seconds == pytest.approx(1128e-9), "a call that was already known takes the new schedule too"
    np.testing.assert_array_equal(y, 1 + 2 * x)
    fresh = ps.jit(grow)
    assert fresh.schedule(x, y).steps == best.steps
    assert fresh.schedule(x, y).notes == best.notes
    program = ps.trace(grow, x, y)
    assert program.auto() == untuned
    (path,) = store.glob("*.json")
    assert program.replay(path.read_text()) == best


def test_a_repeated_call_reads_no_record(pycuda, monkeypatch):
    ps.tune(grow, *operands(), **EVERYTHING)
    jitted = ps.jit(grow)
    jitted(*operands())
    monkeypatch.setattr(records, "folder", lambda: pytest.fail("the records were looked at"))
    x, y = operands()
    jitted(x, y)
    np.testing.assert_array_equal(y, 1 + 2 * x)


def test_a_record_serves_only_its_program_call_device_and_target(mock):
    def tuned(jitted, *arguments):
        return any("Tuned" in note for note in jitted.schedule(*arguments).notes)

    def other(x, y):
        y -= 2 * x

    other.__name__ = "grow"
    ps.tune(grow, *operands(), **EVERYTHING)
    jitted = ps.jit(grow)
    assert not tuned(jitted, *operands(512)) and not tuned(jitted, *operands(2048))
    assert tuned(jitted, *operands()), "though the variant for any length would serve"
    for stranger in ps.jit(other), ps.jit(grow, target="sim"), ps.jit(grow, device=ps.Device()):
        assert not tuned(stranger, *operands())
    assert not tuned(ps.jit(grow, reassociate=False), *operands())


def test_a_symbolic_program_stays_symbolic_and_jit_finds_it(mock):
    def stop(candidate):
        if len(executor.built) > 4:
            raise KeyboardInterrupt
        return candidate

    program, executor = ps.trace(grow, "f32[N]", "f32[N]"), Inline(stop)
    best = ps.tune(program, *operands(), executor=executor, **EVERYTHING)
    assert ps.jit(grow).schedule(*operands()) == best
    x, y = operands(77)
    best.compile()(x, y)
    np.testing.assert_array_equal(y, 1 + 2 * x)


def test_device_arrays_are_copied_with_their_layout_and_overlap(gpuarray):
    memory = gpuarray.to_gpu(np.arange(80, dtype=np.float32))
    views = memory[1:65:2], memory[2:66:2]
    best = ps.tune(grow, *views, **EVERYTHING)
    np.testing.assert_array_equal(memory.get(), np.arange(80))
    assert ps.jit(grow).schedule(*views).notes == best.notes


def test_a_wrong_candidate_is_dropped_and_reported(mock, caplog):
    def plant(candidate):
        executable = candidate.module.executable
        assert "2.0f" in executable.source
        wrong = dataclasses.replace(executable, source=executable.source.replace("2.0f", "2.001f"))
        return dataclasses.replace(candidate, module=ps.Module(wrong, "cuda"))

    best = ps.tune(grow, *operands(), executor=Inline(plant), **EVERYTHING)
    assert threads(best) == 256 and "wrong" in best.notes[-1]
    assert "fault in polysched: y[" in caplog.text


def test_a_candidate_that_spills_is_never_run(mock):
    executor = Inline(lambda candidate: dataclasses.replace(candidate, spill_bytes=8))
    assert threads(ps.tune(grow, *operands(), executor=executor, **EVERYTHING)) == 256
    assert executor.built and mock["loads"] == 1


def test_spills_come_from_nvrtc(monkeypatch):
    real = ps.Module.resources
    monkeypatch.setattr(ps.Module, "resources", lambda self: [dataclasses.replace(real(self)[0], spill_bytes=24)])
    assert candidates.build(ps.trace(grow, *operands()), "cuda", ps.Device(), Numerics(), {}).spill_bytes == 24


def test_ctrl_c_keeps_the_best_so_far(mock):
    def interrupt(candidate):
        if len(candidate.choices) == 2:  # The first of the second round.
            raise KeyboardInterrupt
        return candidate

    best = ps.tune(grow, *operands(2048), executor=Inline(interrupt), **EVERYTHING)
    assert threads(best) == 256 < threads(ps.trace(grow, *operands(2048)).auto())
    assert ps.jit(grow).schedule(*operands(2048)).steps == best.steps


def test_a_spent_budget_builds_nothing_more_and_keeps_an_older_record(mock):
    executor = Inline()
    assert threads(ps.tune(grow, *operands(), budget=1e-9, executor=executor, progress=False)) == 256
    ps.tune(grow, *operands(), **EVERYTHING)
    assert threads(ps.tune(grow, *operands(), budget=1e-9, executor=executor, progress=False)) == 128
    assert threads(ps.jit(grow).schedule(*operands())) == 128
    assert not executor.built


def test_a_folder_that_cannot_be_written_loses_no_schedule(mock, store, caplog):
    store.write_text("a file is in the way")
    assert threads(ps.tune(grow, *operands(), **EVERYTHING)) == 128
    assert "is not recorded" in caplog.text


def test_processes_build_for_the_host(caplog):
    caplog.set_level(logging.INFO, "polysched")
    x, y = operands()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        best = ps.tune(grow, x, y=y, target="sim", executor=executor, **EVERYTHING)
    assert caplog.text.count(": timed") == 2
    jitted = ps.jit(grow, target="sim")
    assert jitted.schedule(x, y).notes == best.notes
    jitted(x, y)
    np.testing.assert_array_equal(y, 1 + 2 * x)


def test_a_constant_that_does_not_pickle_stays_behind():
    def mapped(x, function):
        return function(x)

    def triple(value):
        return 3 * value

    x = operands()[0]
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        best = ps.tune(mapped, x, triple, target="sim", executor=executor, **EVERYTHING)
    np.testing.assert_array_equal(best.compile(target="sim")(x, triple), 3 * x)
    assert ps.jit(mapped, target="sim").schedule(x, triple).notes == best.notes


def test_a_slow_first_timing_lets_no_slower_candidate_win(mock, monkeypatch):
    times = iter([9.0, 2.0, 1.0])
    monkeypatch.setattr(timing, "seconds", lambda *_: next(times, 2.0))
    best = ps.tune(grow, *operands(), **EVERYTHING)
    assert threads(best) == 256 and "1,000,000.0 us against 1,000,000.0 us" in best.notes[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"budget": budget}, "positive number of seconds") for budget in (0, -1, math.nan, "60", True)),
        ({"executor": 4}, "concurrent.futures.Executor"),
        ({"tensor_cores": "all"}, "tensor_cores must be one of"),
        ({"target": "gpu"}, "no target 'gpu'"),
        ({"device": "H100"}, "polysched.Device"),
        ({"z": 1}, "unexpected keyword argument 'z'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ps.ArgumentError, match=message):
        ps.tune(grow, *operands(), **options)


def test_examples_must_fit_the_program(store):
    program = ps.trace(grow, *operands())
    with pytest.raises(ps.ArgumentError, match="no value for x"):
        ps.tune(program, target="sim")
    with pytest.raises(ps.ArgumentError, match="axis 0 must have extent 1024"):
        ps.tune(program, *operands(5), target="sim", progress=False)
    with pytest.raises(ps.ArgumentError, match="a program or a function, not Schedule"):
        ps.tune(program.auto(), *operands())
    assert not store.exists()
