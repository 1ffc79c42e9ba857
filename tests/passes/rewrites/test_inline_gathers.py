"""`inline` at a subscript that data decides."""

from dataclasses import replace

import numpy as np
import pytest

import polysched as ps
from polysched.model.expressions import Element, rewrite
from polysched.model.index import index
from polysched.model.statements import Assign
from polysched.passes.rewrites.inline import inline
from polysched.passes.verify import verify
from polysched.testing import interpret

X, FIRST, SECOND = np.arange(20, dtype="f4").reshape(4, 5) ** 2, np.array([4, 0, -2, 1]), np.array([1, 1, 2, 0])


def picked(x, first, second):
    rows = np.arange(len(x))
    z = x - x[0]
    p = z * z[:, :1]
    return p[rows, first] - 2 * z[rows, second]


def start(function):
    return ps.trace(function, "f32[M,N]", "i64[M]", "i64[M]").schedule()


@pytest.mark.parametrize("arrays", [["p"], ["z"], ["p", "z"]])
def test_only_the_picked_elements_are_computed(arrays):
    state = start(picked).inline(*arrays)._state
    np.testing.assert_array_equal(interpret(state, X, FIRST, SECOND), picked(X, FIRST, SECOND))


@pytest.mark.parametrize(
    "value", [lambda x: x[:, ::-1], lambda x: x * np.arange(x.shape[1]), lambda x: x[:, :1] + 0 * np.ones(x.shape)]
)
def test_an_expression_that_computes_with_the_subscript_or_lacks_it_is_refused(value):
    def function(x, first, second):
        t = value(x) + 1
        return t[np.arange(len(x)), first] + t[:, 0]

    with pytest.raises(ps.IllegalSchedule, match="at a subscript from data"):
        start(function).inline("t")


def test_the_verifier_catches_another_label_and_another_row():
    before = start(picked)._state
    after = inline(before, "p", "z")
    (name, statement), *_ = after.statements.items()

    def other_label(node):
        return replace(node, array="second") if isinstance(node, Element) and node.array == "first" else node

    def other_row(node):
        is_gather = isinstance(node, Element) and node.children
        return replace(node, subscripts=(index(0), node.subscripts[1])) if is_gather else node

    for fault in other_label, other_row:
        body = Assign(statement.body.target, rewrite(statement.body.value, fault))
        with pytest.raises((ps.IllegalSchedule, ps.InternalError)):
            verify(before, replace(after, statements={name: replace(statement, body=body)}))
