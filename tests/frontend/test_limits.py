"""The stated limits: what is at one is traced, and what is past it is refused before any scheduling."""

from pathlib import Path

import numpy as np
import pytest

import polysched as ps
from polysched.frontend.limits import LIMITS
from polysched.frontend.tracing import recorder as record
from tests.support.stencils import defined
from tests.support.tracing import agrees, sample, state_of


def nest(depth):
    loops = "".join(f"{' ' * n} for i{n} in range(2):\n" for n in range(depth))
    subscripts = " + ".join(f"{2**n} * i{n}" for n in range(2))
    return defined(f"def f(x):\n{loops}{' ' * depth} x[{subscripts}] = 1\n")


def test_axes():
    assert len(ps.trace(np.negative, np.ones((1,) * 16)).schedule().loops()) <= 16
    for given in np.ones((1,) * 17), f"f32[{'2,' * 17}]":
        with pytest.raises(ps.Unsupported, match=r"17 axes in an array is not supported. The limit is 16"):
            ps.trace(np.negative, given)

    with pytest.raises(ps.Unsupported, match=r"test_limits.py:\d+: a program with 17 axes"):
        ps.trace(lambda x: x[(None,) * 16] + 1, "f32[4]")


def test_nested_loops_are_not_unrolled_to_fit():
    assert len(ps.trace(nest(16), "f32[4]").schedule().loops()) == 16
    with pytest.raises(ps.Unsupported, match=":18: a program with 17 nested loops"):
        ps.trace(nest(19), "f32[4]")
    iterators = [f"i{n}" for n in range(17)]
    domain = f"{{ S[{', '.join(iterators)}] : 0 <= {', '.join(iterators)} < 2 }}"
    with pytest.raises(ps.Unsupported, match="17 nested loops"):
        ps.Program.from_isl([(domain, "x[i0] = 1")], {"x": "f32[2]"})


def test_statements():
    def many(x):
        for _ in [0.5] * 667:
            x += 1
            x *= 2
            x -= 3

    with pytest.raises(ps.Unsupported, match="2001 statements"):
        ps.trace(many, "f32[4]")
    with pytest.raises(ps.Unsupported, match="2001 statements"):
        ps.Program.from_isl([(f"{{ S{n}[] }}", "x[0] = 1") for n in range(10_000)], {"x": "f32[2]"})


def test_repeated_layers_count_once(monkeypatch):
    def network(x, weights):
        for w in weights:
            x = np.tanh(x @ w)
        return x

    monkeypatch.setitem(LIMITS, "statements", 20)
    monkeypatch.setitem(LIMITS, "statements in all", 60)
    assert len(ps.trace(network, "f32[4,4]", ["f32[4,4]"] * 20).statements()) == 60
    with pytest.raises(ps.Unsupported, match="63 statements in all"):
        ps.trace(network, "f32[4,4]", ["f32[4,4]"] * 21)


def test_the_manual_states_them():
    text = (Path(__file__).parents[2] / "docs" / "input.md").read_text().lower()
    assert [what for what, most in LIMITS.items() if f"| {most:,} | {what}" not in text] == []


@pytest.mark.parametrize(
    "body",
    [
        "return [a for a in range(999) for b in range(999) for c in range(999)]",
        "for a in [1] * 999:\n  for b in [1] * 999:\n   for c in [1] * 999: x += a",
        "\n ".join(f"if x[0] > {n}:\n  if x[1] > {n}: return x" for n in range(40)) + "\n return x",
    ],
    ids=["constants", "operations", "branches"],
)
def test_work_that_multiplies_is_cut_short(body, monkeypatch):
    monkeypatch.setattr(record, "MAX_OPERATIONS", 2000)
    with pytest.raises(ps.Unsupported, match="more than 2000 operations"):
        ps.trace(defined(f"def f(x):\n {body}\n"), "f32[4]")


def test_a_deep_nest_reports_its_own_fault_and_not_the_work():
    loops = "".join(f"{' ' * n} for i{n} in range(2):\n" for n in range(15))
    with pytest.raises(ps.Unsupported, match="a call of print"):
        ps.trace(defined(f"def f(x):\n{loops}{' ' * 15} print(x)\n"), "f32[4]")


def test_a_long_chain_of_paddings_keeps_short_subscripts():
    function = defined("def f(x):\n return " + "np.pad(" * 30 + "x" + ", 1, 'edge')" * 30)
    agrees(state_of(function, "f32[N]"), function, sample(3))
