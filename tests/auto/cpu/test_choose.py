"""`auto(target="cpu")`: each strategy at sizes where it is taken, against NumPy."""

import numpy as np
import pytest

import polysched as ps
from benchmarks import array_programs, time_programs
from benchmarks.cpu import by_numpy
from benchmarks.loop_nests import check
from benchmarks.polybench import PROBLEMS


@pytest.mark.parametrize("name", PROBLEMS)
def test_polybench(name):
    """Symbolic extents count as large, so these are the schedules with tiles and threads."""
    problem = PROBLEMS[name]
    module = ps.trace(problem.function, *problem.specification("f64")).auto(target="cpu").compile(target="cpu")
    assert "__global__" not in module.source
    check(problem, module, "f64")
    check(problem, module, "f64", {size: n if size == "T" else 3 for size, n in problem.small.items()})


def matmul(a, b):
    return a @ b


def total(x):
    return x.sum()


def logistic(x, y, w):
    return x.T @ (1 / (1 + np.exp(-(x @ w))) - y)


def gradient(x, y, w):
    g = np.zeros_like(w)
    for i in range(len(x)):
        z = 0.0
        for j in range(len(w)):
            z += x[i, j] * w[j]
        for j in range(len(w)):
            g[j] += (z - y[i]) * x[i, j]
    return g


def centres(sums, x, labels):
    for i in range(len(x)):
        for k in range(x.shape[1]):
            sums[labels[i], k] += x[i, k]


def substitute(b, lower):
    for r in range(len(b)):
        for i in range(len(lower)):
            for k in range(i):
                b[r, i] -= lower[i, k] * b[r, k] / 256
            b[r, i] /= lower[i, i]


def draw(*shapes):
    random = np.random.default_rng(0)
    return [random.uniform(0.5, 1, shape) if isinstance(shape, tuple) else shape for shape in shapes]


# A function, its arguments, and steps that it must get.
CASES = {
    "register tiles": (matmul, draw((67, 197), (197, 131)), {"tile", "reorder", "bind"}),
    "rows": (array_programs.softmax, draw((301, 259)), {"fuse", "reduce", "bind"}),
    "columns": (array_programs.column_sum, draw((1031, 257)), {"reorder", "split_reduction", "bind"}),
    "jammed rows": (array_programs.column_sum, draw((1031, 1027)), {"split_reduction", "split_tail", "unroll"}),
    "one pass": (logistic, draw((2053, 131), (2053,), (131,)), {"move", "fuse", "split_reduction", "bind"}),
    "outer sums": (gradient, draw((2053, 131), (2053,), (131,)), {"split_reduction", "bind"}),
    "bins": (centres, [*draw((5, 7), (50_021, 7)), np.arange(50_021) ** 2 % 9 - 4], {"split_reduction", "bind"}),
    "right sides": (substitute, draw((67, 79), (79, 79)), {"split", "reorder", "bind", "reduce"}),
    "chunks": (total, draw((70_001,)), {"split_reduction", "reduce", "bind"}),
    "turned": (array_programs.transpose_add, draw((131, 257), (257, 131)), {"tile", "bind"}),
    "time tiles": (time_programs.jacobi2d, draw((331, 317), (331, 317), 18), {"shift", "skew", "tile", "bind"}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_strategy_is_right_on_the_host_and_in_the_simulator(name):
    function, inputs, steps = CASES[name]
    program = ps.trace(function, *inputs)
    schedule = program.auto(target="cpu")
    assert steps <= {step.name for step in schedule.steps}
    module = schedule.compile(target="cpu")
    assert program.replay(schedule.steps.to_json()).compile(target="cpu").source == module.source
    outcomes = []
    for run in function, module, schedule.compile(target="sim"):
        arguments = [np.copy(x) if isinstance(x, np.ndarray) else x for x in inputs]
        result = run(*arguments)
        outcomes.append(arguments[0] if result is None else result)
    for found in outcomes[1:]:
        np.testing.assert_allclose(found, outcomes[0], 1e-12, equal_nan=False)


@pytest.mark.parametrize(("name", "sizes"), [("fdtd_2d", {"T": 9, "M": 263, "N": 271}), ("cholesky", {"N": 131})])
def test_nests_of_unlike_parts_run_in_diagonals_of_tiles(name, sizes):
    found, expected = (PROBLEMS[name].inputs(sizes, "f64") for _ in range(2))
    jitted = ps.jit(PROBLEMS[name].function, target="cpu")
    assert {"adopt", "tile", "skew", "bind"} <= {step.name for step in jitted.schedule(*found).steps}
    jitted(*found)
    getattr(by_numpy, name)(*expected)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 0, 1e-12)


def test_without_reassociate_a_sum_keeps_its_order():
    x = np.random.default_rng(0).standard_normal(70_001).astype(np.float32)

    def in_turn(x):
        return sum(x)

    assert ps.jit(in_turn, target="cpu", reassociate=False)(x) == np.cumsum(x)[-1] != ps.jit(in_turn, target="cpu")(x)


def test_without_reassociate_an_outer_sum_is_not_cut():
    schedule = ps.trace(gradient, "f32[M,N]", "f32[M]", "f32[N]").auto(target="cpu", reassociate=False)
    assert "split_reduction" not in {step.name for step in schedule.steps}


def test_partial_sums_stay_small_where_the_terms_are_computed_from_little():
    def density(samples, grid):
        return np.exp(-((samples[:, None] - grid) ** 2)).sum(axis=0)

    module = ps.trace(density, "f32[1000000]", "f32[10000]").auto(target="cpu").compile(target="cpu")
    assert sum(array.bytes for array in module.executable.arrays.values() if array.role == "temporary") < 32 << 20


def test_only_the_target_cpu_takes_these_strategies():
    program = ps.trace(matmul, "f32[M,K]", "f32[K,N]")
    assert program.auto(device=ps.Device()) == program.auto(target="sim") != program.auto(target="cpu")
