"""Specifications and examples: the parameters, arrays, symbols and requirements that they give."""

import functools
import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from polysched.errors import ArgumentError
from polysched.frontend.trace import trace
from polysched.model.dtypes import FLOAT16, FLOAT64, INT32
from polysched.model.index import index
from polysched.model.signature import ArrayParameter, ConstantParameter, ScalarParameter, SizeParameter
from polysched.testing.interpreter import interpret
from tests.support.tracing import agrees, check, sample, state_of


def varied(function, *args, symbolic):
    return trace(function, args, {}, symbolic=frozenset(symbolic), specs=False)


def layout(array):
    return [str(n) for n in array.shape], [str(n) for n in array.strides]


def test_kinds_of_parameter():
    def function(x, z, h, n, m, k, alpha, count, mode, axes=(0,), *, flag=True):
        return x.sum(axes) * z + h + n + m + k + alpha + count if flag and mode == "same" else x

    state = state_of(function, "f32[M, 2*M+1]", "f32[]", "f16", "M", "size", 7, 0.5, np.int32(2), mode="same")
    assert state.signature.parameters == (
        ArrayParameter("x", "x"),
        ArrayParameter("z", "z"),
        ScalarParameter("h", FLOAT16, weak=False),
        SizeParameter("n", index("M")),
        SizeParameter("m", index("m")),
        SizeParameter("k", index(7)),
        ScalarParameter("alpha", FLOAT64, weak=True),
        ScalarParameter("count", INT32, weak=False),
        ConstantParameter("mode", "same"),
        ConstantParameter("axes", (0,)),
        ConstantParameter("flag", True),
    )
    assert state.signature.defaults == (("axes", (0,)), ("flag", True))
    agrees(state, function, sample(2, 5), sample(), np.float16(2), 2, 9, 7, 1.5, np.int32(4), "same")


def test_strings_are_constants_without_specs():
    (parameter,) = trace(lambda text: text, ("f32[3]",), {}, specs=False).state.signature.parameters
    assert parameter == ConstantParameter("text", "f32[3]")


@pytest.mark.parametrize(
    "text", ["f33[3]", "f32[3", "f32[-1]", "f32[M*N]", "f32[1.5]", "f32[,]x", "f32[N+1]", "f32[a b]"]
)
def test_a_bad_specification_is_refused(text):
    with pytest.raises(ArgumentError):
        state_of(lambda x: x, text)


@pytest.mark.parametrize(
    "value",
    [
        np.ones(2, np.clongdouble),
        np.ones(2, ">f4"),
        np.ma.ones(2),
        np.longdouble(1),
    ],
)
def test_an_unusable_example_is_refused_by_name(value):
    with pytest.raises(ArgumentError) as caught:
        state_of(lambda weights: weights, value)
    assert caught.value.argument == "weights"


def test_a_wrong_number_of_arguments():
    with pytest.raises(ArgumentError, match="missing a required argument: 'y'"):
        state_of(lambda x, y: x, "f32[3]")


def test_other_callables():
    def logged(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs) + 1

        return wrapper

    class Layer:
        def __init__(self):
            self.gain = 3

        def __call__(self, x):
            return self.scale(x)

        def scale(self, x):
            return x * self.gain

    for function in logged(lambda x: x * 2), Layer(), Layer().scale, functools.partial(lambda k, x: x * k, 2), np.exp:
        agrees(state_of(function, "f32[N]"), function, sample(3))
    agrees(state_of(lambda *xs: sum(xs), "f32[N]", "f32[N]"), lambda *xs: sum(xs), sample(3), sample(3, seed=1))


def test_a_device_array_is_described_and_never_read():
    interface = {"shape": (4, 6), "typestr": "<f2", "strides": (2, 16), "data": (4096 + 6, False), "version": 3}
    array = state_of(lambda x: x + 1, SimpleNamespace(__cuda_array_interface__=interface)).arrays["x"]
    assert (array.dtype, layout(array), array.misalignment) == (FLOAT16, (["4", "6"], ["1", "8"]), 6)


def test_equal_extents_share_a_symbol_and_dense_strides_are_products():
    def function(a, b, n):
        return a.T + b[:n]

    axes = [("a", 0), ("a", 1), ("b", 0), ("b", 1), ("n", None)]
    state = varied(function, sample(24, 5), sample(24, 5).T, 5, symbolic=axes).state
    assert state.sizes.symbols == ("a_0", "a_1")
    assert layout(state.arrays["a"]) == (["a_0", "a_1"], ["a_1", "1"])
    assert layout(state.arrays["b"]) == (["a_1", "a_0"], ["1", "a_1"])
    agrees(state, function, sample(8, 3), sample(8, 3).T, 3)
    for values in {"a_0": 12, "a_1": 5}, {"a_0": 8, "a_1": 1}, {"a_0": 2**20, "a_1": 2**20}:
        with pytest.raises(ArgumentError):
            state.sizes.complete(values)


