"""What the front end makes, scheduled by `auto` and run on the simulator."""

import numpy as np
import pytest

import polysched as ps
from tests.frontend.python import test_loops as loops
from tests.support.tracing import assert_same, copied_arguments, sample


@pytest.mark.parametrize("function", [loops.data_conditions, loops.short_circuits, loops.swapping, loops.counters])
def test_loops_as_their_sizes_change(function):
    jitted = ps.jit(function, target="sim")
    for n in 6, 9, 37:
        ours = sample(n), sample(n, seed=1)
        theirs = copied_arguments(ours)
        assert_same([jitted(*ours), *ours], [function(*theirs), *theirs])


def test_a_jitted_helper_is_traced_through():
    @ps.jit(target="sim")
    def loss(scores, labels):
        return -np.log(softmax(scores)[np.arange(len(labels)), labels]).mean()

    @ps.jit(target="sim")
    def softmax(x):
        e = np.exp(x - x.max(axis=1, keepdims=True))
        return e / e.sum(axis=1, keepdims=True)

    scores, labels = sample(5, 7), np.array([0, 6, -1, 3, 2])
    chosen = np.exp(scores[range(5), labels]) / np.exp(scores).sum(1)
    assert_same(loss(scores, labels), -np.log(chosen).mean())
    with pytest.raises(ps.Error, match="out of bounds"):
        loss(scores, labels + 1)
