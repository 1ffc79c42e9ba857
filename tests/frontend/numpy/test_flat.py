"""`.flat`, `np.resize` and `np.ndarray(shape)`."""

import numpy as np
import pytest

from polysched.errors import Unsupported
from tests.support.tracing import check, sample, state_of


def iterating(a, k):
    total, out = np.float32(0), np.ndarray(a.size, dtype=a.dtype)
    for value in a.flat:
        total = total / 2 + value
    for n, (first, second) in enumerate(zip(a.flat, a.T.flat, strict=True)):
        out[n] = first - second
    return total, out, max(v for v in a.flat), sum(a.flat), np.sum(a.flat), len(a.flat), np.array(a.flat)


def indexing(a, k):
    elements = a.flat
    before = elements[1:6:2]
    a[...] += 1
    return before, elements[-1], elements[k], elements[k[0, 0]], a.flat[a.argmax()], a.flat > 0, a.flat == a.flat[2]


def assigning(a, k):
    filled, counted = np.ndarray((3, 4), np.int32), np.ndarray(shape=[2, 5], order="F")
    filled.flat = k
    counted.flat[:] = a
    a.flat[:: a.shape[1] + 1] += 1
    a.flat[k] = [7, 8, 9]
    a.flat[3:7] = k
    for n in range(a.size):
        a.flat[n] *= n
    return filled, counted, np.resize(a, (5, 4)), np.resize(k, 3)


@pytest.mark.parametrize("function", [iterating, indexing, assigning])
@pytest.mark.parametrize("a", [sample(3, 4), sample(4, 3).T, sample(6, 5)[::-2, 1:]], ids=["C", "F", "strided"])
def test_flat_goes_in_c_order(function, a):
    check(function, a, np.array([[5, 0], [-1, 9]]))


def test_a_second_pass_over_one_iterator_is_refused():
    def twice(a):
        elements = a.flat
        return sum(elements) + sum(elements)

    with pytest.raises(Unsupported, match="reusing an iterator"):
        state_of(twice, sample(3, 4))
