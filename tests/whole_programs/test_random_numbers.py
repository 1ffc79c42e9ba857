"""Random loops over Python's and NumPy's numbers give exactly Python's values, at one size after another."""

import pytest

import polysched as ps
from polysched.testing import interpret
from tests.support.numbers import gives_pythons_answer, random_calls, random_function, traced_three_ways


@pytest.mark.parametrize("mixed", [False, True])
def test_traces_give_pythons_values(mixed):
    answers = 0
    for seed in range(40):
        function, text = random_function(seed, mixed)
        print(text)
        for way, arguments in enumerate(random_calls(seed, mixed)):

            def traced(*given, function=function, way=way):
                return interpret(traced_three_ways(function, given, [way % 3])[0], *given)

            answers += gives_pythons_answer(traced, function, *arguments)
    assert answers > 100


@pytest.mark.parametrize(("seed", "mixed"), [(41, False), (42, True)])
def test_jit_gives_pythons_values(seed, mixed, target):
    function, text = random_function(seed, mixed)
    print(text)
    jitted = ps.jit(function, target=target, reassociate=False)
    assert sum(gives_pythons_answer(jitted, function, *call) for call in random_calls(seed, mixed)) >= 2
