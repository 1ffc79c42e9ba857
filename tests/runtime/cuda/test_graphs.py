"""Long host loops as CUDA graphs."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import polysched as ps
from polysched import module
from polysched.runtime import call_plan
from polysched.runtime.cuda import graphs

STEPS = 20


def stir(x, scale, steps):
    """Each step reads what other blocks wrote in the step before, so its launches have an order."""
    for t in range(steps):
        x[:] = x[::-1] * scale + t
    return x * scale


def compiled(dtype="f32"):
    schedule = ps.trace(stir, f"{dtype}[N]", 1.0, "T").schedule(device=ps.Device())
    return schedule.map_elementwise(block=256, thread=256, step=1).compile(target="cuda")


def numbers(count=40, dtype=np.float32):
    return (np.arange(count) % 11 + 1).astype(dtype)


@pytest.fixture
def replayed(monkeypatch):
    """For each call, whether it ran as a graph."""
    outcomes, launch = [], graphs.Graphs.launch
    monkeypatch.setattr(graphs.Graphs, "launch", lambda *call: outcomes.append(launch(*call)) or outcomes[-1])
    return outcomes


def test_a_repeated_call_is_a_graph_and_follows_its_arguments(gpuarray, replayed):
    stirred = compiled()
    expected, arrays = [numbers(), -numbers()], [gpuarray.to_gpu(numbers()), gpuarray.to_gpu(-numbers())]
    calls = [(0, 1.0, STEPS), (1, 1.0, STEPS), (0, -1.0, STEPS), (0, 1.0, STEPS + 1)]
    for which, scale, steps in calls * 3:
        result = stirred(arrays[which], scale, steps).get()
        np.testing.assert_array_equal(result, stir(expected[which], scale, steps))
        np.testing.assert_array_equal([x.get() for x in arrays], expected)
    assert not any(replayed[:4]) and all(replayed[-4:])


def test_a_result_that_is_still_held_is_not_overwritten(gpuarray):
    stirred, x, expected = compiled(), gpuarray.to_gpu(numbers()), numbers()
    results = [stirred(x, 1.0, STEPS).get() for _ in range(3)] + [stirred(x, 1.0, STEPS) for _ in range(3)]
    for result in results:
        np.testing.assert_array_equal(
            result if type(result) is np.ndarray else result.get(), stir(expected, 1.0, STEPS)
        )


def test_scalars_are_told_apart_by_their_bits(gpuarray):
    stirred, x = compiled(), gpuarray.to_gpu(numbers())
    for scale in 0.0, 0.0, 0.0, -0.0:
        assert (np.signbit(stirred(x, scale, STEPS).get()) == np.signbit(scale)).all()


def test_threads_with_numpy_arrays_share_the_graphs(pycuda, replayed):
    stirred = compiled("f16")
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda n: stirred(numbers(dtype="f2") + n, -1.0, STEPS), range(9)))
    results += [stirred(numbers(dtype="f2") + n, -1.0, STEPS) for n in range(9, 40)]
    for n, result in enumerate(results):
        np.testing.assert_array_equal(result, stir(numbers(dtype="f2") + n, -1.0, STEPS))
    assert any(replayed)


def test_a_few_launches_need_no_graph(gpuarray, replayed):
    stirred, x = compiled(), gpuarray.to_gpu(numbers())
    for _ in range(4):
        stirred(x, 1.0, 2)
    assert replayed == [False] * 4


def test_a_call_is_planned_once(gpuarray, monkeypatch):
    made = []
    monkeypatch.setattr(module, "CallPlan", lambda *call: made.append(call_plan.CallPlan(*call)) or made[-1])
    stirred = compiled()
    for scale in 1.0, 2.0, 0.5:
        stirred(gpuarray.to_gpu(numbers()), scale, STEPS)
    assert len(made) == 1 and len(made[0].launches) > STEPS


def alive(mock):
    assert mock["graphs"] == 0
    return mock["executable graphs"]


def repeat(stirred, x, steps=STEPS, times=4):
    for _ in range(times):
        stirred(x, 1.0, steps)


def test_the_host_makes_one_launch(gpuarray, mock):
    stirred, x = compiled(), gpuarray.to_gpu(numbers())
    repeat(stirred, x)
    before = mock["cuLaunchKernel"], mock["cuGraphLaunch"] + 5, mock["loads"], alive(mock)
    repeat(stirred, x, times=5)
    assert (mock["cuLaunchKernel"], mock["cuGraphLaunch"], mock["loads"], alive(mock)) == before


def test_a_scalar_that_always_changes_builds_nothing(gpuarray, mock):
    stirred, x = compiled(), gpuarray.to_gpu(numbers())
    for n in range(5):
        stirred(x, 1 / (n + 1), STEPS)
    assert alive(mock) == 0


def test_graphs_go_with_their_module_and_on_request(gpuarray, mock):
    first, second, x = compiled(), compiled(), gpuarray.to_gpu(numbers())
    repeat(first, x)
    assert alive(mock) == 1
    del first
    gc.collect()
    repeat(second, x)
    assert alive(mock) == 1
    ps.release_memory()
    assert alive(mock) == 0


def test_the_nodes_that_are_kept_have_a_limit(gpuarray, mock, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_NODES", 5 * STEPS)
    stirred, x, expected = compiled(), gpuarray.to_gpu(numbers()), numbers()
    for steps in STEPS, STEPS + 1, STEPS + 2, 3 * STEPS, STEPS:
        repeat(stirred, x, steps)
        for _ in range(4):
            stir(expected, 1.0, steps)
        assert 1 <= alive(mock) <= 2
    np.testing.assert_array_equal(x.get(), expected)


def test_a_graph_that_cannot_be_made_is_an_error_before_any_write(gpuarray, mock):
    stirred, x, expected = compiled(), gpuarray.to_gpu(numbers()), numbers()
    mock.set("cuGraphInstantiateWithFlags", 2)
    stirred(x, 1.0, STEPS)
    stir(expected, 1.0, STEPS)
    with pytest.raises(ps.ToolError, match="cuGraphInstantiate gave CUDA_ERROR_OUT_OF_MEMORY"):
        stirred(x, 1.0, STEPS)
    np.testing.assert_array_equal(x.get(), expected)
    assert alive(mock) == 0
    mock.restore()
    np.testing.assert_array_equal(stirred(x, 1.0, STEPS).get(), stir(expected, 1.0, STEPS))
