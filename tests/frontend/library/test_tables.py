"""Bisection and histograms, compiled, against NumPy. `numpy/test_library.py` has the dtypes and the layouts."""

import numpy as np
import pytest

import polysched as ps
from polysched.testing import interpret
from tests.support.tracing import agrees, assert_same, sample, state_of


def searches(table, x):
    left, right = np.searchsorted(table, x), np.searchsorted(table, x, "right")
    return left, right, np.digitize(x, table[::-1])


def test_tables_of_any_length_are_searched(target):
    run = ps.trace(searches, "f32[N]", "f32[M]").auto(target=target).compile(target=target)
    for length in 0, 1, 2, 7, 8, 9, 300:
        table = np.sort(np.round(sample(length), 2))
        x = np.concatenate([table[:40], sample(20), np.float32([-np.inf, np.inf, np.nan])])
        assert_same(run(table, x), searches(table, x))


def instances(state, **sizes):
    """How many times the statement that runs most often does so."""
    values = state.sizes.complete(sizes)
    domains = [statement.domain for statement in state.statements.values()]
    for name, value in values.items():
        fixed = f"[{name}] -> {{ : {name} = {value} }}"
        domains = [domain.intersect_params(type(domain)(fixed)) for domain in domains]
    return max(domain.count_val().to_python() for domain in domains)


def one_by_one(table, x):
    for i in range(len(x)):
        x[i] = np.interp(x[i], table, table)


@pytest.mark.parametrize("function", [searches, one_by_one])
def test_a_value_costs_the_logarithm_of_the_length(function):
    assert instances(state_of(function, "f64[N]", "f64[M]"), N=1000, M=500) == 500 * 10


def test_a_table_that_a_loop_changes_is_checked_in_each_iteration():
    def growing(table, x):
        for i in range(len(x)):
            table[-1] = x[i] + np.searchsorted(table, x[i]) + np.searchsorted(table[:i], 1.5, sorter=np.arange(i))

    state = state_of(growing, "f64[3]", "f64[3]")
    agrees(state, growing, np.array([1.0, 2, 3]), np.array([4.0, 3, 5]))
    with pytest.raises(ps.DataError, match="out of order"):
        interpret(state, np.array([1.0, 2, 3]), np.array([4.0, -9, 5]))


def test_a_table_that_no_iteration_searches_is_not_checked():
    def if_positive(table, x):
        for i in range(len(x)):
            if x[i] > 0:
                x[i] = np.searchsorted(table[0], x[i])

    state = state_of(if_positive, "f64[1,N]", "f64[M]")
    for x in [], [-1, -2]:
        agrees(state, if_positive, np.array([[2.0, 1]]), np.array(x, float))


def histograms(x, weights):
    return np.histogram(x, 10), np.histogram(x, 7, (-0.3, 0.4), weights=weights)


def test_a_value_on_an_edge_goes_where_numpy_puts_it(target):
    edges = np.concatenate([np.linspace(-1.1, 0.9, 11, dtype=np.float32), np.linspace(-0.3, 0.4, 8, dtype=np.float32)])
    x = np.clip(np.concatenate([edges, np.nextafter(edges, 9), np.nextafter(edges, -9)] * 9), edges[0], edges[10])
    schedule = ps.trace(histograms, x, weights := np.abs(sample(len(x)))).auto(target=target)
    run = schedule.compile(target=target)
    for data in x, np.full_like(x, 0.4):
        found, expected = run(data, weights), histograms(data, weights)
        assert_same(found, expected)
        assert [pair[1].tobytes() for pair in found] == [pair[1].tobytes() for pair in expected]


@pytest.mark.parametrize("target", ["cuda", "cpu"])
@pytest.mark.parametrize("bins", [100, [0, 1, 2, 4, 8, 16]])
def test_a_histogram_is_shared_out(target, bins):
    state = ps.trace(lambda x: np.histogram(x, bins)[0], "f32[1000,1000]").auto(target=target)._state
    readers = [name for name, each in state.statements.items() if any(access.array == "x" for access in each.accesses)]
    assert all(any(loop.binding for loop in state.places_of(name)[0].loops) for name in readers)


def test_the_host_shares_out_a_number_of_bins_that_has_changed():
    count, x = ps.jit(lambda x, bins: np.histogram(x, bins, (-2, 2))[0], target="cpu"), sample(300_000)
    for bins in 10, 12:
        assert_same(count(x, bins), np.histogram(x, bins, (-2, 2))[0])
    module = count.module(x, 12)
    assert "omp parallel for" in module.source and module.source == count.module(x, 13).source
    with pytest.raises(ps.ArgumentError, match="bins"):  # The copies would grow with it.
        module(x, 5000)


def test_a_search_compares_in_the_dtype_that_numpy_promotes_to():
    table, values = np.array([2**53, 2**53 + 1]), np.array([2**53 + 1], np.uint64)
    assert_same(ps.jit(lambda a, v: np.searchsorted(a, v), target="cpu")(table, values), np.searchsorted(table, values))


@pytest.mark.parametrize("rows", [0, 13])
def test_equalising_an_image(rows):
    def equalised(image):
        density, edges = np.histogram(image.flatten(), 256, density=True)
        levels = density.cumsum()
        return np.interp(image.flatten(), edges[:-1], 255 * levels / levels[-1]).reshape(image.shape)

    image = sample(rows, 5, dtype=np.uint8)
    with np.errstate(all="ignore"):
        assert_same(ps.jit(equalised, target="sim")(image), equalised(image))
