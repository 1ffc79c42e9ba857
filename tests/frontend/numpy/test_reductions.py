"""Reductions, scans and contractions in their serial form."""

import numpy as np
import pytest

from polysched.errors import ArgumentError
from polysched.model.dtypes import BY_NAME, FLOAT32
from polysched.testing.interpreter import interpret
from tests.support.tracing import agrees, check, sample, state_of


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "mean", "var", "std", "any", "all", "argmax", "argmin"])
def test_reductions(name):
    function = getattr(np, name)

    def reductions(x):
        return function(x), function(x, 0), getattr(x.T, name)(axis=-1, keepdims=True), function(x, keepdims=True)

    for dtype in "bool", "i8", "u32", "f16", "bf16", "f32":
        x = sample(2, 3, dtype=BY_NAME[dtype])
        agrees(state_of(reductions, x), reductions, x)
    check(reductions, sample(3, 4, dtype=float))


def test_options():
    def options(x, out):
        np.sum(x, axis=(0, 2), out=out)
        return (
            x.sum((0, -1), dtype=np.float64), x.sum(()), x.max(1, initial=1), x.sum(where=x > 0), x.var(1, ddof=1),
            np.add.reduce(x), np.logaddexp.reduce(x, 2), np.bitwise_and.reduce(x.astype(int)), np.ptp(x, 1), sum(x),
            np.count_nonzero(x > 0, axis=0), np.trace(x), np.linalg.norm(x, axis=1), np.linalg.norm(x[0, 0], 1),
        )  # fmt: skip

    check(options, sample(2, 3, 4), sample(3))


def test_scans():
    for dtype in "bool", "i8", "f16", "f32":
        check(
            lambda x: (x.cumsum(), np.cumsum(x, 0), x.cumprod(1), np.maximum.accumulate(x, 1)),
            sample(2, 3, dtype=BY_NAME[dtype]),
        )


def test_the_serial_form():
    def softmax(x):
        e = np.exp(x - x.max(axis=1, keepdims=True))
        total = e.sum(axis=1)
        return e / total[:, None]

    state = check(softmax, sample(3, 4))
    loops = [[loop.name for loop in place.loops] for place in state.places]
    assert loops[2:] == [["e.0", "e.1"], ["total.0"], ["total.0", "total.r0"], ["out.0", "out.1"]]
    assert len(state_of(lambda x, y: ((x - y) ** 2).sum(), "f32[N]", "f32[N]").statements) == 2


def test_empty_reductions():
    assert list(interpret(state_of(lambda x: x.sum(1), "f32[3,N]"), sample(3, 0))) == [0, 0, 0]
    with pytest.raises(ArgumentError, match="no elements"):
        state_of(lambda x: x.max(1), "f32[3,0]")
    with pytest.raises(ArgumentError, match="maximum"):
        interpret(state_of(lambda x: x.max(1), "f32[3,N]"), sample(3, 0))


def test_nan_and_ties():
    x = np.array([[1, np.nan, 3, np.nan], [2, 5, 5, 2], [-np.inf] * 4])
    check(lambda x: (x.max(1), x.min(1), x.argmax(1), x.argmin(1)), x)
    check(lambda x: (max(x[0]), min(x[0]), max(x[0, 1:]), max(x[0, 1], 1), max(1.0, x[0, 1]), min(x[1] > 2)), x)


@pytest.mark.filterwarnings("ignore:All-NaN", "ignore:Mean of empty")
def test_reductions_that_skip_nan():
    x = np.array([[1, np.nan, 3], [np.nan] * 3], np.float32)
    check(lambda x: (np.nansum(x), np.nanprod(x, 0), np.nanmean(x, 1), np.nanmax(x, 1), np.nanmin(x)), x)


def test_halves_accumulate_in_float32():
    state = state_of(lambda x: (x.mean(), x.sum(), x @ x), "f16[N]")
    assert all(array.dtype == FLOAT32 for array in state.arrays.values() if array.role == "temporary")
    assert interpret(state, np.ones(2100, np.float16)) == (1, 2100, 2100)


PRODUCTS = [
    lambda a, b: (a @ b, a[0] @ b, a[0, 0] @ b, a @ b[:, 0], b[:, 0] @ b[:, 1], a[:, None] @ np.stack([b, b, b])),
    lambda a, b: (np.dot(a, b), a.dot(b[:, 0]), np.dot(b.T, a.mT), np.dot(a, 2), np.inner(a, b.T), np.vdot(b, b)),
    lambda a, b: (
        np.outer(b, a[0, 0]),
        np.tensordot(a, b, 1),
        np.tensordot(a, a, ([0, 2], [0, 2])),
        np.vecdot(a, a[0]),
    ),
    lambda a, b: (
        np.einsum("bik,kj->bji", a, b),
        np.einsum("...k,kj", a, b),
        np.einsum("ii", b[:2]),
        np.einsum("ij->j", b),
    ),
    lambda a, b: (np.einsum("ij,ij,i->ij", b, b, a[0, 0]), np.einsum("ik,kj", a[0, :, :1], b), np.einsum("ba", b)),
]


@pytest.mark.parametrize("function", PRODUCTS)
def test_contractions(function):
    check(function, sample(2, 3, 4), sample(4, 2, dtype=np.float64))
    for dtype in "bool", "i8", "f16":
        args = sample(2, 3, 4, dtype=BY_NAME[dtype]), sample(4, 2, dtype=BY_NAME[dtype])
        agrees(state_of(function, *args), function, *args)


def test_a_product_into_its_own_operand():
    def square(a, b):
        np.matmul(a, a, out=a)
        b @= a

    check(square, sample(3, 3), sample(2, 3))


def test_an_operand_that_a_product_reuses_is_computed_once():
    state = check(lambda a, b: np.exp(a + 1) @ b.astype(float), sample(2, 3), sample(3, 4))
    assert [len(statement.iterators) for statement in state.statements.values()] == [2, 2, 3]


def test_inner_extents_must_agree():
    with pytest.raises(ArgumentError, match=r"\(2, 3\) and \(1, 5\)"):
        state_of(lambda a, b: a @ b, "f32[2,3]", "f32[1,5]")
    with pytest.raises(ArgumentError, match="K == L"):
        interpret(state_of(lambda a, b: a @ b, "f32[M,K]", "f32[L,N]"), sample(2, 3), sample(4, 2))
