"""Arrays in globals, cells, defaults and attributes: `jit` reads them at each call, and a program keeps them."""

import functools
import pickle

import numpy as np
import pytest

import polysched as ps
from polysched.testing import assert_agrees, interpret
from tests.support.outside import define
from tests.support.tracing import sample

close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5, strict=True)

SOURCES = """
from tests.support.tracing import sample

TABLE, SMALL = sample(20, 20), sample(3)
PARAMETERS = {"layers": [{"b": sample(20)}], "unread": sample(5)}

class Model:
    def __init__(self):
        self.weights, self.calls = sample(20, 20, seed=1), np.zeros(1, int)
    def __call__(self, x):
        self.calls += 1
        return x @ self.weights

def shifted(x, by=sample(20, seed=2)):
    return x + by

def make(cell):
    def everything(x, picks, model, scale=sample(20, seed=3)):
        y = shifted(model(x)) * cell * scale + PARAMETERS["layers"][0]["b"]
        for i in range(20):
            for j in range(20):
                y[i] += TABLE[i, j] * SMALL[j % 3] + TABLE[picks[i], j]
        return y
    return everything

CELL, model = sample(20, seed=4), Model()
everything = make(CELL)
"""
CHANGES = [
    "pass",
    "TABLE += 1; SMALL[0] = 5; CELL *= 2; model.weights[0] = 3; PARAMETERS['layers'][0]['b'][2] = 9",
    "TABLE, SMALL = TABLE * 2, -SMALL; model.weights = model.weights / 3; PARAMETERS['layers'] = [{'b': CELL + 1}]",
    "everything.__defaults__, shifted.__defaults__ = (CELL * 3,), (CELL - 1,); PARAMETERS['unread'] += 1",
    "everything.__closure__[0].cell_contents = CELL * 4",
]


def test_new_elements_and_new_arrays_need_no_new_program(target):
    ours, theirs = define(SOURCES), define(SOURCES)
    jitted, given = ps.jit(ours["everything"], target=target), (sample(20), np.arange(20)[::-1].copy())
    module = jitted.module(*given, ours["model"])
    for change in CHANGES:
        exec(change, ours), exec(change, theirs)
        close(jitted(*given, ours["model"]), theirs["everything"](*given, theirs["model"]), rtol=1e-4, atol=1e-3)
        assert jitted.module(*given, ours["model"]) is module
    assert ours["model"].calls == len(CHANGES)
    assert all(name in module.source for name in ("TABLE", "weights", "PARAMETERS_layers_0_b"))
    assert len(jitted.schedule(*given, ours["model"])._source.statements) < 10


def test_a_new_shape_dtype_or_layout_traces_again():
    table = sample(4, 4)
    jitted = ps.jit(lambda x: (table * x).sum(0), target="cpu")
    for table in sample(4, 4), sample(3, 4), sample(3, 4, dtype=float), sample(4, 3).T, sample(13)[1:].reshape(3, 4):
        close(jitted(sample(4)), (table * sample(4)).sum(0))


def test_a_jitted_method_reads_and_writes_its_own_object():
    class Cell:
        def __init__(self, seed):
            self.u, self.next = sample(300, seed=seed), sample(300)

        def step(self, rate):
            self.next[:] = self.u * rate
            self.u += 1

        jitted = ps.jit(step, target="cpu")

    pairs = [(Cell(seed), Cell(seed)) for seed in (1, 2)]
    for ours, theirs in pairs * 2:
        ours.jitted(0.5), theirs.step(0.5)
        for cell in ours, theirs:
            cell.u, cell.next = cell.next, cell.u
        close(ours.u, theirs.u), close(ours.next, theirs.next)


def test_the_module_of_a_jitted_function_reads_them_too_and_pickles_with_them():
    tables = {"odd": sample(41)[1::2], "gain": 2}
    module, x = ps.jit(lambda x: x * tables["odd"] * tables["gain"], target="cpu").module(sample(20)), sample(20)
    tables["odd"] = sample(41, seed=1)[1::2]
    close(module(x), x * tables["odd"] * 2)
    close(pickle.loads(pickle.dumps(module))(x), x * tables["odd"] * 2)
    tables["gain"] = 3
    with pytest.raises(ps.ArgumentError, match="tables has changed"):
        module(x)


def test_a_program_keeps_what_it_reads_and_writes_to_the_array_itself():
    large, small, counts = sample(300), sample(3), np.zeros(2, int)

    def function(x):
        counts[1] += 1
        return x * large + small[0], large[:2]

    program, x = ps.trace(function, "f32[300]"), sample(300, seed=1)
    schedule = program.auto("cpu")
    assert assert_agrees(schedule, function, target="cpu") and not counts.any()
    assert program == ps.trace(function, "f32[300]")
    expected, module = (x * large + small[0], large[:2].copy()), schedule.compile(target="cpu")
    large += 1
    assert program != ps.trace(function, "f32[300]")
    small += 1
    for callee in module, module, functools.partial(interpret, program), pickle.loads(pickle.dumps(module)):
        for found, wanted in zip(callee(x), expected, strict=True):
            close(found, wanted)
            found[...] = 0
    assert counts.tolist() == [0, 3]


