"""Rows too long to stay on chip are read once by a chain of folds, which gives NumPy's values."""

import numpy as np
import pytest

import polysched as ps
from tests.support.reductions import SMALL_DEVICE, agree, values

H100 = ps.Device(architecture=90, multiprocessors=132)


def softmax(x):
    e = np.exp(x - x.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)


def statistics(x):
    m = x.max(1)
    return m + np.log(np.exp(x - m[:, None]).sum(1)), x.var(1), x.argmax(1)


def harsh(length, order):
    """Rows with infinities, NaN, ties, huge values, a large mean, and a maximum that moves in every tile."""
    x = values(10, length)
    x[0], x[1, : 2 * length // 3], x[2, [length // 2, -5]], x[3, length // 2] = -np.inf, -np.inf, np.nan, np.inf
    x[4], x[5], x[6], x[7] = x[4] * 1e30, x[5] + 1e4, np.round(x[6]), np.linspace(-300, 300, length)
    return np.asarray(x, order=order)


@pytest.mark.parametrize(
    ("length", "order", "device", "launches"), [(41_003, "C", SMALL_DEVICE, 1), (9001, "F", H100, 2)]
)
def test_infinities_nan_and_ties_come_out_as_in_numpy(length, order, device, launches):
    x = harsh(length, order)
    counted = ps.trace(statistics, x).auto("sim", device).compile("sim").traffic(x)
    with np.errstate(all="ignore"):
        for found, expected in zip(counted.result, statistics(x), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert (counted.launches, counted.bytes_by_array["x"]) == (launches, x.nbytes)


@pytest.mark.gpu
def test_the_same_through_the_driver():
    x = harsh(1201, "F")
    with np.errstate(all="ignore"):
        for found, expected in zip(ps.jit(statistics, target="cuda")(x), statistics(x), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_chunks_of_several_axes_at_symbolic_sizes():
    jitted = ps.jit(lambda x: np.maximum(x, 0).var((0, 2, 3)), target="sim", device=H100)
    jitted.schedule(values(8, 3, 100, 102))
    x = values(9, 2, 99, 101)
    _, counted = agree(lambda x: np.maximum(x, 0).var((0, 2, 3)), x, schedule=jitted.schedule(x))
    assert (counted.launches, counted.bytes_by_array["x"]) == (2, x.nbytes)


def test_a_long_softmax_reads_its_rows_again_only_to_write_them():
    x = values(2, 40_004)
    schedule, counted = agree(softmax, x, device=SMALL_DEVICE)
    assert (counted.launches, counted.global_bytes) == (1, 3 * x.nbytes)
    assert "read again after their folds" in str(schedule.notes)


def test_a_cross_entropy_computes_only_the_probabilities_that_its_labels_pick():
    def loss(x, labels):
        return -np.log(softmax(x)[np.arange(len(x)), labels]).mean()

    x, labels = values(3, 40_003), np.array([5, -1, 40_000])
    schedule, counted = agree(loss, x, labels, device=SMALL_DEVICE)
    assert counted.global_bytes < 1.01 * x.nbytes
    with pytest.raises(ps.DataError):
        schedule.compile("sim")(x, labels + 3)


def test_folds_with_no_repair_come_apart_and_say_why():
    program = ps.trace(lambda x: np.abs(x - x.mean(1, keepdims=True)).sum(1), "f32[8,4000000]")
    schedule = program.auto("sim", H100)
    assert schedule.estimate().launches == 4 and "knows no repair for absolute" in str(schedule.notes)


def test_the_sum_of_mean_and_var_is_taken_once():
    def shuffles(function):
        schedule, _ = agree(function, values(9, 500))
        return schedule.compile("sim").source.split("__global__")[1].count("__shfl")

    assert shuffles(lambda x: (x.mean(1), x.var(1))) == shuffles(lambda x: x.var(1))
