"""Jitted functions and tuning on a Dask cluster of two worker processes, which listens on this machine only."""

import linecache
import math
import os
import pickle
import sys
from types import ModuleType

import cloudpickle
import dask.array as da
import numpy as np
import pytest
from dask.distributed import Client, LocalCluster

import polysched as ps

X = np.random.default_rng(0).uniform(-1, 1, (48, 64)).astype(np.float32)


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster, Client(cluster) as client:
        assert os.getpid() not in client.run(os.getpid).values()
        yield client


def test_map_blocks(client):
    slope = 0.25

    @ps.jit(target="sim")
    def leaky(x):
        return np.where(x > 0, x, slope * x)

    mapped = da.from_array(X, chunks=(24, 32)).map_blocks(leaky)
    np.testing.assert_array_equal(client.compute(mapped).result(120), np.where(X > 0, X, slope * X), strict=True)


def test_map_overlap_with_the_derived_depth(client):
    def blur(x):
        y = x.copy()
        y[2:-2, 1:] = x[:-4, 1:] + x[4:, :-1]
        return y

    depth = ps.trace(blur, "f32[M,N]").halo()
    blocks = da.from_array(X, chunks=(24, 32))
    mapped = blocks.map_overlap(ps.jit(blur, target="sim"), depth=depth, boundary="none", meta=X[:0, :0])
    np.testing.assert_array_equal(client.compute(mapped).result(120), blur(X), strict=True)


def test_workers_build_the_candidates_and_find_the_record(client):
    def square(x):
        return x * x

    x = X.ravel()[:1024].copy()
    best = ps.tune(square, x, target="sim", budget=math.inf, executor=client.get_executor(), progress=False)
    assert "3 timed" in best.notes[-1]
    built = client.run(lambda dask_worker: [entry[0] for entry in dask_worker.state.log])
    assert any(str(key).startswith("build") for keys in built.values() for key in keys)
    jitted = ps.jit(square, target="sim")
    assert client.submit(lambda f, x: f.schedule(x.copy()).notes, jitted, x).result(120) == best.notes


CELL = """
def twice(value):
    return 2 * value

@ps.jit(target="sim")
def running_sum(x):
    y = np.empty_like(x)
    for i in range(x.shape[0]):
        total = np.float32(0)
        for j in range(x.shape[1]):
            total += twice(x[i, j]) if x[i, j] > 0 else 0
            y[i, j] = total
    return y

def rectified(value):
    return value if value > 0 else 0

class Layer:
    def __init__(self, parts):
        self.parts = parts

    def __call__(self, x):
        y = np.empty_like(x)
        for i, j in np.ndindex(x.shape):
            y[i, j] = self.parts["activation"](x[i, j])
        return y
"""


@pytest.fixture
def notebook(monkeypatch):
    """`__main__` with a cell that has run, and whose source is in no file."""
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(CELL), None, CELL.splitlines(keepends=True), "<cell 1>"))
    vars(main).update(ps=ps, np=np)
    exec(compile(CELL, "<cell 1>", "exec"), vars(main))
    return main


def test_a_function_of_a_notebook_takes_its_source_along(client, notebook):
    expected = np.cumsum(2 * np.maximum(X, 0), axis=1)
    np.testing.assert_allclose(client.submit(notebook.running_sum, X).result(120), expected, rtol=1e-5)
    assert pickle.loads(pickle.dumps(notebook.running_sum)).__name__ == "running_sum"


def test_sources_are_found_through_objects_and_containers(client, notebook):
    layer = ps.jit(notebook.Layer({"activation": notebook.rectified}), target="sim")
    np.testing.assert_array_equal(client.submit(layer, X).result(120), np.maximum(X, 0))


def test_copies_in_one_process_share_a_module_only_while_they_compute_the_same():
    def scaled(factor):
        return cloudpickle.loads(cloudpickle.dumps(ps.jit(lambda x: x * factor, target="sim")))

    assert scaled(2).module(X) is scaled(2).module(X)
    assert scaled(3).module(X).source != scaled(2).module(X).source


def test_an_array_at_an_odd_address_is_read_and_written():
    def add(x, y):
        y += x

    odd = np.frombuffer(bytearray(b"\0" + X.tobytes()), np.float32, offset=1).reshape(X.shape)
    jitted, y = ps.jit(add, target="sim"), X.copy()
    jitted(odd, y=y)
    np.testing.assert_array_equal(y, 2 * X)
    jitted(y, odd)
    np.testing.assert_array_equal(odd, 3 * X)
