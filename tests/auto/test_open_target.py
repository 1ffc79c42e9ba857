"""`auto` with no target leaves the choice between the GPU's schedule and the host's to `compile`."""

import pickle

import numpy as np
import pytest

import polysched as ps
from polysched.testing import assert_agrees
from tests.support.machines import printed_by


def softmax(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


@pytest.fixture(scope="module")
def program():
    return ps.trace(softmax, "f32[M,N]")


@pytest.mark.parametrize("numerics", [{}, {"fastmath": True}, {"reassociate": False}])
def test_each_target_gets_its_own_schedule(program, numerics):
    either = program.auto(**numerics)
    for target in "cpu", "cuda":
        assert either.compile(target).source == program.auto(target, **numerics).compile(target).source
    x = np.random.default_rng(0).random((7, 131), np.float32)
    np.testing.assert_allclose(either.compile("cpu")(x), softmax(x.astype(np.float64)), rtol=1e-5)


def test_with_no_gpu_the_defaults_give_the_hosts_schedule(tmp_path):
    script = """
import polysched as ps
program = ps.trace(lambda x: x.sum(axis=1), "f32[M,N]")
print(program.auto().compile().source == program.auto("cpu").compile("cpu").source)
print("__global__" in program.auto().compile(target="cuda").source)
"""
    assert printed_by(script, tmp_path, CUDA_VISIBLE_DEVICES="") == ["True", "True"]


def test_a_pickle_keeps_the_choice_and_saved_steps_make_it(program):
    either, on_host = program.auto(), program.auto("cpu").compile("cpu").source
    assert pickle.loads(pickle.dumps(either)).compile("cpu").source == on_host
    saved = program.replay(either.steps.to_json())
    assert saved.compile("cpu").source == program.auto("cuda").compile("cpu").source != on_host


def test_a_device_asks_for_the_gpus_schedule(program):
    assert program.auto(device=ps.Device()).compile("cpu").source == program.auto("sim").compile("cpu").source


def test_a_module_for_the_host_exports_and_counts_the_gpus_schedule(program, tmp_path):
    on_host, on_gpu = program.auto().compile("cpu"), program.auto().compile("sim")
    x = np.ones((7, 131), np.float32)
    assert on_host.traffic(x) == on_gpu.traffic(x)
    exported = []
    for name, module in ("host", pickle.loads(pickle.dumps(on_host))), ("gpu", on_gpu):
        module.export(tmp_path / name)
        exported.append({path.name: path.read_text() for path in (tmp_path / name).iterdir()})
    assert exported[0] == exported[1]


def test_a_sweep_on_the_host_meets_the_edges_of_the_hosts_tiles(program):
    swept = assert_agrees(program.auto(), softmax, target="cpu")
    assert swept == assert_agrees(program.auto("cpu"), softmax, target="cpu")
