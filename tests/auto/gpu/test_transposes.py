"""Operands that disagree about the fast axis, and arrays made of pieces of others, move at the width of memory."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import polysched as ps
from polysched.testing import assert_agrees
from tests.support.programs import kernels_text, matmul
from tests.support.tracing import sample


def transpose_add(x, y):
    return y + x.T


def to_nhwc(x):
    return np.ascontiguousarray(x.transpose(0, 2, 3, 1))


def to_nchw(x):
    return np.ascontiguousarray(x.transpose(0, 3, 1, 2))


def both_orders(x):
    return x + 1, (x * 2).T.copy()


def both_orders_in_loops(x, same, turned):
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            same[i, j] = x[i, j] + 1
            turned[j, i] = x[i, j] * 2


def swap_last(x):
    return x.transpose(0, 2, 1).copy()


def grey(x):
    return x[..., 0] * 2 + x[..., 1] * 3 + x[..., 2]


def patchwork(a, b):
    return np.roll(np.pad(np.concatenate([a + 1, np.flip(b, 1)], 1), ((1, 1), (8, 8))), 8, 1) * 2


def operands(text):
    """Arrays from text such as "f4 3 5, i1 5 3"."""
    specs = (spec.split() for spec in text.split(","))
    return [sample(*map(int, shape), dtype=dtype, seed=n) for n, (dtype, *shape) in enumerate(specs)]


def counted(module, function, arguments):
    """The traffic of a call that gives NumPy's result in one launch, and the bytes that it cannot avoid."""
    copies = [x.copy() for x in arguments]
    expected, traffic = function(*copies), module.traffic(*arguments)
    wanted, found = (
        () if result is None else result if isinstance(result, tuple) else (result,)
        for result in (expected, traffic.result)
    )
    for ours, theirs in zip((*arguments, *found), (*copies, *wanted), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert (traffic.launches, traffic.temporary_bytes) == (1, 0)
    return traffic, sum(x.nbytes for x in (*arguments, *wanted))


def automatic(function, text):
    arguments = operands(text)
    return counted(ps.trace(function, *arguments).auto().compile(target="sim"), function, arguments)


def assert_ideal(traffic, compulsory):
    assert traffic.global_bytes == compulsory == 32 * traffic.transactions
    assert set(traffic.load_widths) == set(traffic.store_widths) == {16}
    assert traffic.bank_conflicts == 0


IDEAL = [
    (transpose_add, "f4 128 192, f4 192 128"),
    (transpose_add, "u1 256 128, u1 128 256"),
    (transpose_add, "i2 128 192, i2 192 128"),
    (transpose_add, "f8 64 96, f8 96 64"),
    (transpose_add, "i1 64 256, f4 256 64"),
    (transpose_add, "f4 72 104, f4 104 72"),
    (to_nhwc, "f2 2 64 24 40"),
    (to_nchw, "f2 2 24 40 64"),
    (to_nhwc, "u1 2 3 32 48"),
    (to_nchw, "f4 2 32 48 3"),
    (to_nhwc, "f2 2 4 32 48"),
    (lambda x: x.transpose(2, 1, 0).copy(), "f4 64 5 32"),
    (lambda x: x.transpose(0, 3, 4, 1, 2).copy(), "f4 2 8 4 16 4"),
    (lambda x: x.T[::-1].copy(), "f4 64 96"),
    (both_orders, "f4 64 96"),
    (both_orders, "f4 64 64"),
    (both_orders_in_loops, "f4 64 96, f4 64 96, f4 96 64"),
    (grey, "i4 32 48 3"),
    (lambda x: x[::2] + x[1::2], "i2 8192"),
    (lambda a, b: np.concatenate([a, b]) * 2, "f4 30 64, f4 20 64"),
    (lambda a, b: np.concatenate([a + 1, b], 1), "i2 30 64, i2 30 32"),
    (lambda a, b: np.concatenate([a, b.T], 1), "f4 64 96, f4 32 64"),
    (lambda a, b, c: np.stack([a, b, c]), "f4 30 64, f4 30 64, f4 30 64"),
    (lambda a, b, c: np.stack([a, b, c], -1), "f4 30 64, f4 30 64, f4 30 64"),
    (lambda a: np.pad(a, 8) + 1, "f4 32 64"),
    (lambda a: np.roll(a, (3, 8), (0, 1)), "f4 32 64"),
    (lambda a: np.flip(a) + 1, "f4 32 64"),
    (patchwork, "f4 32 64, f4 32 32"),
    (lambda a: np.roll(a, (5, 8), (0, 1)).T.copy(), "f4 64 96"),
]


@pytest.mark.parametrize(("function", "text"), IDEAL)
def test_aligned_operands_move_once_in_whole_vectors(function, text):
    assert_ideal(*automatic(function, text))


@pytest.mark.parametrize(
    ("function", "first", "then"),
    [
        (transpose_add, "f4 16 32, f4 32 16", "f4 80 112, f4 112 80"),
        (to_nhwc, "f2 3 32 8 16", "f2 2 80 24 40"),
        (to_nhwc, "u1 3 3 16 16", "u1 2 3 32 48"),
        (patchwork, "f4 16 16, f4 16 48", "f4 32 64, f4 32 32"),
    ],
)
def test_sizes_that_have_become_symbols_cost_nothing(function, first, then):
    jitted, arguments = ps.jit(function, target="sim"), operands(then)
    jitted.module(*operands(first))
    module = jitted.module(*arguments)
    assert module.executable.sizes.symbols
    assert_ideal(*counted(module, function, arguments))


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (transpose_add, "f4 101 77, f4 77 101"),
        (to_nhwc, "f2 3 64 7 7"),
        (to_nhwc, "f4 2 5 31 33"),
        (to_nchw, "f4 2 31 33 12"),
        (swap_last, "f4 300 7 9"),
        (swap_last, "i2 9 24 40"),
        (lambda a, b: np.concatenate([a, b], 1), "f4 30 201, f4 30 102"),
        (lambda a: np.pad(a, 1), "f4 30 200"),
        (lambda a: np.roll(a, 1, 1), "f4 30 200"),
        (lambda a: np.flip(a, 1) + 1, "f4 30 201"),
        (lambda a: np.roll(a, 1, 1).T.copy(), "f4 64 96"),
    ],
)
def test_odd_operands_move_once_and_coalesce(function, text):
    traffic, compulsory = automatic(function, text)
    assert traffic.global_bytes == compulsory
    assert 32 * traffic.transactions < 1.3 * compulsory


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda a: np.pad(a, 4, mode="edge"), "f4 300 400"),
        (lambda a: np.pad(a, 4, mode="reflect"), "f4 300 400"),
        (lambda a: np.pad(a, 4, mode="wrap"), "f4 300 400"),
        (lambda a: np.pad(a, 8, mode="edge").T.copy(), "f4 304 496"),
        (lambda a: sliding_window_view(a, 5) * 2, "f4 10000"),
    ],
)
def test_what_is_read_twice_by_design_costs_little(function, text):
    traffic, compulsory = automatic(function, text)
    assert 32 * traffic.transactions < 1.15 * compulsory


