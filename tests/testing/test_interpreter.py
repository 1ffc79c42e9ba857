"""The reference interpreter, on states built by hand."""

import islpy as isl
import numpy as np
import pytest

from polysched.errors import DataError, InternalError
from polysched.model.arrays import Array
from polysched.model.dtypes import BFLOAT16, BOOL
from polysched.model.expressions import Apply, Checked, Element, constant
from polysched.model.index import ONE, TRUE, at_least, index
from polysched.model.signature import ArrayParameter, ArrayResult, Signature
from polysched.model.sizes import Sizes
from polysched.model.state import State
from polysched.model.statements import Assign, Statement
from polysched.model.tree import Leaf, Loop, Sequence
from polysched.testing.interpreter import instance_order, interpret

N, AT = index("N"), index("i")


def one_loop(value, result=None):
    """`y[i] = value`, with i descending."""
    statement = Statement(
        "S", ("i",), isl.Set("[N] -> { S[i] : 0 <= i < N }"), Assign(Element(BFLOAT16, "y", (AT,)), value)
    )
    return State(
        Signature("f", (ArrayParameter("x", "x"),), result or ArrayResult("y")),
        Sizes(("N",)),
        {"x": Array("x", BFLOAT16, (N,), (ONE,)), "y": Array("y", BFLOAT16, (N,), (ONE,), "result")},
        {"S": statement},
        Loop("i", ({"S": statement.function(-AT)},), Leaf("S", statement.domain)),
    )


def previous(guard=TRUE):
    return Element(BFLOAT16, "x", (AT - 1,), guard)


X = np.array([1, 2, 3], BFLOAT16)


def test_a_guarded_load_gives_zero():
    state = one_loop(Apply(BFLOAT16, "add", (previous(at_least(AT, 1)), constant(10, BFLOAT16))))
    assert interpret(state, X).tolist() == [10, 11, 12]
    assert interpret(state, x=X[:0]).shape == (0,)


def test_a_result_may_be_a_view():
    state = one_loop(Element(BFLOAT16, "x", (AT,)), ArrayResult("y", (N,), (-ONE,), N - 1))
    assert interpret(state, X).tolist() == [3, 2, 1]


def test_a_subscript_out_of_bounds_is_caught():
    with pytest.raises(InternalError, match=r"x\[-1\] is outside"):
        interpret(one_loop(previous()), X)


def test_a_failed_check_raises():
    with pytest.raises(DataError, match="bad"):
        interpret(one_loop(Checked(BFLOAT16, constant(1, BFLOAT16), constant(False, BOOL), "bad")), X)


def test_instances_follow_loops_and_sequences():
    state = one_loop(previous())
    state.statements["T0"] = Statement("T0", (), isl.Set("{ T0[] }"), state.statements["S"].body)
    tree = Sequence((state.tree, Leaf("T0", isl.Set("{ T0[] }"))))
    state = State(state.signature, state.sizes, state.arrays, state.statements, tree)
    assert instance_order(state, {"N": 3}) == [("S", (2,)), ("S", (1,)), ("S", (0,)), ("T0", ())]