def test_a_table_that_python_needs_is_a_constant_and_the_others_stay_data():
    edges, gains, large = sample(5), sample(5, seed=1), sample(400)

    def function(x):
        return x * np.sort(edges) * gains + np.sort(large)[::-1].cumsum()[:5] + np.sort(large)[np.argmax(x)]

    jitted, x = ps.jit(function, target="cpu"), sample(5)
    module = jitted.module(x)
    assert "holds the value of edges, large, because of a call of numpy.sort" in jitted.schedule(x).notes[0]
    gains += 1
    assert jitted.module(x) is module
    for changed in gains, edges, large:
        changed *= -1
        close(jitted(x), function(x))


def test_a_short_table_gives_static_sizes():
    shape, offsets, weights = np.array([2, 3]), np.array([0, 2]), sample(2)

    def function(x):
        total = np.zeros((shape[0], shape[1]), np.float32)
        for k in range(2):
            total += weights[k] * x[offsets[k] : offsets[k] + 3]
        return total

    jitted, x = ps.jit(function, target="cpu"), sample(6)
    for offsets[1] in 2, 3:
        close(jitted(x), function(x))
    assert [each.name for each in jitted.module(x).executable.signature.parameters] == ["x", "weights"]
    assert not jitted.module(x).executable.faults


def test_a_short_table_gives_static_subscripts_one_at_a_time_and_is_data_as_a_whole():
    moves, order = np.array([[0, 1], [-1, 0]]), np.array([2, 0, 1])

    def function(x):
        total = x[1, order]
        for down, right in moves:
            total += x[1 + down, 1 + right]
        return total

    state = ps.jit(function, target="cpu").schedule(x := sample(3, 3))._source
    assert [each.name for each in state.signature.parameters] == ["x", "order"]
    close(interpret(state, x), function(x))


def test_a_name_that_is_declared_global_or_nonlocal_may_be_updated_in_place():
    text = """
total, count = np.zeros(3), 0
def add(x):
    global total, count
    inner = x.copy()
    def double():
        nonlocal inner
        inner *= 2
    for _ in range(300):
        total += x
    double()
    return inner + count
def counts(x):
    global count
    count += 1
"""
    names, x = define(text), np.arange(3.0)
    close(ps.jit(names["add"], target="cpu")(x), 2 * x)
    close(names["total"], 300 * x)
    with pytest.raises(ps.Unsupported, match="assigning to `count`, which is global"):
        ps.trace(names["counts"], x)


def test_no_view_of_a_written_array_is_a_constant():
    state = sample(4)
    tail = state[1:]

    def function(x):
        state[:] += 1
        return x + np.sort(tail)

    with pytest.raises(ps.Unsupported, match="sort"):
        ps.jit(function, target="cpu")(sample(3))


def test_the_arrays_of_a_constant_argument_are_those_of_each_call():
    jitted, x = ps.jit(lambda x, scale: scale(x), target="cpu"), sample(300)
    first, second = sample(300), sample(300)
    close(jitted(x, functools.partial(np.multiply, first)), x * first)
    first += 1
    close(jitted(x, functools.partial(np.multiply, second)), x * second)


def test_what_tuning_finds_serves_the_function(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYSCHED_TUNING_DIR", str(tmp_path))
    table, x = np.arange(1.0, 5), sample(4)

    def first(x):
        return x * table

    def second(x):
        return x + table

    for function, tuned in (first, first), (second, ps.trace(second, x)):
        ps.tune(tuned, x, budget=0.01, target="cpu", progress=False)
        jitted = ps.jit(function, target="cpu")
        for table[0] in 1, 7:
            close(jitted(x), function(x))
        table[0] = 1
        assert "Tuned on cpu" in str(jitted.schedule(x).notes)


@pytest.mark.gpu
def test_an_array_on_the_gpu_is_used_where_it_lies(gpuarray):
    table, x = gpuarray.to_gpu(sample(8)), sample(8, seed=1)

    def function(x):
        table[0] += 1
        return x * table

    for callee in ps.jit(function, target="cuda"), ps.trace(function, x).auto().compile(target="cuda"):
        table = gpuarray.to_gpu(sample(8, seed=2))
        close(callee(x).get(), x * table.get())
        close(table.get()[0], sample(8, seed=2)[0] + 1)


def test_an_array_may_be_written_after_another_has_had_to_be_a_constant():
    edges, totals = np.array([3.0, 1, 2]), [np.zeros(3) for _ in range(4)]

    def function(x):
        x = x * np.sort(edges)
        totals[0][:] = x
        totals[1] += x
        np.add(x, 1, out=totals[2])
        totals[3].fill(7)

    def refused(x):
        print(x)
        totals[0][:] = x

    with pytest.raises(ps.Unsupported) as caught:
        ps.jit(refused, target="cpu")(np.ones(3))
    assert [each.construct for each in caught.value.obstacles] == ["a call of print"]
    ps.jit(function, target="cpu")(np.ones(3))
    assert np.array(totals).tolist() == [[1, 2, 3], [1, 2, 3], [2, 3, 4], [7, 7, 7]]
