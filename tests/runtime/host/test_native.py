"""Trees as C++ with OpenMP: lanes, tiles and locals, and the threads that run them."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import polysched as ps
from benchmarks.array_programs import softmax
from benchmarks.polybench import PROBLEMS
from benchmarks.polybench.products import add_product


@pytest.fixture(scope="module")
def rows():
    return ps.trace(softmax, "f32[M,N]").auto(target="cpu").compile(target="cpu")


def scores(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_lanes_at_every_length(rows):
    assert "#pragma omp parallel for" in rows.source and "lanes[32]" in rows.source
    for length in 1, 31, 32, 33, 64, 101:
        x = scores(3, length)
        np.testing.assert_allclose(rows(x), softmax(x), 1e-5)
    x[1, -1] = np.nan
    assert np.isnan(rows(x)).all(axis=1).tolist() == [False, True, False]


def test_a_tile_in_registers_at_every_edge():
    schedule = ps.trace(add_product, "i32[M,N]", "i32[M,K]", "i32[K,N]").schedule().tile(i=4, j=16)
    module = schedule.reorder("k", "i.point", "j.point").bind({"i.tile": "block.x"}).compile(target="cpu")
    assert "C_tile[64]" in module.source
    random = np.random.default_rng(0)
    for m, n, k in (0, 5, 5), (4, 16, 0), (3, 15, 1), (4, 16, 7), (5, 17, 7), (13, 37, 3):
        c, a, b = (random.integers(1, 99, shape, np.int32) for shape in ((m, n), (m, k), (k, n)))
        expected = c + a @ b
        module(c, a, b)
        np.testing.assert_array_equal(c, expected)


def doubled_into_rows(a):
    for k in range(4):
        for i in range(4):
            for j in range(8):
                a[i, j] += 2 * a[k, j]


def test_a_tile_that_is_also_read_stays_in_memory():
    found, expected = np.arange(64).reshape(2, 4, 8) % 32
    ps.trace(doubled_into_rows, found).schedule().compile(target="cpu")(found)
    doubled_into_rows(expected)
    np.testing.assert_array_equal(found, expected)


def test_a_sum_over_a_whole_tile_is_no_tile_of_sums():
    x = np.arange(9 * 33, dtype=np.int32).reshape(9, 33)
    assert ps.jit(lambda x: x.sum(), target="cpu")(x) == x.sum()


def mirrored(x):
    row = np.empty(x.shape[1], x.dtype)
    for i in range(len(x)):
        row[:] = x[i]
        x[i] += row[::-1]


def test_each_iteration_has_its_own_temporary():
    module = ps.trace(mirrored, "f32[M,N]").schedule().privatize("row").bind(i="block.x").compile(target="cpu")
    assert "ps::Scratch<float> " in module.source and list(module.executable.arrays) == ["x"]
    module(x := scores(257, 1001))
    np.testing.assert_array_equal(x, scores(257, 1001) + scores(257, 1001)[:, ::-1])


def last_apart(x, y):
    for i in range(len(x)):
        for j in range(i + 1):
            s = 0
            for k in range(j + 1):
                s += x[i, k] * x[j, k]
            if j == i:
                y[i, i] = -s
            else:
                y[i, j] = s


@pytest.mark.parametrize("threads", [None, "i", "j"])
def test_a_temporary_reaches_a_statement_that_isl_moves_out_of_its_loop(threads):
    schedule = ps.trace(last_apart, "i64[N,N]", "i64[N,N]").schedule()
    module = (schedule.bind({threads: "block.x"}) if threads else schedule).compile(target="cpu")
    for n in 1, 2, 190:
        x, found, expected = (np.random.default_rng(seed).integers(1, 99, (n, n)) for seed in (0, 1, 1))
        module(x, found)
        last_apart(x, expected)
        np.testing.assert_array_equal(found, expected)


def test_accumulate_makes_a_reduction_of_a_substitution():
    lower, b, x = PROBLEMS["trisolv"].inputs({"N": 67}, "f64")
    schedule = ps.trace(PROBLEMS["trisolv"].function, lower, b, x).schedule()
    assert schedule.why_not("reduce", "j")
    for target in "cpu", "sim":
        x[:] = np.nan
        schedule.accumulate("j").reduce("j").compile(target=target)(lower, b, x)
        np.testing.assert_allclose(np.tril(lower) @ x, b, 0, 1e-14)


def with_itself(x):
    for i in range(len(x)):
        for j in range(len(x)):
            x[i] += x[j]


def test_accumulate_refuses_what_it_would_change():
    schedule = ps.trace(with_itself, "f32[N]").schedule()
    assert "another read of x may meet it" in str(schedule.why_not("accumulate", "j"))
    assert "not around all of one statement" in str(schedule.why_not("accumulate", "i"))
    assert "another element in each" in str(ps.trace(lambda x: -x, "f32[N]").schedule().why_not("accumulate", "out.0"))


def test_a_bad_index_is_reported():
    module = ps.trace(lambda x, at: x[at], "f32[5]", "i32[N]").auto(target="cpu").compile(target="cpu")
    at = np.full(10_000, 4, np.int32)
    assert (module(np.arange(5, dtype=np.float32), at) == 4).all()
    at[7777] = 5
    with pytest.raises(ps.DataError):
        module(np.arange(5, dtype=np.float32), at)


def test_a_schedule_for_a_gpu_runs_as_its_cuda_text():
    module = ps.trace(softmax, "f32[5,70]").auto(target="sim").compile(target="cpu")
    assert "__global__" in module.source
    np.testing.assert_allclose(module(scores(5, 70)), softmax(scores(5, 70)), 1e-5)


def test_a_pickled_module_runs_and_counts(rows):
    module, x = pickle.loads(pickle.dumps(rows)), scores(3, 40)
    np.testing.assert_array_equal(module(x), rows(x))
    assert "one C++ function for the host" in repr(module)
    assert module.traffic(x).bytes_by_array["out"] == x.nbytes


def test_the_bits_do_not_depend_on_the_number_of_threads(tmp_path):
    function = ps.jit(lambda x: (np.exp(x * 0.3 + 1) * x).sum(), target="cpu")
    module = function.module(x := scores(200_003))
    assert "#pragma omp parallel for" in module.source
    (tmp_path / "call").write_bytes(pickle.dumps((module, x)))
    code = "import pickle, sys; module, x = pickle.load(open(sys.argv[1], 'rb')); print(float(module(x)).hex())"
    for threads in "1", "5":
        command, environment = [sys.executable, "-c", code, tmp_path / "call"], {"OMP_NUM_THREADS": threads}
        printed = subprocess.check_output(command, env=os.environ | environment, text=True, timeout=120)
        assert float.fromhex(printed) == module(x)


def test_python_threads_share_a_module(rows):
    inputs = [scores(65, 300) * n for n in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(rows, inputs)), [rows(x) for x in inputs])


def slowly(x, steps):
    for _ in range(steps):
        for i in range(1, len(x)):
            x[i] = np.sin(x[i - 1]) + 1


def test_python_runs_during_a_call():
    """Only a thread that runs meanwhile can see the second element written, and the last not yet."""
    x, seen = np.zeros(2_000_000), False
    worker = threading.Thread(target=ps.jit(slowly, target="cpu").module(x, 1), args=(x, 1))
    worker.start()
    while worker.is_alive() and not seen:
        seen = x[1] != 0 and x[-1] == 0
    worker.join()
    assert seen


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads(rows):
    expected = rows(x := scores(65, 300))
    child = multiprocessing.get_context("fork").Process(target=lambda: np.testing.assert_array_equal(rows(x), expected))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
