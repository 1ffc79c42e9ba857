"""On the host, a product that feeds folds is never stored whole, however the source spells it."""

import numpy as np
import pytest

import polysched as ps
from polysched.lower.cpu.lower import lower

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def in_place(q, k, v):
    s = q @ k.T
    s[~np.tri(*s.shape, dtype=bool)] = -np.inf
    s -= s.max(1, keepdims=True)
    np.exp(s, out=s)
    s /= s.sum(1, keepdims=True)
    return s @ v


def search(q, k, v):
    found = np.empty(len(q), np.int64)
    for i in range(len(q)):
        best, at = np.float32(np.inf), -1
        for j in range(len(k)):
            distance = np.float32(0)
            for c in range(q.shape[1]):
                distance += (q[i, c] - k[j, c]) ** 2
            if distance < best:
                best, at = distance, j
        found[i] = at
    return found


def nearest(q, k, v):
    return ((q[:, None] - k) ** 2).sum(-1).argmin(1)


def total(q, k, v):
    return np.exp(q @ k.T / 9).mean()


def operands(rows, columns):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in ((rows, 11), (columns, 11), (columns, 9))]


@pytest.mark.parametrize(("function", "reference"), [(in_place, in_place), (search, nearest), (total, total)])
def test_ragged_sizes_agree_with_numpy_in_linear_memory(function, reference):
    schedule = ps.trace(function, "f32[M,11]", "f32[N,11]", "f32[N,9]").auto("cpu")
    assert "fuse_folds" in [step.name for step in schedule.steps]
    module = schedule.compile("cpu")
    for rows, columns in (1, 1), (31, 129), (161, 300), (300, 127):
        q, k, v = operands(rows, columns)
        v[-1, 0] = np.nan
        np.testing.assert_allclose(module(q, k, v), reference(q, k, v), rtol=1e-4, atol=1e-5)

    temporaries = [array for array in lower(schedule._state).memory.arrays.values() if array.role == "temporary"]
    assert max(array.size.evaluate({"M": 10**6, "N": 10**6}) for array in temporaries) <= 10**6


def test_a_long_row_keeps_its_low_bits():
    def weighted(q, k, v):
        s = q @ k.T
        e = np.exp(s - s.max(1, keepdims=True))
        return e / e.sum(1, keepdims=True) @ v

    q, k, v = operands(32, 1 << 18)
    q, v = q / 100, np.full_like(v, 0.1)
    np.testing.assert_allclose(ps.jit(weighted, target="cpu")(q, k, v), 0.1, rtol=3e-5)


def test_neighbours_in_space_are_found_without_their_distances():
    schedule = ps.trace(nearest, "f32[3001,3]", "f32[3001,3]", "f32[1]").auto("cpu")
    assert schedule.estimate().temporary_bytes == 0
    q, k = np.random.default_rng(0).integers(0, 9, (2, 3001, 3)).astype(np.float32)
    np.testing.assert_array_equal(schedule.compile("cpu")(q, k, q[0, :1])[-99:], nearest(q[-99:], k, None))


def test_a_chain_in_a_time_loop_gets_no_time_tiles():
    def smooth(x):
        for _ in range(3):
            x[:] = np.tanh(x @ x.swapaxes(1, 2)) @ x

    steps = [step.name for step in ps.trace(smooth, "f32[8,4096,64]").auto("cpu").steps]
    assert "fuse_folds" in steps and "skew" not in steps


def test_a_perceptron_keeps_its_products_apart():
    schedule = ps.trace(lambda x, a, b: np.maximum(x @ a, 0) @ b, "f32[512,768]", "f32[768,3072]", "f32[3072,768]")
    assert "fuse_folds" not in [step.name for step in schedule.auto("cpu").steps]


def test_a_note_says_why_a_table_is_stored():
    def both_ways(q, k):
        s = q @ k.T
        return s.max(0), s.max(1)

    notes = ps.trace(both_ways, "f32[300,111]", "f32[400,111]").auto("cpu").notes
    assert any(note.startswith("All of s is stored") for note in notes)
