"""Which nests are contractions, and the part that each loop and each operand has, as worked out on paper."""

import numpy as np
import pytest

import polysched as ps
from polysched.analysis.contractions import as_product, contraction, shared_parts, sum_at
from polysched.model.dtypes import FLOAT16, FLOAT32
from polysched.model.expressions import Apply, Element, Scalar, constant
from polysched.model.index import index
from tests.support.stencils import defined


def nest(loops, statement):
    """Loops of 4, 5, 6, ... iterations, around a statement on arrays of two or three axes."""
    lines = "".join(f"{' ' * n} for {name} in range({n + 4}):\n" for n, name in enumerate(loops))
    function = defined(f"def f(A, B, C, P, Q, R):\n{lines}{' ' * len(loops)} {statement}\n")
    return ps.trace(function, *["f32[20,20]"] * 3, *["f32[9,9,9]"] * 3)._state


def arrays(elements):
    return "".join(element.array for element in elements)


@pytest.mark.parametrize(
    ("spatial", "depth", "statement", "expected"),
    [
        ("ij", "k", "C[i, j] += A[i, k] * B[k, j]", ("", "i", "j", "A", "B")),
        ("ij", "k", "C[j, i] += A[i, k] * B[k, j]", ("", "j", "i", "B", "A")),
        ("ij", "k", "C[i, j] = min(C[i, j], A[i, k] + B[k, j])", ("", "i", "j", "A", "B")),
        ("ij", "k", "C[i, j] += A[i, k] * B[k, j] * P[0, i, j]", ("", "i", "j", "A", "B")),
        ("bij", "k", "R[b, i, j] += P[b, i, k] * Q[b, k, j]", ("b", "i", "j", "P", "Q")),
        ("bij", "k", "R[b, i, j] += P[b, i, k] * B[k, j]", ("", "bi", "j", "P", "B")),
        ("ij", "kl", "C[i, j] += A[k, i + l] * Q[j, k, l]", ("", "i", "j", "A", "Q")),
    ],
)
def test_the_parts_of_a_contraction(spatial, depth, statement, expected):
    state = nest(spatial + depth, statement)
    found = contraction(state, state.tree, spatial)
    (one,) = found.sums
    assert (*map("".join, (found.batch, found.rows, found.columns)), arrays(one.left), arrays(one.right)) == expected
    assert one.depth == tuple(depth)


@pytest.mark.parametrize(
    "statement",
    [
        "C[i, j] += P[i, j, k] * B[k, j]",  # An operand has both the rows and the columns.
        "C[i, j] += A[i, k]",  # Nothing moves with the columns.
        "C[i, j] = C[i, j] * A[i, k] + B[k, j]",  # A recurrence, and no fold.
        "R[i, j, k] += A[i, k] * B[k, j]",  # Each element gets one term.
    ],
)
def test_what_is_none(statement):
    state = nest("ijk", statement)
    assert contraction(state, state.tree, "ij") is None


def test_a_sum_by_itself():
    state = nest("kij", "C[i, j] += A[i, k] * B[k, j] * P[0, 0, j]")
    one = sum_at(state, state.places[0], "kij")
    assert one.depth == ("k",)
    assert (arrays(one.operands("j")), arrays(one.reused("j", "i")), arrays(one.reused("k", "j"))) == ("B", "BP", "A")
    assert sum_at(state, state.places[0], "ij") is None


def test_the_largest_parts_are_shared_unless_their_arrays_change():
    state = nest("ijk", "C[i, j] += A[i, k] * np.exp(B[k, j] + P[0, k, j])")
    term = sum_at(state, state.places[0], "k").update.term
    (part,) = shared_parts(state, term, {"C"}, lambda variables: "i" not in variables)
    assert part.operation == "exp"
    assert arrays(shared_parts(state, term, {"P"}, lambda variables: "i" not in variables)) == "B"


def test_a_product_is_two_factors_and_its_scales():
    def apply(operation, *operands):
        return Apply(FLOAT32, operation, operands)

    a, b, s = Element(FLOAT16, "a", (index("k"),)), Element(FLOAT16, "b", (index("k"),)), Scalar(FLOAT32, "s")
    term = apply("multiply", apply("negative", apply("multiply", apply("cast", a), s)), apply("cast", b))
    assert as_product(term, {"k"}) == (a, b, [constant(np.float32(-1), FLOAT32), s])
    assert as_product(apply("multiply", apply("cast", a), s), {"k"}) is None
    assert as_product(apply("add", apply("cast", a), apply("cast", b)), {"k"}) is None
