"""Loops that rebind containers, or assign to their entries, stay loops."""

import copy
import dataclasses
from typing import NamedTuple

import numpy as np
import pytest

import polysched as ps
from polysched.testing import interpret
from tests.support.tracing import assert_same, sample, state_of


class Motion(NamedTuple):
    position: object
    speed: object


@dataclasses.dataclass
class System:
    motion: Motion
    width: int
    time: float = 0.0
    previous: object = None

    def step(self):
        position, speed = self.motion
        self.previous = position
        self.motion = Motion(position + 0.1 * speed, speed - 0.1 * position + np.ones(self.width))
        self.time += 0.1


def rebinds(x, n):
    system = System(Motion(x, -x), len(x))
    for _ in range(n):
        position, speed = system.motion
        system = dataclasses.replace(system, motion=Motion(speed, position + speed / 9), time=system.time + 1)
    return system.motion.position, system.time, np.zeros(system.width)


def calls_a_method(x, n):
    system = System(Motion(x, -x), len(x))
    for _ in range(n + 1):
        system.step()
    return system.motion.speed, system.time, system.previous


def swaps(x, n):
    grids = {"old": x.copy(), "new": x.copy()}
    for _ in range(n):
        grids["new"][1:] = grids["old"][:-1] + 1
        grids["old"], grids["new"] = grids["new"], grids["old"]
    return grids


def counts(x, n):
    totals = {"count": 0, "sums": [0.0, 1.0], "name": "totals"}
    for _ in range(n):
        for value in x:
            totals["count"] += 1
            totals["sums"][0] += value
        for k in range(2):
            totals["sums"][k] *= 0.5
    return totals


def searches(x, n):
    best, least = (-1, -1), np.inf
    for i in range(n):
        for j in range(len(x)):
            if x[j] * (i - 2) < least:
                best, least = (i, j), x[j] * (i - 2)
    return best


def converges(x, n):
    state = {"x": x, "steps": 0}
    while np.abs(state["x"]).max() > 1 / (n + 1):
        state = {"x": state["x"] / 2, "steps": state["steps"] + 1}
    return state


def keeps_the_last(x, n):
    pair = None
    for i in range(n + 1):
        pair = x * i, {"i": i}
    return pair


@pytest.mark.parametrize("function", [rebinds, calls_a_method, swaps, counts, searches, converges, keeps_the_last])
def test_a_loop_of_any_length_carries_the_leaves(function):
    state, x = state_of(function, "f64[N]", "size"), sample(4, dtype=float)
    for n in 0, 1, 2, 5:
        assert_same(interpret(state, x, n), function(x, n))


def test_descent_on_the_callers_parameters(target):
    def descend(parameters, x):
        for _ in range(300):
            error = x * parameters["w"] + parameters["b"] - 1
            for name, slope in ("w", error * x), ("b", error.mean()):
                parameters[name] = parameters[name] - 0.01 * slope

    ours, x = {"w": sample(5, dtype=float), "b": 0.5}, sample(5, dtype=float, seed=1)
    theirs = copy.deepcopy(ours)
    ps.jit(descend, target=target)(ours, x)
    descend(theirs, x)
    np.testing.assert_allclose(np.append(ours["w"], ours["b"]), np.append(theirs["w"], theirs["b"]), rtol=1e-10)


def grows(x):
    items = (x,)
    for _ in range(12):
        items = (*items, items[-1] + 1)
    return items


def computes_a_shape(x):
    shape = [0, 1]
    for _ in range(12):
        shape[0] += 1
    return np.zeros(shape) + x[0]


def changes_the_result(x):
    first = state = {"x": x}
    for _ in range(12):
        state = {"x": state["x"] + 1}
    state["y"], first["z"] = x, -x
    return state, first


@pytest.mark.parametrize("function", [grows, computes_a_shape, changes_the_result])
def test_what_needs_python_still_has_it(function):
    assert_same(interpret(state_of(function, "f32[2]"), sample(2)), function(sample(2)))


def test_a_result_that_may_be_the_first_container_cannot_change():
    def function(x, n):
        first = state = {"x": x}
        for _ in range(n):
            state = {"x": state["x"] + 1}
        first["x"] = -x
        return state

    with pytest.raises(ps.Unsupported, match="changing a dict that"):
        state_of(function, "f32[2]", "size")
