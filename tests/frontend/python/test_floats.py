"""Where Python raises for its own numbers, a program raises DataError, and only there."""

import math

import numpy as np
import pytest

import polysched as ps
from polysched.model.expressions import Checked, postorder
from polysched.testing import interpret
from tests.support.tracing import state_of

VALUES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 709.0, 711.0, -711.0, 1e200, 5e-324, math.inf, -math.inf, math.nan]
NAMES = "sqrt log log2 log10 log1p exp expm1 exp2 sin tan asin acos acosh atanh sinh cosh tanh floor ceil trunc"
FUNCTIONS = {
    **{name: (lambda f: lambda x: float(f(x[0])))(getattr(math, name)) for name in NAMES.split()},
    "divide": lambda x: 2 / float(x[0]),
    "floor divide": lambda x: 2.0 // float(x[0]),
    "remainder": lambda x: 2.0 % float(x[0]),
    "fmod": lambda x: math.fmod(x[0], 2) + math.fmod(3, x[0]),
    "square": lambda x: float(x[0]) ** 2,
    "inverse": lambda x: float(x[0]) ** -1,
    "fraction": lambda x: math.pow(x[0], 1.5),
    "exponent": lambda x: 10 ** float(x[0]),
    "base": lambda x: math.log(3, x[0]),
    "int remainder": lambda x: 7 % int(x[0] > 0),
    "shift": lambda x: 7 >> (-1 if x[0] < 0 else 1),
    "stored": lambda x: np.int8(float(x[0])),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_raises_where_python_does(name):
    function = FUNCTIONS[name]
    state = state_of(function, "f64[1]")
    for value in VALUES:
        x = np.array([value])
        try:
            expected = function(x)
        except (ArithmeticError, ValueError):
            with pytest.raises(ps.DataError):
                interpret(state, x)
        else:
            np.testing.assert_allclose(interpret(state, x), expected, rtol=1e-14)


def guarded(x, out):
    for i in range(len(x)):
        if x[i] != 0:
            out[i] = math.sqrt(x[i]) + 1 / float(x[i])


def test_only_a_path_that_is_taken_raises(target):
    jitted, x, out = ps.jit(guarded, target=target), np.tile([4.0, 0.0], 50), np.ones(100)
    jitted(x, out)
    assert out.tolist() == [2.25, 1.0] * 50
    x[77] = -1
    with pytest.raises(ps.DataError, match=r"math\.sqrt"):
        jitted(x, out)


def diffuse(u, dt, dx):
    for i in range(len(u)):
        u[i] *= dt / dx**2 + math.log(dt)


def checks_in(state):
    return [node for node in postorder(s.body.value for s in state.statements.values()) if isinstance(node, Checked)]


def test_the_host_checks_scalar_arguments_before_anything_is_written(target):
    assert not checks_in(state_of(diffuse, "f32[N]", 0.1, 0.1))
    jitted, u = ps.jit(diffuse, target=target), np.ones(3)
    jitted(u, 1.0, 0.5)
    for dt, dx in (1.0, 0.0), (-1.0, 0.5), (1.0, 1e200):
        with pytest.raises(ps.DataError):
            jitted(u, dt, dx)
    assert u.tolist() == [4.0] * 3


def test_a_loop_with_no_iteration_raises_nothing():
    interpret(state_of(diffuse, "f32[N]", 0.1, 0.1), np.ones(0, np.float32), -1.0, 0.0)


def test_what_cannot_raise_is_not_checked():
    def safe(x):
        for i in range(len(x)):
            v = float(x[i])
            x[i] = math.sqrt(v * v + 1) / (1 + math.exp(-abs(v))) + math.log(max(v, 1e-9)) + 1 / (i + 1) + math.sqrt(i)

    assert not checks_in(state_of(safe, "f32[N]"))
