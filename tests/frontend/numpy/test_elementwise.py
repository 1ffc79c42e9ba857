"""Array expressions against NumPy: values, dtypes, shapes and layouts."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

from polysched.errors import ArgumentError, BroadcastError, DataError
from polysched.model.dtypes import BY_NAME
from polysched.model.expressions import UFUNCS, Apply, postorder
from polysched.testing.interpreter import interpret
from tests.support.tracing import agrees, check, sample, state_of


def operations(state):
    nodes = postorder(statement.body.value for statement in state.statements.values())
    return [node.operation for node in nodes if isinstance(node, Apply)]


def test_a_line_is_one_statement():
    def bias_gelu(x, b):
        h = x + b
        return 0.5 * h * (1 + np.tanh(0.7978845608 * (h + 0.044715 * h**3)))

    state = check(bias_gelu, sample(3, 4), sample(4))
    assert list(state.statements) == ["S0", "S1"]
    assert {name: array.role for name, array in state.arrays.items()} == {
        "x": "argument", "b": "argument", "h": "temporary", "out": "result",
    }  # fmt: skip
    assert list(state.loops) == ["h.0", "h.1", "out.0", "out.1"]
    assert "power" not in operations(state) and "cast" not in operations(state)


def test_results_are_named_by_their_variables():
    def several(x):
        y = x + 1
        x = y * 2
        return y, x, x - 1

    assert list(check(several, sample(3)).arrays) == ["x", "y", "x#2", "out2"]


def test_dead_statements_go():
    def wasteful(x):
        unused = np.exp(x)
        also = unused.sum()  # noqa: F841
        return x + 1

    assert list(check(wasteful, sample(3)).statements) == ["S0"]


def test_a_fill_that_is_overwritten_goes():
    def overwritten(x):
        y, z = np.zeros_like(x), np.ones_like(x)
        y[:] = x + 1
        z[:] = z + y
        z[1:] = 2
        return y, z

    assert [statement.body.target.array for statement in check(overwritten, sample(3)).statements.values()] == list(
        "zyzz"
    )


def test_loops_of_extent_one_stay():
    assert list(check(lambda x: x + 1, sample(1, 3)).loops) == ["out.0", "out.1"]


@pytest.mark.parametrize("name", sorted(UFUNCS | {"divmod", "modf", "frexp"}))
def test_every_ufunc_has_numpys_types(name):
    ufunc = getattr(np, name)
    unary, binary = (lambda a: ufunc(a)), (lambda a, b: ufunc(a, b))
    for first, second in (
        ("bool", "bool"),
        ("i8", "u8"),
        ("u64", "i32"),
        ("f16", "i32"),
        ("bf16", "bf16"),
        ("f32", "f64"),
    ):
        args = [sample(3, dtype=BY_NAME[first]), abs(sample(3, dtype=BY_NAME[second], seed=1))][: ufunc.nin]
        function = unary if ufunc.nin == 1 else binary
        try:
            with np.errstate(all="ignore"):
                function(*args)
        except TypeError:
            with pytest.raises(ArgumentError):
                state_of(function, *args)
        else:
            agrees(state_of(function, *args), function, *args)


PROMOTIONS = [
    lambda x: x * 2,
    lambda x: x * 2.5,
    lambda x: 3 / x,
    lambda x: x + True,
    lambda x: x * np.float32(2),
    lambda x: np.float64(2) * x,
    lambda x: np.int16(2) + x,
    lambda x: x * np.sqrt(2),
    lambda x: x * math.sqrt(2),
    lambda x: x + x.shape[0],
    lambda x: x / len(x),
    lambda x: x * np.sqrt(len(x)),
    lambda x: (x**2, x**3, x**4, x**0, x**1, abs(x) ** 0.5, x**-1.0, abs(x) ** 1.5),
    lambda x: (x < 300, x > -300, x == 2**70, np.less(-1, x), x < len(x) * 100),
    lambda x: np.where(x > 1, x, 0),
    lambda x: np.where(x > 1, 1.0, x),
    lambda x: np.where(x, 1, 0),
    lambda x: (np.clip(x, 2, 5), x.clip(min=1.5), np.clip(x, None, 3), np.clip(x, -1000, 1000)),
    lambda x: (x.astype(np.float16), x.astype(bool), abs(x).astype("u1"), x.astype(bfloat16), np.float32(x)),
    lambda x: np.add(x, x, dtype=np.float64),
    lambda x: (x[0] * 2, x[1] + x[2], float(x[0]) * x, int(x[1]) + 1.5, x[0].item()),
    lambda x: np.select([x > 4, x > 1], [x, x * 2], 1),
]


@pytest.mark.parametrize("function", PROMOTIONS, ids=lambda f: f"line{f.__code__.co_firstlineno}")
def test_promotion(function):
    for dtype in BY_NAME.values():
        x = sample(3, dtype=dtype)
        try:
            with np.errstate(all="ignore"):
                function(x)
        except (TypeError, OverflowError):
            continue
        check(function, x)


def test_scalars_given_at_the_call():
    def scaled(x, alpha, beta):
        gain = 1 / math.sqrt(alpha) + alpha**2
        return gain * x, beta * x, np.exp(alpha) * x, alpha * 2, alpha > 1

    state = check(scaled, sample(3), 2.0, np.float16(3))
    agrees(state, scaled, sample(3), 0.25, np.float16(-1))
    assert "gain" not in state.arrays


def test_literals_keep_their_bits():
    assert interpret(state_of(lambda x: x * (1 + 2**-40) - 1, "f64[1]"), np.ones(1))[0] == 2**-40
    check(lambda x: np.maximum(x, -np.inf), np.float16(-2))
    check(lambda x: (np.maximum(x, 0), np.maximum(0, x), np.nan_to_num(x)), np.array([np.nan, -np.inf, 1]))


def test_negative_division():
    found = check(lambda x: (x // 3, x % 3, divmod(x, -2)), np.array([-7, -1, 7]))
    assert [list(part) for part in interpret(found, np.array([-7, -1, 7]))[:2]] == [[-3, -1, 2], [2, 2, 1]]


def test_other_elementwise_functions():
    x, y = sample(5), sample(5, seed=1)
    check(lambda x, y: (np.round(x * 10), x.round(1), np.isclose(x, y, atol=1), np.subtract.outer(x, y)), x, y)


def test_a_python_int_must_fit():
    with pytest.raises(ArgumentError, match="300 does not fit uint8"):
        state_of(lambda x: x + 300, "u8[3]")
    state = state_of(lambda x: x + len(x), "i8[N]")
    agrees(state, lambda x: x + len(x), np.ones(127, np.int8))
    with pytest.raises(ArgumentError, match="int8"):
        interpret(state, np.ones(128, np.int8))


def test_negative_integer_powers_are_faults():
    state = check(lambda x, y: x**y, np.array([2, 3]), np.array([3, 0]))
    with pytest.raises(DataError, match="negative power"):
        interpret(state, np.array([2, 3]), np.array([3, -1]))
    with pytest.raises(ArgumentError, match="negative power"):
        state_of(lambda x: x**-1, "i32[3]")


def test_in_place_forms():
    def update(x, y, c):
        view = x[1:]
        view *= 2
        x += y
        np.multiply(x, y, out=y, where=x > 0)
        np.negative(x, x)
        c[()] += 1
        c *= 2
        first = x[0]
        first += 1
        np.copyto(x, 3, where=y > 0)
        y[:2].fill(7)
        return x, first

    check(update, sample(4), sample(4, dtype=np.float64), np.array(5))


def test_in_place_forms_keep_dtype_and_shape():
    def add(x, y):
        x += y

    with pytest.raises(ArgumentError, match="cannot cast float64 to int32"):
        state_of(add, "i32[3]", "f32[3]")
    for shape in "f32[4]", "f32[2,3]", "f32[1,3]":
        with pytest.raises(BroadcastError):
            state_of(add, "f32[3]", shape)


def test_a_value_is_read_when_python_reads_it():
    def stale(x, y):
        old = x + 1
        x[:], y[:] = y * 2, x * 3
        x[0], x[1] = x[1], x[0]
        return old, (x - 1) * doubled(x)

    def doubled(x):
        x *= 2
        return x

    check(stale, sample(3), sample(3, seed=1))


def test_zero_dimensions():
    check(lambda a, b: (a + b, a[()], a[...], np.where(a, a, b), a.sum(), a[None]), np.array(7), np.array(2.5))
    check(lambda a: (np.arange(5) * a).sum(), np.array(3))


def test_broadcasting_of_symbols_is_settled_at_the_call():
    def add(a, b):
        return (a + b) * a

    state = state_of(add, "f32[n,2]", "f32[m,2]")
    for n, m in (1, 3), (3, 1), (3, 3), (0, 1), (1, 0):
        agrees(state, add, sample(n, 2), sample(m, 2))
    with pytest.raises(BroadcastError, match=r"\(2, 2\) and \(3, 2\).*axis -2"):
        interpret(state, sample(2, 2), sample(3, 2))
    agrees(state_of(add, "f32[n]", "f32[4]"), add, sample(1), sample(4))


def test_a_mismatch_names_both_shapes():
    with pytest.raises(BroadcastError, match=r"\(2, 3\) and \(4,\)"):
        state_of(lambda a, b: a + b, sample(2, 3), sample(4))


def test_extent_zero_against_one_runs_nothing():
    assert not check(lambda a, b: a + b, sample(3, 0), sample(3, 1)).statements


@pytest.mark.parametrize(
    "function",
    [
        lambda x, f: f + 1,
        lambda x, f: x + f,
        lambda x, f: f * x[0],
        lambda x, f: x.transpose(1, 2, 0) * 2,
        lambda x, f: x[:, ::-1, ::2].T + 1,
        lambda x, f: f.astype(int),
        lambda x, f: f.copy(),
        lambda x, f: np.copy(f),
        lambda x, f: np.zeros_like(x.swapaxes(0, 1)),
        lambda x, f: f.sum(1),
        lambda x, f: np.where(f > 0, f, 0),
        lambda x, f: np.ones((2, 3), order="F"),
    ],
)
def test_results_lie_as_numpys_do(function):
    args = sample(2, 3, 4), np.asfortranarray(sample(2, 3, 4, seed=1))
    assert interpret(check(function, *args), *args).strides == function(*args).strides


def test_a_thousand_operations(tmp_path):
    lines = {"expression": "    return x" + " + 1" * 1000, "lines": "    x = x + 1\n" * 1000 + "    return x"}
    for kind, body in lines.items():
        path, names = tmp_path / f"{kind}.py", {}
        path.write_text(f"def long(x):\n{body}\n")
        exec(compile(path.read_text(), str(path), "exec"), names)
        state = state_of(names["long"], "i32[2]")
        assert list(interpret(state, np.array([0, 5], np.int32))) == [1000, 1005]
        assert len(state.statements) == (1 if kind == "expression" else 1000)


def test_a_thousand_operations_without_source():
    names = {}
    exec("def long(x):\n for _ in range(1000):\n  x = x + x // x\n return x", names)
    state = state_of(names["long"], "i32[2]")
    assert len(state.statements) == 1 and list(interpret(state, np.array([1, 5], np.int32))) == [1001, 1005]
