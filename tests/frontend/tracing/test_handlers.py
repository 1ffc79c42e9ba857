"""The table of handlers loads its modules on demand. Each scenario runs in a new process."""

import math
import pkgutil
import sys
from importlib import import_module

import numpy as np
import pytest

import polysched as ps
from tests.support.processes import run_alone


def loaded():
    return {name.rpartition(".")[2] for name in sys.modules if name.startswith("polysched.frontend.")}


def trace_more_and_more():
    ps.trace(lambda x, bias: np.tanh(x + bias) * 2, "f32[M,N]", "f32[N]")
    assert "ufuncs" in loaded()
    assert not loaded() & {"einsum", "joining", "loop_tracing", "numerical", "positions", "reducing", "shaping"}
    assert not loaded() & {"conditions", "int_arithmetic", "scalar_functions", "scalar_phis", "union_splitting"}
    ps.trace(lambda x: x.sum(1) / x.shape[1], "f32[M,N]")
    assert "reducing" in loaded()
    assert not loaded() & {"einsum", "joining", "loop_tracing", "numerical", "positions"}


def test_a_trace_loads_only_the_handlers_that_it_needs():
    run_alone(trace_more_and_more)


def call_a_builtin_with_no_handler():
    ps.trace(lambda x: abs(x), "f32[N]")
    assert not loaded() & {"composites", "creation", "einsum", "indexing", "joining", "numerical", "positions"}


def test_a_builtin_does_not_load_the_rest_of_numpy():
    run_alone(call_a_builtin_with_no_handler)


def miss_and_then_import_everything():
    from polysched import frontend
    from polysched.frontend.tracing.handlers import HANDLERS, handler_of

    assert handler_of(np.sort) is None
    found = dict(HANDLERS)
    for module in pkgutil.walk_packages(frontend.__path__, "polysched.frontend."):
        import_module(module.name)
    assert np.cov in found and found == HANDLERS


def test_a_miss_finds_every_module_of_handlers():
    run_alone(miss_and_then_import_everything)


FIRST_USES = {
    "attribute": lambda x: x.T,
    "index trick": lambda x: np.c_[x, x],
    "constant arguments": lambda x: np.indices((2, 2)),
    "built-in": lambda x: max(x[0, 0], x[1, 1]),
    "math": lambda x: math.exp(x[0, 0]),
    "scalar type": lambda x: np.float64(x[0, 0]),
    "generalised ufunc": lambda x: x @ x,
}


def compare_first_use(name):
    from tests.support.tracing import check, sample

    check(FIRST_USES[name], sample(3, 3))


@pytest.mark.parametrize("name", FIRST_USES)
def test_each_way_into_the_table_loads_its_handler(name):
    run_alone(compare_first_use, name)