@pytest.mark.parametrize(
    ("function", "specs"),
    [
        (transpose_add, ["f32[M,N]", "f32[N,M]"]),
        (transpose_add, ["i16[M,N]", "i64[N,M]"]),
        (to_nhwc, ["f16[2,C,H,W]"]),
        (to_nchw, ["u8[2,H,W,3]"]),
        (swap_last, ["f32[N,3,5]"]),
        (both_orders, ["i32[M,N]"]),
        (lambda x: x + x.T, ["f32[N,N]"]),
        (lambda a, b: np.stack([a, b], -1), ["f32[N]", "f32[N]"]),
        (lambda a, b: np.concatenate([a, b.T], 1), ["f32[M,40]", "f32[N,M]"]),
    ],
)
def test_any_size_gives_the_result(function, specs):
    assert assert_agrees(ps.trace(function, *specs).auto(), function)


@pytest.mark.parametrize("start", [0, 1, 2, 4])
def test_a_slice_of_any_alignment_gives_the_result(start):
    x, y = sample(70, 104)[3:, start : start + 96], sample(96, 80, seed=1)[:, start : start + 67]
    np.testing.assert_array_equal(ps.jit(transpose_add, target="sim")(x, y), y + x.T)


def test_every_load_is_issued_before_the_tile_is_written():
    text = kernels_text(ps.trace(transpose_add, "f32[8192,8192]", "f32[8192,8192]").auto())
    assert text.count("ps::load<4>") == 2 and text.rindex("ps::load<4>") < text.index("ps::store<4>(&x_shared")


def test_a_third_fast_axis_is_owned_up_to():
    def three(a, b, c):
        return a + b.transpose(0, 2, 1) + c.transpose(2, 1, 0)

    arguments = operands("i4 32 32 32, i4 32 32 32, i4 32 32 32")
    schedule = ps.trace(three, *arguments).auto()
    assert_agrees(schedule, three, arguments=arguments)
    assert any("a stride remains in the accesses to c" in note for note in schedule.notes)


def test_the_tiles_of_a_product_arrive_in_vectors():
    a, b, c = operands("i4 64 32, i4 32 64, i4 64 64")
    schedule = ps.trace(matmul, a, b, c).schedule().map_elementwise(block=[64, 64], thread=[16, 16], step=[1, 1])
    schedule = (
        schedule.tile(k=16).stage("C", scope="register", at="j.step").stage("A", "B", scope="shared", at="k.tile")
    )
    expected, traffic = c + a @ b, schedule.compile(target="sim").traffic(a, b, c)
    np.testing.assert_array_equal(c, expected)
    assert (16 * traffic.load_widths[16], traffic.bank_conflicts) == (a.nbytes + b.nbytes, 0)
