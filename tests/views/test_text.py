import itertools
import random
import re
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

import polysched as ps
from polysched.isl_tree.import_tree import import_map
from polysched.model.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT64
from polysched.model.expressions import Apply, Checked, Element, IndexValue, Scalar, constant
from polysched.model.index import all_of, any_of, at_least, equal, index, less
from polysched.model.marks import Foreign, Kernel, Stage
from polysched.model.statements import Assign, Barrier, Opaque, Reference
from polysched.model.tree import Mark, nest
from polysched.testing.interpreter import instance_order
from polysched.views import text
from polysched.views.notation import body_text, condition_text, expression_text
from polysched.views.text import loop_text
from tests.support.trees import state_of

GRID = "[M, N] -> { S[i, j] : 0 <= i < M and 0 <= j < N }"
i = index("i")
x = Element(FLOAT32, "x", (i,))


def apply(operation, *operands):
    return Apply(operands[0].dtype, operation, operands)


def test_a_tiled_nest_shows_its_names_bounds_bindings_and_marks():
    state = import_map("{ S[i, j] -> [i // 16, i % 16, j] }", state_of(GRID, {"S": (0, 0)}))
    tile, point, j = state.loops.values()
    inner = [replace(point, name="i.point", binding="thread.x"), replace(j, vector=True, unroll=True)]
    staged = Mark(Stage("S", "shared"), Mark(Foreign("mine"), nest(inner, j.child)))
    tree = Mark(Kernel(), replace(tile, name="i.tile", binding="block.x", child=staged))
    assert loop_text(state.reordered(tree)).splitlines() == [
        "with Kernel():",
        "    for i.tile in range((M + 15) // 16):  # block.x",
        "        with Stage('S', 'shared'):",
        "            with mark('mine'):",
        "                for i.point in range(min(16, M - 16*i.tile)):  # thread.x",
        "                    for j in range(N):  # vector, unroll",
        "                        i = i.point + 16*i.tile",
        "                        S[i, j] = S[i, j]  # S",
    ]


def test_merged_descending_and_strided_loops():
    state = import_map(
        "{ S[i, j] -> [-i, j] }", state_of("[M] -> { S[i, j] : 0 <= i < M and 1 <= j < 9 and j % 3 = 1 }")
    )
    first, second = state.loops.values()
    merged = replace(first, name="f", dims=first.dims + second.dims, child=second.child)
    assert loop_text(state.reordered(merged)).splitlines() == [
        "for f.0, f.1 in product(reversed(range(M)), range(1, 9, 3)):  # f",
        "    S[f.0, f.1] = 1.0  # S",
    ]
    assert loop_text(state.reordered(replace(merged, name="a*b"))).endswith("  # a*b\n    S[a, b] = 1.0  # S")


def test_a_statement_that_skips_iterations_has_a_condition():
    state = import_map("{ A[i] -> [i, 0]; B[i] -> [i + 1, 1] }", state_of("[N] -> { A[0:N]; B[0:N] }"))
    assert loop_text(state).splitlines() == [
        "for c0 in range(N + 2):",
        "    if c0 < N + 1:",
        "        A[c0] = 1.0  # A",
        "    if c0 >= 1:",
        "        B[c0 - 1] = 1.0  # B",
    ]


class Log:
    def __init__(self, name, calls):
        self.name, self.calls = name, calls

    def __setitem__(self, point, _):
        self.calls.append((self.name, point))


@pytest.mark.parametrize("seed", range(25))
def test_the_text_runs_the_instances_in_the_trees_order(seed):
    rng = random.Random(seed)

    def value():
        linear = f"{rng.randint(-2, 2)}i + {rng.randint(-1, 2)}j + {rng.choice(['0', '1', 'N'])}"
        return rng.choice([linear, linear, f"({linear}) // 3", f"({linear}) % 2", "0"])

    source = state_of("[N] -> { S[i, j] : 0 <= j <= i < N; T[i, j] : 0 <= i < 3 and 0 <= j < N }")
    state = import_map(f"[N] -> {{ S[i, j] -> [{value()}, {value()}]; T[i, j] -> [{value()}, {value()}] }}", source)
    program = re.sub(r"#(\d)", r"_\1", loop_text(state))
    for n in 0, 1, 5:
        calls = []
        exec(program, {"N": n, "S": Log("S", calls), "T": Log("T", calls), "any_order": nullcontext})
        assert calls == instance_order(state, {"N": n})


