"""Actions that run side by side."""

import threading

import pytest

from polysched.process.threads import side_by_side


def test_side_by_side_waits_for_every_action_and_raises_a_failure():
    both, done = threading.Barrier(2, timeout=60), []

    def failing():
        both.wait()
        raise KeyError("planted")

    with pytest.raises(KeyError, match="planted"):
        side_by_side([both.wait, failing, lambda: done.append(1)])
    assert done == [1]
