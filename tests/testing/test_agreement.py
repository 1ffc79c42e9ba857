"""`assert_agrees` passes what is right, and finds each kind of fault that is planted for it."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import polysched as ps
from polysched.checking.samples import copied_arguments
from polysched.testing import assert_agrees, interpret
from tests.support.programs import add_rows, increment, matmul
from tests.support.tracing import sample


def source_order(function, *specifications, **named):
    return ps.trace(function, *specifications, **named).schedule()


def values_of(symbol, cases):
    return {case[symbol] for case in cases}


def plant(monkeypatch, old, new):
    """From now on the generator writes `new` for `old`."""
    compile_ = ps.Schedule.compile

    def faulty(self, target):
        executable = compile_(self, target).executable
        assert old in executable.source
        return ps.Module(replace(executable, source=executable.source.replace(old, new)), target)

    monkeypatch.setattr(ps.Schedule, "compile", faulty)


def test_each_size_is_swept_around_its_own_tile():
    schedule = source_order(matmul, "f32[M,K]", "f32[K,N]", "f32[M,N]").tile(i=16, j=24, k=8)
    cases = assert_agrees(schedule, matmul)
    assert values_of("M", cases) >= {0, 1, 15, 16, 17, 37}
    assert values_of("N", cases) >= {0, 1, 23, 24, 25, 53}
    assert values_of("K", cases) >= {0, 1, 7, 8, 9, 17}
    assert 24 not in values_of("M", cases)
    assert {"M": 17, "K": 9, "N": 25} in cases


def test_the_sweep_follows_the_ends_of_a_loop_and_not_of_its_array():
    def inner(x):
        for i in range(2, len(x) - 3):
            x[i] += 1

    assert values_of("N", assert_agrees(source_order(inner, "i32[N]").split(i=32))) >= {36, 37, 38}


def test_a_flat_loop_is_swept_by_the_product_of_its_sizes():
    schedule = source_order(add_rows, "i32[M,N]", "i32[M,N]").flatten("i", "j", name="f").split(f=100)
    assert {case["M"] * case["N"] for case in assert_agrees(schedule, add_rows)} >= {99, 100, 101}
    square = source_order(add_rows, "i32[N,N]", "i32[N,N]").flatten("i", "j", name="f").split(f=100)
    assert {9, 10, 11} <= values_of("N", assert_agrees(square, add_rows)) <= set(range(24))


def test_only_sizes_that_the_program_accepts_are_tried():
    def spread(x):
        return x.max() - x[4]

    assert min(values_of("N", assert_agrees(source_order(spread, "f32[N]"), spread))) == 5
    cases = assert_agrees(source_order(np.add, "f32[M]", "f32[N]"), np.add)
    assert {"M": 11, "N": 11} in cases and all(m == n or 1 in (m, n) for m, n in map(dict.values, cases))


def test_a_schedule_from_jit_is_swept_within_its_variant():
    jitted = ps.jit(lambda x: x[::-1] * 2, target="sim")
    jitted(sample(3, 12)[:, 1:5])
    cases = assert_agrees(jitted.schedule(sample(5, 24)[:, 1:9]), jitted)
    assert len(cases) > 1 and values_of("x_1", cases) <= set(range(8, 2**14, 8))


def test_given_sizes_are_crossed_and_the_rest_are_swept():
    schedule = source_order(add_rows, "i32[M,N]", "i32[M,N]").split(j=4)
    cases = assert_agrees(schedule, sizes={"M": [2, 9], "N": range(2)})
    assert sorted(map(tuple, map(dict.values, cases))) == [(2, 0), (2, 1), (9, 0), (9, 1)]
    cases = assert_agrees(schedule, sizes={"M": 6})
    assert values_of("M", cases) == {6} and values_of("N", cases) >= {3, 4, 5}


def test_sizes_that_are_too_much_work_are_left_out_aloud():
    with pytest.warns(UserWarning, match="not compared at 4 of the sizes.*N=1073741823"):
        cases = assert_agrees(source_order(increment, "i32[N]").split(i=2**30), increment)
    assert max(values_of("N", cases)) == 11


@pytest.mark.parametrize("function", [increment, None])
def test_a_fault_in_the_second_tile_is_found_with_its_first_element(monkeypatch, function):
    schedule = source_order(increment, "i32[N]").split(i=64).bind({"i.outer": "block.x", "i.inner": "thread.x"})
    plant(monkeypatch, "a[i] =", "if (blockIdx.x == 0) a[i] =")
    with pytest.raises(AssertionError, match=r"at N=65:\n  a\[64\] is 7, expected 8; 1 of 65 elements differ"):
        assert_agrees(schedule, function, prepare=lambda a: a.fill(7))


def test_a_fault_that_the_simulator_catches_says_at_which_sizes(monkeypatch):
    schedule = source_order(increment, "i32[N]")
    plant(monkeypatch, "a[i] =", "a[i + 1] =")
    with pytest.raises(ps.SimulationError) as caught:
        assert_agrees(schedule)
    assert "at N=1" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda x: (x + 1, {"n": len(x) + 1}), r"result\[1\]\['n'\] is 4, expected 5"),
        (lambda x: (x + 1, {"m": len(x)}), r"result\[1\] is a dict of \['n'\], expected a dict of \['m'\]"),
        (lambda x: [x + 1, {"n": len(x)}], "result is a tuple of 2, expected a list of 2"),
        (lambda x: (x + 1.0j, {"n": len(x)}), "is float32 of shape .4,., expected complex64"),
        (lambda x: (x[None] + 1, {"n": len(x)}), r"expected float32 of shape \(1, 4\)"),
        (lambda x: (x + np.float32([1, 1, np.nan, 1]), {"n": 4}), r"result\[0\]\[2\] is .*, expected nan; 1 of 4"),
        (lambda x: (x + np.float32([1, np.inf, 1, 1]), {"n": 4}), r"result\[0\]\[1\] is .*, expected inf; 1 of 4"),
        (lambda x: (np.add(x, 1, out=x), {"n": len(x)}), r"x\[0\] is "),
        (lambda x: None, "result is a tuple of 2, expected None"),
    ],
)
def test_any_part_of_the_outcome_may_differ(other, message):
    with pytest.raises(AssertionError, match=message):
        assert_agrees(source_order(lambda x: (x + 1, {"n": len(x)}), "f32[4]"), other)


def test_a_jitted_function_is_compared_as_plain_python():
    def doubled(x):
        return np.sort(x) * 2  # Which jit itself refuses.

    with pytest.raises(AssertionError, match="differs"):
        assert_agrees(source_order(lambda x: x * 2, "f32[9]"), ps.jit(doubled, target="sim"))


def backwards(x):
    y = np.zeros(x.shape[0], x.dtype)
    for i in range(x.shape[0]):
        for j in range(x.shape[1] - 1, -1, -1):
            y[i] += x[i, j]
    return y


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_a_sum_may_be_reordered_but_may_not_lose_a_term(dtype):
    schedule = source_order(backwards, f"{dtype}[2000,300]")
    assert_agrees(schedule, lambda x: x.cumsum(1)[:, -1])
    with pytest.raises(AssertionError, match="within"):
        assert_agrees(schedule, lambda x: x.cumsum(1)[:, -1], rtol=1e-5 if dtype == "f32" else 1e-13)
    with pytest.raises(AssertionError, match="2000 of 2000 elements differ"):
        assert_agrees(schedule, lambda x: x.cumsum(1)[:, -2])


@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_small_results_are_not_excused_by_their_size(dtype):
    def softmax(x):
        return np.exp(x) / np.exp(x).sum()

    with pytest.raises(AssertionError, match="differ"):
        assert_agrees(source_order(softmax, f"{dtype}[200]"), lambda x: softmax(x) * x.dtype.type(1.1))


def gelu(x):
    return x / 2 * (1 + np.tanh(x + x * x * x))


@pytest.mark.parametrize("function", [gelu, None])
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "f64"])
def test_a_constant_that_cancels_is_allowed_for(dtype, function):
    assert_agrees(source_order(gelu, f"{dtype}[N]"), function, sizes={"N": [1, 2, 3, 500]})


def test_given_tolerances_are_the_only_ones():
    schedule = source_order(lambda x: x + 1, "f32[8]")
    assert_agrees(schedule, lambda x: x + 1.01, atol=0.02)
    with pytest.raises(AssertionError, match=r"within 0\.005"):
        assert_agrees(schedule, lambda x: x + 1.01, atol=0.005)


def test_integers_that_serve_as_positions_are_in_bounds():
    def scatter(x, p, y):
        for i in range(len(x)):
            k = p[i] // 1
            y[k] += x[i]

    assert {"N": 3, "M": 5} in assert_agrees(source_order(scatter, "i32[N]", "i64[N]", "i32[M]"), scatter)


def test_scalars_sizes_constants_and_keywords_are_passed():
    def scaled(x, n, a, mode, *, shift, b=2.0):
        return x[:n] * a + shift * b if mode == "on" else x

    schedule = source_order(scaled, "f32[N]", "size", "f32", "on", shift=0.5)
    assert len(assert_agrees(schedule, scaled)) > 3


def test_a_scalar_is_the_given_one_or_its_default_or_positive():
    seen = set()
    schedule = source_order(lambda x, a, b, eps=1e-5: x * a + b + eps, "f32[N]", "f32", 2.0)
    assert_agrees(schedule, scalars={"b": -7.0}, prepare=lambda x, a, b, eps: seen.add((bool(a > 0), b, eps)))
    assert seen == {(True, -7.0, 1e-5)}


def test_a_half_may_avoid_an_overflow_that_numpy_has():
    def cancelled(x):
        return x * x / x

    assert_agrees(source_order(cancelled, "f16[4]"), cancelled, prepare=lambda x: x.fill(300))


def test_given_arguments_keep_their_layout_and_are_not_written():
    def shifted(a, b):
        a += b

    base = sample(40)
    arguments, before = (base[1:33:2], base[18:2:-1]), base.copy()
    assert assert_agrees(source_order(shifted, *arguments), shifted, arguments=arguments) == [{}]
    assert (base == before).all()
    a, b = copied_arguments(arguments)
    a[1] = 77
    assert b[15] == 77 and a.ctypes.data % 16 == arguments[0].ctypes.data % 16


def test_a_reference_that_raises_is_no_pass():
    def picky(x):
        if (x < 0).any():
            raise ValueError("negative")
        return x

    schedule = source_order(lambda x: x + 0, "f32[N]")
    with pytest.raises(ps.ArgumentError, match=r"raised ValueError at N=\d+: negative.*prepare="):
        assert_agrees(schedule, picky)
    assert_agrees(schedule, picky, prepare=lambda x: np.abs(x, out=x))
    assert 0 not in values_of("N", assert_agrees(schedule, lambda x: x + 0 * x.max()))
    with pytest.raises(ps.ArgumentError, match="raised ValueError at N=0"):
        assert_agrees(schedule, lambda x: x + 0 * x.max(), sizes={"N": 0})


@pytest.mark.filterwarnings("error")
def test_an_empty_case_brings_no_warning_from_numpy():
    assert {"N": 0} in assert_agrees(source_order(lambda x: x.mean(), "f32[N]"), lambda x: x.mean())


def test_a_body_in_c_needs_a_reference():
    statement = {"domain": "[N] -> { S[i] : 0 <= i < N }", "code": "y += i;", "writes": {"y": "{ S[i] -> Y[i] }"}}
    program = ps.Program.from_isl([statement], {"Y": "i32[N]"})
    with pytest.raises(ps.Unsupported, match="Compare with a function"):
        assert_agrees(program.auto(target="sim"))
    assert_agrees(program.schedule().split(i=4), program.schedule().compile(target="sim"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": {"Q": 1}}, "no size 'Q'; the sizes are N"),
        ({"sizes": [3]}, "must be a dict"),
        ({"sizes": {"N": []}}, "must be an integer"),
        ({"sizes": {"N": 2.5}}, "must be an integer"),
        ({"sizes": {"N": -1}}, "N = -1"),
        ({"sizes": {"N": 2**23}}, "interpreter runs at most"),
        ({"sizes": {"N": 2**40}}, "bytes; the limit"),
        ({"sizes": {"N": 1}, "arguments": ()}, "takes the place of sizes"),
        ({"arguments": (np.ones(3, ml_dtypes.bfloat16),)}, "has dtype bfloat16"),
        ({"function": lambda a, b: 0}, r"cannot take \(a\)"),
        ({"scalars": {"a": 1}}, "of which this program has none"),
        ({"function": 3}, "must be callable"),
        ({"target": "gpu"}, "no target"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ps.ArgumentError, match=message):
        assert_agrees(source_order(increment, "i8[N]"), **options)


def test_the_interpreter_follows_a_schedule_and_checks_its_arguments():
    program = ps.trace(matmul, "i32[M,K]", "i32[K,N]", "i32[M,N]")
    A, B, C = sample(3, 5, dtype="i4"), sample(5, 2, dtype="i4"), np.zeros((3, 2), "i4")
    interpret(program.schedule().tile(i=2, j=2, k=2), A, B, C=C)
    assert (C == A @ B).all()
    with pytest.raises(ps.ArgumentError, match="must have extent"):
        interpret(program, A, A, C)
    with pytest.raises(ps.ArgumentError, match="has dtype float32"):
        interpret(program, A, B, C.astype("f4"))
    with pytest.raises(ps.ArgumentError, match=r"such as program\.auto"):
        assert_agrees(program)


def test_tf32_is_held_to_its_own_precision():
    schedule = ps.trace(np.matmul, "f32[32,32]", "f32[32,32]").auto("sim", tensor_cores="tf32")
    assert "tf32" in str(schedule.steps)
    assert_agrees(schedule, np.matmul)
    with pytest.raises(AssertionError, match="differs"):
        assert_agrees(schedule, lambda a, b: a[:, 1:] @ b[1:])