def test_other_strides_are_symbols_only_if_needed():
    x = sample(6, 20)[:, :7]
    assert layout(varied(lambda x: x + 1, x, symbolic=[("x", 0)]).state.arrays["x"])[1] == ["20", "1"]
    state = varied(lambda x: x + 1, x, symbolic=[("x", 1)]).state
    assert layout(state.arrays["x"])[1] == ["x_stride0", "1"]
    agrees(state, lambda x: x + 1, sample(6, 12)[:, :9])
    assert layout(varied(lambda x: x + 1, sample(6, 20)[::-1, ::2], symbolic=[("x", 1)]).state.arrays["x"])[1] == [
        "-2*x_1",
        "2",
    ]


def test_an_extent_of_one_stays_fixed():
    assert not varied(lambda x: x + 1, sample(1, 3), symbolic=[("x", 0)]).state.sizes.symbols


def test_the_example_decides_a_condition_on_sizes():
    def function(x):
        return x[:4] if len(x) > 6 else x.sum()

    state = varied(function, sample(7), symbolic=[("x", 0)]).state
    agrees(state, function, sample(9))
    with pytest.raises(ArgumentError, match="a condition at"):
        state.sizes.complete({"x_0": 5})


def test_a_size_that_would_be_non_affine_stays_fixed_with_a_note():
    def function(x, n, m):
        for i in range(n):
            for j in range(m):
                x[i * m + j] = i

    traced = varied(function, sample(15), 5, 3, symbolic=[("x", 0), ("n", None), ("m", None)])
    assert traced.state.sizes.symbols == ("x_0", "n")
    (note,) = traced.notes
    assert note.startswith("m stays fixed at 3, because of a subscript at test_arguments.py")
    agrees(traced.state, function, sample(21), 7, 3)


def test_sizes_stay_fixed_where_python_needs_them():
    def function(x):
        return x[: int(len(x) ** 0.5)] + 1

    traced = varied(function, sample(9), symbolic=[("x", 0)])
    assert traced.notes and not traced.state.sizes.symbols


def test_identical_views_are_one_array():
    def function(a, b):
        for i in range(1, len(a)):
            a[i] += b[i - 1]

    x = sample(5)
    state = check(function, x, x[:])
    assert list(state.arrays) == ["a"] and state.signature.parameters[1] == ArrayParameter("b", "a")
    with pytest.raises(ArgumentError, match="a and b overlap"):
        state_of(function, x[1:], x[:-1])
    check(function, sample(6)[::2], sample(3))


def test_other_overlap_is_as_in_numpy():
    def function(a, b, c):
        first = b + 1
        a[:] = b * 2
        return first + b + c

    x = sample(12)
    state = check(function, x[1:5], x[:4], x[8:])
    assert [state.arrays[name].overlap for name in "abc"] == ["a", "a", None]
    assert check(lambda a, b: a + b, x[1:], x[:-1]).arrays["a"].overlap is None


def test_a_written_argument_must_be_writable():
    def function(x):
        x += 1

    with pytest.raises(ArgumentError, match="read-only"):
        state_of(function, np.broadcast_to(sample(3), (2, 3)))
    with pytest.raises(ArgumentError, match="share memory"):
        state_of(function, np.lib.stride_tricks.as_strided(sample(4), (2, 3), (4, 4)))
    check(lambda x: x + 1, np.broadcast_to(sample(3), (2, 3)))


def test_awkward_names():
    def function(double, min, α, i0):
        for mod in range(len(double)):
            for floor in range(i0):
                double[mod] += min[mod] * α + floor
        new = double + 1
        return new

    state = state_of(function, "f32[mod,α]", "f32[mod,α]", 2.0, "size")
    agrees(state, function, sample(2, 3), sample(2, 3, seed=1), 0.5, 2)
    assert all(set(s.iterators).isdisjoint(state.sizes.names) for s in state.statements.values())


def test_a_state_pickles():
    state = pickle.loads(pickle.dumps(state_of(lambda x: x[1:].sum(), "f32[N]")))
    assert interpret(state, np.ones(4, np.float32)) == 3


def test_a_trace_is_the_same_under_any_hash_seed():
    script = """
from polysched.frontend.trace import trace
from polysched.model.expressions import postorder
from tests.frontend.python.test_loops import CASES
for case in CASES:
    state = trace(case, ("f32[N]", "f32[N]"), {}).state
    print(state.sizes, list(state.loops), *state.arrays.values())
    for s in state.statements.values():
        print(s.domain, [[v for v in vars(n).values() if "Element" not in repr(v) and " at 0x" not in repr(v)]
                         for n in postorder([s.body.target, s.body.value])])
"""
    runs = (
        subprocess.run(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}, capture_output=True, check=True
        )
        for seed in "12"
    )
    assert len({run.stdout for run in runs}) == 1
