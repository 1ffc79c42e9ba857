"""Saved steps, and programs and schedules as values."""

import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import polysched as ps
from tests.support.programs import add_rows, diagonal, matmul, smooth

SHAPES = "f32[M,K]", "f32[K,N]", "f32[M,N]"

# Written by the first release. Every later one reads it.
VERSION_1 = """{"format": "polysched steps", "version": 1,
"device": {"architecture": 90, "multiprocessors": 132, "threads_per_block": 1024, "block_limits": [1024, 1024, 64],
"grid_limits": [2147483647, 65535, 65535], "shared_bytes": 49152, "registers_per_thread": 255, "warp_size": 32,
"tensor_cores": "mma"},
"steps": [{"name": "tile", "args": [{"i": 8, "j": 8}], "options": {}},
{"name": "stage", "args": ["C"], "options": {"at": "j.point", "scope": "register"}}]}"""


@pytest.fixture(scope="module")
def program():
    return ps.trace(matmul, *SHAPES)


@pytest.fixture(scope="module")
def schedule(program):
    return program.auto(device=ps.Device(architecture=90, multiprocessors=132))


def test_steps_replay_to_the_same_source_and_device(schedule):
    again = ps.trace(matmul, *SHAPES).replay(schedule.steps.to_json())
    assert again.compile().source == schedule.compile().source
    assert (again, again.steps, again.device.architecture) == (schedule, schedule.steps, 90)


def test_the_first_format_still_loads(program):
    by_hand = program.schedule(device=ps.Device(architecture=90, multiprocessors=132, tensor_cores="mma"))
    assert program.replay(VERSION_1) == by_hand.tile(i=8, j=8).stage("C", scope="register", at="j.point")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_with_a_bom_and_crlf_loads_alike(program, encoding, tmp_path):
    path = tmp_path / "steps.json"
    path.write_text(VERSION_1, encoding=encoding, newline="\r\n")
    assert program.replay(path.read_bytes()) == program.replay("\ufeff" + VERSION_1) == program.replay(VERSION_1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "not valid JSON"),
        (lambda text: b"\xff\xfe\xfd", "not valid JSON"),
        (lambda text: "[]", "not a file of saved steps"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2, newer than 1"),
        (lambda text: text.replace('"version": 1', '"version": "1"'), "no valid version"),
        (lambda text: text.replace('"steps": [', '"stops": ['), "unknown field 'stops'"),
        (lambda text: text.replace('"args": ["C"], ', ""), "saved step 2: the field 'args' is missing"),
        (lambda text: text.replace('"warp_size": 32', '"warp_size": -1'), "warp_size"),
        (lambda text: text.replace('"tile"', '"melt"'), "no step 'melt'"),
        (lambda text: text.replace('"i": 8', '"i": "8"'), "tile size"),
        (lambda text: text.replace('"at"', '"by"'), "unexpected keyword"),
    ],
)
def test_a_damaged_or_newer_file_says_what_is_wrong(program, change, message):
    with pytest.raises(ps.ArgumentError, match=message):
        program.replay(change(VERSION_1))


def test_replayed_steps_are_verified_again():
    saved = ps.trace(add_rows, "f32[M,N]", "f32[M,N]").schedule().reorder("j", "i").steps.to_json()
    with pytest.raises(ps.IllegalSchedule, match="reverses a dependence"):
        ps.trace(diagonal, "f32[M,N]").replay(saved)


def test_a_pass_of_ones_own_is_recorded_as_its_tree_and_checked():
    def backwards(tree):
        return str(tree).replace("[(j)]", "[(-j)]").replace("[(i)]", "[(-i)]")

    program = ps.trace(add_rows, "f32[M,N]", "f32[M,N]")
    schedule = program.schedule().apply(backwards)
    assert [row["name"] for row in json.loads(schedule.steps.to_json())["steps"]] == ["adopt"]
    assert program.replay(schedule.steps.to_json()) == schedule != program.schedule()
    assert ps.trace(diagonal, "f32[M,N]").schedule().why_not(backwards).array == "A"


def test_programs_and_schedules_pickle_hash_and_compare(program, schedule):
    for value in program, schedule:
        copy = pickle.loads(pickle.dumps(value))
        assert (copy, hash(copy)) == (value, hash(value))
    assert pickle.loads(pickle.dumps(schedule)).compile().source == schedule.compile().source
    assert len({program, ps.trace(matmul, *SHAPES), ps.trace(matmul, "f32[4,K]", "f32[K,N]", "f32[4,N]")}) == 2
    assert ps.trace(lambda x: x + 1, "f32[4]") != ps.trace(lambda x: x + 2, "f32[4]")


def test_the_source_is_the_same_under_any_hash_seed(schedule, pytestconfig):
    script = (
        "import polysched as ps, tests.support.programs as p\n"
        f"print(ps.trace(p.matmul, *{SHAPES}).auto(target='sim').compile('sim').source, end='')"
    )
    for seed in "1", "2":
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        found = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=pytestconfig.rootpath)
        assert found.decode() == schedule.compile().source


def test_several_threads_compile_at_once():
    def source(case):
        return ps.trace(*case).auto().compile().source

    cases = [(matmul, *SHAPES), (diagonal, "f32[M,N]"), (smooth, "f32[N]", "f32[N]")] * 2
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(source, cases)) == list(map(source, cases))
