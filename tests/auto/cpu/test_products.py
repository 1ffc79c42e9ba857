"""Products on the host: tiles that follow from its record, symmetry, few rows, and sums along the rows of a matrix."""

import numpy as np
import pytest

import polysched as ps
from polysched.cost.shapes.host_products import HostProduct, blocks, most_terms, register_tiles

AVX2, ARM = ps.Host(32, 16, core_cache_bytes=256 << 10, cores=8), ps.Host(16, 32, 64 << 10, cores=64)


def whole_numbers(*shapes, dtype="f8"):
    """Their sums of products are exact in any order."""
    random = np.random.default_rng(0)
    found = [random.integers(1, 5, shape).astype(dtype) for shape in shapes]
    return [x + 1j * x[::-1] if x.dtype.kind == "c" else x for x in found]


def product(a, b):
    return a @ b


def steps_of(schedule):
    return [step.name for step in schedule.steps]


@pytest.mark.parametrize(("host", "tile"), [(ps.Host(), (6, 32)), (AVX2, (6, 8)), (ARM, (6, 8))])
def test_a_tile_fills_the_registers_and_its_panels_the_caches(host, tile):
    shape = HostProduct(1, 4800, 4800, 4800, 8)
    assert register_tiles(host, shape)[0] == tile
    terms = most_terms(host, shape, tile[0])
    down, across = blocks(host, shape, tile, terms)
    assert host.core_cache_bytes / 8 < 8 * terms * across * tile[1] <= host.core_cache_bytes / 2
    assert 8 * terms * tile[0] <= host.first_cache_bytes / 3
    assert 4800**2 / (down * across * tile[0] * tile[1]) >= 2 * host.cores


@pytest.mark.parametrize(("host", "dtype"), [(AVX2, "f8"), (ARM, "f4"), (ps.Host(), "c16"), (ps.Host.present(), "i2")])
def test_the_steps_for_any_host_replay_and_are_right_here(host, dtype):
    a, b = whole_numbers((301, 277), (277, 413), dtype=dtype)
    program = ps.trace(product, a, b)
    module = program.replay(program.auto(device=host).steps.to_json()).compile(target="cpu")
    assert all(name in module.source for name in ("a_panel", "b_panel", "out_tile", "omp parallel"))
    np.testing.assert_array_equal(module(a, b), a @ b)


def test_the_bits_do_not_depend_on_the_cores():
    a, b = np.random.default_rng(0).random((2, 300, 300))
    few, many = (ps.jit(product, device=ps.Host(cores=cores)) for cores in (1, 64))
    assert few.schedule(a, b) != many.schedule(a, b) and many.schedule(a, b).estimate().on.cores == 64
    np.testing.assert_array_equal(few(a, b), many(a, b))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ps.Host(vector_bytes=24), "16, 32 or 64"),
        (lambda: ps.Host(cores=0), "cores must be a positive integer"),
        (lambda: ps.jit(product, target="sim", device=ps.Host()), 'for target "cpu"'),
    ],
)
def test_a_bad_host_is_refused(make, words):
    with pytest.raises(ps.ArgumentError, match=words):
        make()


def distances(x):
    return ((x[:, None, :] - x[None, :, :]) ** 2).sum(-1)


@pytest.mark.parametrize("function", [lambda x: x.T @ x, distances])
def test_half_of_a_symmetric_matrix_is_computed(function):
    schedule = ps.trace(function, "f64[M,N]").auto(target="cpu")
    assert "mirror" in steps_of(schedule)
    module = schedule.compile(target="cpu")
    for shape in (0, 3), (1, 1), (33, 31), (301, 290):
        (x,) = whole_numbers(shape)
        np.testing.assert_array_equal(module(x), function(x))


def adds_to_what_was_there(x, c):
    for i in range(9):
        for j in range(9):
            c[i, j] += x[0, i] * x[0, j]


def fills_a_part(x, c):
    for i in range(9):
        for j in range(8):
            c[i, j] = x[0, i] * x[0, j]


def scales_one_side(x, c):
    for i in range(9):
        for j in range(9):
            c[i, j] = 0.3 * x[0, i] * x[0, j]


def subtracts(x, c):
    for i in range(9):
        for j in range(9):
            c[i, j] = x[0, i] - x[0, j]


def reads_its_result(x, c):
    for i in range(9):
        for j in range(9):
            c[i, j] = c[0, i] * c[0, j]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (adds_to_what_was_there, "a first value"),
        (fills_a_part, "another value"),
        (scales_one_side, "another value"),
        (subtracts, "another value"),
        (reads_its_result, "only its own element"),
    ],
)
def test_mirror_refuses_what_is_not_symmetric_to_the_bit(function, words):
    assert words in str(ps.trace(function, "f64[1,9]", "f64[9,9]").schedule().why_not("mirror", "i"))


def by_columns(x):
    out = np.zeros((x.shape[1], x.shape[1]))
    for i in range(x.shape[1]):
        out[i, i:] = x[:, i] @ x[:, i:]
    return out


def test_a_product_over_slices_gets_tiles():
    (x,) = whole_numbers((70, 101))
    module = ps.jit(by_columns, target="cpu").module(x)
    assert "stays in registers" in repr(module)
    np.testing.assert_array_equal(module(x), np.triu(x.T @ x))


@pytest.mark.parametrize("turned", [False, True])
def test_few_rows_read_a_large_operand_as_it_lies(turned):
    a, b = whole_numbers((9, 2101), (301, 2101) if turned else (2101, 301), dtype="f4")
    module = ps.jit(product, target="cpu").module(a, b := b.T if turned else b)
    assert "b_panel" not in module.source and "stays in registers" in repr(module)
    np.testing.assert_array_equal(module(a, b), a @ b)


@pytest.mark.parametrize("function", [lambda a, x, y: (a @ x) @ a, lambda a, x, y: np.concatenate([y @ a, a @ x])])
def test_sums_along_rows_take_several_at_once_and_read_the_matrix_once(function):
    arguments = whole_numbers((1031, 9001), 9001, 1031, dtype="i4")
    schedule = ps.trace(function, *arguments).auto(target="cpu")
    assert "split_tail" in steps_of(schedule)
    assert sum(kernel.memory_bytes for kernel in schedule.estimate().kernels) < 1.3 * arguments[0].nbytes
    np.testing.assert_array_equal(schedule.compile(target="cpu")(*arguments), function(*arguments))


def test_few_rows_keep_their_accuracy_at_any_depth():
    module = ps.trace(product, "f32[4,K]", "f32[K,N]").auto(target="cpu").compile(target="cpu")
    for depth in 0, 2049, 400_000:
        a, b = np.full((4, depth), 0.1, np.float32), np.ones((depth, 70), np.float32)
        np.testing.assert_allclose(module(a, b), np.full((4, 70), 0.1 * depth), 2e-5)
