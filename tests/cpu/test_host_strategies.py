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


def draw(*shapes):
    random = np.random.default_rng(0)
    return [random.uniform(0.5, 1, shape) if isinstance(shape, tuple) else shape for shape in shapes]


# A function, its arguments, and steps that it must get.
CASES = {
    "register tiles": (matmul, draw((67, 197), (197, 131)), {"tile", "reorder", "bind"}),
    "rows": (array_programs.softmax, draw((301, 259)), {"fuse", "reduce", "bind"}),
    "columns": (array_programs.column_sum, draw((1031, 257)), {"reorder", "split_reduction", "bind"}),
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


@pytest.mark.parametrize(("name", "sizes"), [("ludcmp", {"N": 331}), ("fdtd_2d", {"T": 9, "M": 263, "N": 271})])
def test_sweeps_with_a_single_row_among_them_run_in_diagonals_of_tiles(name, sizes):
    found, expected = (PROBLEMS[name].inputs(sizes, "f64") for _ in range(2))
    jitted = ps.jit(PROBLEMS[name].function, target="cpu")
    assert {"adopt", "tile", "skew", "bind"} <= {step.name for step in jitted.schedule(*found).steps}
    jitted(*found)
    getattr(by_numpy, name)(*expected)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 0, 1e-12)


def test_without_reassociate_a_sum_keeps_its_order():
    x = np.random.default_rng(0).standard_normal(70_001).astype(np.float32)
    assert ps.jit(total, target="cpu", reassociate=False)(x) == np.cumsum(x)[-1] != ps.jit(total, target="cpu")(x)


def test_only_the_target_cpu_takes_these_strategies():
    program = ps.trace(matmul, "f32[M,K]", "f32[K,N]")
    assert program.auto(device=ps.Device()) == program.auto(target="sim") != program.auto(target="cpu")
