"""The PolyBench kernels trace to programs that compute what they do, at fixed and at symbolic sizes."""

import pytest

from benchmarks.polybench import PROBLEMS
from polysched.frontend.trace import trace
from tests.support.tracing import agrees, all_symbolic


@pytest.mark.parametrize("name", PROBLEMS)
def test_kernel(name):
    problem = PROBLEMS[name]
    sizes = {size: 4 + extent % 3 for size, extent in problem.small.items()}
    args = tuple(problem.inputs(sizes, "f64"))
    specs = tuple(s if isinstance(s, str) else a for s, a in zip(problem.specification("f64"), args, strict=True))
    symbolic = all_symbolic(problem.function, args)
    for given, symbols in (args, frozenset()), (specs, frozenset()), (args, symbolic):
        traced = trace(problem.function, given, {}, symbolic=symbols)
        assert not traced.notes
        agrees(traced.state, problem.function, *args)
