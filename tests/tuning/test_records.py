"""Tuning records: as users' tools save them, damaged, and under many writers."""

import fcntl
import json
import multiprocessing
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import polysched as ps
from polysched.model.numerics import Numerics
from polysched.saved import records
from polysched.saved.steps import Steps

X = np.arange(512, dtype=np.float32)


def double(x):
    return 2 * x


def recorded(seconds=1.0):
    """A store, and a record for it of steps that `auto` does not take."""
    program = ps.trace(double, X)
    steps = program.schedule(device=ps.Device()).map_elementwise(block=64, thread=32, step=2).steps
    record = records.Record(steps, records.fingerprint(program._state), "sim", {}, seconds, {}, ["Größe"], ["Tuned."])
    return records.RecordStore("double", [X], "sim", ps.Device(), Numerics()), record


@pytest.fixture
def path(store):
    place, record = recorded()
    place.put(record, None)
    (found,) = store.glob("*.json")
    return found


def edited(change):
    def edit(text):
        saved = json.loads(text)
        change(saved)
        return json.dumps(saved).encode()

    return edit


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_record_reads_as_editors_save_it(path, encoding):
    text = json.dumps(json.loads(path.read_text()), indent=4, ensure_ascii=False, sort_keys=True)
    path.write_text(text, encoding=encoding, newline="\r\n")
    schedule = ps.jit(double, target="sim").schedule(X)
    assert schedule.steps == recorded()[1].steps
    assert "Größe" in repr(schedule.explain())


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2].encode(), "not valid JSON"),
        (lambda text: b"\xff\x00\x01", "not valid JSON"),
        (lambda text: b" " * 2**25, "more than"),
        (edited(lambda saved: saved.update(version=2)), "upgrade polysched"),
        (edited(lambda saved: saved.pop("tuning")), "tuning must be an object"),
        (edited(lambda saved: saved["tuning"].update(seconds="fast")), "'seconds' has the wrong type"),
        (edited(lambda saved: saved["tuning"].update(choices={"S0.threads": -9})), "not valid"),
        (edited(lambda saved: saved["device"].update(architecture=90)), "another device"),
        (edited(lambda saved: saved["steps"][0].update(name="hurry")), "no step 'hurry'"),
        (edited(lambda saved: saved["steps"][0]["options"].update(loop="k")), "no loop 'k'"),
    ],
)
def test_a_damaged_record_is_named_and_passed_over(path, caplog, damage, cause):
    path.write_bytes(damage(path.read_text()))
    assert ps.jit(double, target="sim").schedule(X) == ps.trace(double, X).auto("sim")
    assert str(path) in caplog.text and cause in caplog.text


def test_a_slower_record_replaces_only_the_one_that_its_search_had_read(path):
    place, old = recorded()
    fast, slow = recorded(0.5)[1], recorded(2.0)[1]
    place.put(slow, replacing=old)
    assert place.records() == [slow]
    place.put(fast, replacing=old)
    place.put(slow, replacing=old)
    assert place.records() == [fast]


def test_of_eight_writers_the_fastest_stays_and_readers_see_whole_records(caplog):
    place, record = recorded()

    def write(number):
        for turn in range(20, 0, -1):
            place.put(replace(record, seconds=turn + number / 8), None)
            assert len(place.records()) == 1

    writers = [multiprocessing.get_context("fork").Process(target=write, args=[n]) for n in range(8)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0] * 8
    (kept,) = place.records()
    assert (kept.seconds, kept.steps, type(kept.steps)) == (1.0, record.steps, Steps)


def test_a_lock_that_is_never_released_does_not_keep_a_record_out(path):
    place, fast = recorded(0.5)
    with (path.parent / ".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        writer = multiprocessing.get_context("fork").Process(target=place.put, args=[fast, None], daemon=True)
        writer.start()
        writer.join(60)
    assert writer.exitcode == 0 and place.records() == [fast]


def test_the_first_record_makes_a_private_cache_and_is_read_from_any(monkeypatch, tmp_path):
    monkeypatch.delenv("POLYSCHED_TUNING_DIR")
    monkeypatch.setenv("POLYSCHED_CACHE_DIR", str(cache := tmp_path / "cache"))
    (place, record), umask = recorded(), os.umask(0)
    try:
        place.put(record, None)
    finally:
        os.umask(umask)
    assert [path.stat().st_mode & 0o022 for path in (cache, *cache.rglob("*"))] == [0] * 4
    cache.chmod(0o777)
    assert place.records() == [record]


def test_another_process_finds_the_record_of_a_function_that_has_moved(path):
    script = "import numpy as np, polysched as ps\ndef double(x): return 2 * x\n"
    script += "print(ps.jit(double, target='sim').schedule(np.ones(512, 'f4')).notes)"
    (file := path.parent / "moved.py").write_text(script)
    done = subprocess.run([sys.executable, file], env=os.environ | {"PYTHONHASHSEED": "7"}, capture_output=True)
    assert done.stdout.decode().strip() == "('Tuned.',)", done.stderr


def test_a_record_with_fastmath_serves_only_calls_with_it():
    def residue(x):
        return x * x - 1

    x = np.full(8, 1 + 2.0**-30)
    tuned = ps.tune(residue, x, budget=0.01, target="cpu", fastmath=True, progress=False)
    fast, plain = (ps.jit(residue, target="cpu", fastmath=fastmath) for fastmath in (True, False))
    assert fast.schedule(x) == tuned and fast.schedule(x).notes and not plain.schedule(x).notes
    assert (fast(x)[0], plain(x)[0]) == (2.0**-29 + 2.0**-60, 2.0**-29)


def test_a_record_that_does_without_wgmma_serves_a_device_that_has_it_and_not_the_reverse():
    def place(tensor_cores):
        return records.RecordStore("double", [X], "sim", ps.Device(90, tensor_cores=tensor_cores), Numerics())

    def made(tensor_cores, seconds):
        record = recorded(seconds)[1]
        return replace(record, steps=Steps(record.steps, ps.Device(90, tensor_cores=tensor_cores), Numerics()))

    assert ps.Device(90).tensor_cores == "wgmma"
    place("mma").put(made("mma", 2.0), None)
    assert place("wgmma").get(recorded()[1].program).seconds == 2.0
    place("wgmma").put(made("wgmma", 1.0), None)
    assert [[record.seconds for record in place(kind).records()] for kind in ("wgmma", "mma")] == [[1.0, 2.0], [2.0]]
