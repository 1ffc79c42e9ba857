"""All of PolyBench under `auto()`, at ragged sizes, against the same functions run as plain Python."""

import pytest

import polysched as ps
from benchmarks.loop_nests import check
from benchmarks.polybench import PROBLEMS


@pytest.fixture(params=PROBLEMS)
def problem(request):
    return PROBLEMS[request.param]


def test_fixed_sizes_in_float32(problem):
    module = ps.trace(problem.function, *problem.inputs(problem.small)).auto(target="sim").compile(target="sim")
    moved = []
    check(problem, lambda *arguments: moved.append(module.traffic(*arguments).global_bytes))
    assert moved[0] >= problem.floor(problem.small).bytes


def test_symbolic_sizes_in_float64(problem):
    module = ps.trace(problem.function, *problem.specification("f64")).auto(target="sim").compile(target="sim")
    check(problem, module, "f64")
    check(problem, module, "f64", {name: n if name == "T" else 3 for name, n in problem.small.items()})
    pytest.importorskip("cuda.bindings.nvrtc")
    assert all(kernel.registers > 0 for kernel in module.resources())


def test_the_check_notices_a_kernel_that_does_nothing(problem):
    with pytest.raises(AssertionError, match=problem.name):
        check(problem, lambda *arguments: None)
