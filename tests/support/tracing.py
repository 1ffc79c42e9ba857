"""Trace a function, run the result on the reference interpreter, and compare with what NumPy makes of the function."""

import numpy as np

from polysched.checking.samples import copied_arguments
from polysched.frontend.trace import trace
from polysched.model.dtypes import HALVES, is_float
from polysched.testing import interpret


def sample(*shape, dtype=np.float32, seed=0):
    """Values with no zeros, of both signs where the dtype has them."""
    generator = np.random.default_rng([seed, *shape])
    dtype = np.dtype(dtype)
    if dtype.kind == "c":
        return (sample(*shape, dtype=float, seed=seed) + 1j * sample(*shape, dtype=float, seed=seed + 99)).astype(dtype)
    if dtype == np.bool_:
        return np.asarray(generator.random(shape) < 0.5)
    sizes = generator.uniform(0.5, 2, shape) if is_float(dtype) else generator.integers(1, 9, shape)
    return np.asarray(sizes * (1 if dtype.kind == "u" else generator.choice([-1, 1], shape))).astype(dtype)


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, tuple | list):
        assert type(found) is type(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (type(found), found.dtype, found.shape) == (type(expected), expected.dtype, expected.shape)
        if expected.dtype.kind == "c":
            tolerance = 2e-5 if expected.itemsize == 8 else 1e-11
            np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)
        elif is_float(expected.dtype):
            tolerance = 4e-2 if expected.dtype in HALVES else 2e-5 if expected.itemsize == 4 else 1e-11
            np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(found, expected)
    elif isinstance(expected, complex):
        np.testing.assert_allclose(complex(found), expected, rtol=1e-11)
    elif isinstance(expected, float):
        np.testing.assert_allclose(float(found), expected, rtol=1e-6)
    else:
        assert found == expected


def agrees(state, function, *args):
    """The state returns what the function does, and leaves the same in its arguments."""
    ours, theirs = copied_arguments(args), copied_arguments(args)
    with np.errstate(all="ignore"):
        expected = function(*theirs)
    found = interpret(state, *ours)
    assert_same(found, expected)
    for pair in zip(ours, theirs, strict=True):
        if isinstance(pair[1], np.ndarray):
            assert_same(*pair)
    return found


def state_of(function, *args, **kwargs):
    return trace(function, args, kwargs).state


def all_symbolic(function, args):
    names = function.__code__.co_varnames
    axes = [
        (name, range(a.ndim) if isinstance(a, np.ndarray) else [None]) for name, a in zip(names, args, strict=False)
    ]
    return frozenset((name, axis) for name, each in axes for axis in each)


def check(function, *args):
    """Compare with NumPy at fixed sizes and with every size a symbol. Returns the state with fixed sizes."""
    state = trace(function, args, {}, specs=False).state
    agrees(state, function, *args)
    agrees(trace(function, args, {}, symbolic=all_symbolic(function, args), specs=False).state, function, *args)
    return state