def test_a_nest_past_the_budget_is_still_shown(monkeypatch):
    monkeypatch.setattr(text, "_NEST_BUDGET", 1)
    monkeypatch.setattr(text, "_LEAF_BUDGET", 1)
    assert loop_text(state_of(GRID)) == "for i in ...:\n    for j in ...:\n        S[i, j] = 1.0  # S(i, j)"


def test_odd_trees_are_shown():
    assert loop_text(state_of("{ }")) == "pass"
    assert loop_text(state_of("{ S[i] : i >= 0 }")) == "for i in ...:\n    if i >= 0:\n        S[i] = 1.0  # S"
    state = state_of(GRID)
    outer, inner = state.loops.values()
    assert loop_text(state.reordered(replace(outer, child=inner.child))).endswith("S[i, j] = 1.0  # S(i, j)")


def test_brackets_keep_the_meaning():
    operations = ["add", "subtract", "multiply", "divide", "power", "remainder"]
    a, b, c = (Scalar(FLOAT64, name) for name in "abc")
    values = {"a": np.float64(1.25), "b": np.float64(3.0), "c": np.float64(2.0)}
    for outer, inner in itertools.product(operations, repeat=2):
        f, g = getattr(np, outer), getattr(np, inner)
        left = apply(outer, apply(inner, apply("negative", a), b), c)
        right = apply(outer, constant(-2, FLOAT64), apply(inner, b, c))
        with np.errstate(all="ignore"):
            np.testing.assert_equal(eval(expression_text(left), values), f(g(-1.25, 3.0), 2.0))
            np.testing.assert_equal(eval(expression_text(right), values), f(-2.0, g(3.0, 2.0)))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (Assign(x, apply("add", x, apply("multiply", x, constant(0.1, FLOAT32)))), "x[i] += x[i] * 0.1"),
        (Assign(x, Apply(FLOAT32, "cast", (constant(0.5, FLOAT16),))), "x[i] = float32(0.5)"),
        (Assign(x, apply("where", constant(True, BOOL), x, apply("exp", x))), "x[i] = where(True, x[i], exp(x[i]))"),
        (Assign(x, apply("multiply", IndexValue(FLOAT32, i + 1), x)), "x[i] = (i + 1) * x[i]"),
        (
            Assign(replace(x, guard=less(i, 3)), Element(FLOAT32, "y", (i - 1,), at_least(i, 1))),
            "if i < 3: x[i] = (y[i - 1] if i >= 1 else 0)",
        ),
        (
            Assign(x, Element(FLOAT32, "y", (Checked(INT64, Element(INT64, "p", ()), constant(1, BOOL), "bad"),))),
            "x[i] = y[checked(p[()])]",
        ),
        (
            Opaque(
                "a = f(i,\n  B);", (Reference("a", x, True), Reference("i", IndexValue(INT64, i)), Reference("B", "B"))
            ),
            "opaque('a = f(i, B);', a=x[i])",
        ),
        (Barrier("A is staged"), "barrier('A is staged')"),
    ],
)
def test_bodies(body, expected):
    assert body_text(body) == expected


def test_conditions_put_the_loop_on_the_left_and_bracket_only_where_needed():
    condition = all_of(all_of(less(i, index("N")), any_of(equal(3, i), at_least(i, 5))), less(i, 9))
    assert condition_text(condition, ["i"]) == "i < N and (i == 3 or i >= 5) and i < 9"


def test_long_and_shared_expressions_stay_linear():
    chain = doubling = Scalar(FLOAT64, "t0")
    for _ in range(5000):
        chain = apply("add", chain, constant(1, FLOAT64))
    for _ in range(60):
        doubling = apply("add", doubling, doubling)
    assert expression_text(chain) == "t0" + " + 1.0" * 5000
    assert len(shown := expression_text(doubling)) < 2000 and eval(shown, {"t0": 1.0}) == 2.0**60
    state = state_of("{ S[] }")
    long = replace(state.statements["S"], body=Assign(Element(FLOAT64, "S", ()), chain))
    assert len(loop_text(state.as_source(statements={"S": long}))) < 500


def test_neighbours_share_the_definition_of_an_iterator():
    def twice(x, y):
        for i in range(len(x)):
            x[i] += 1
            y[i] += x[i]

    assert repr(ps.trace(twice, "f32[N]", "f32[N]").schedule().split(i=4)).count("i = ") == 1
