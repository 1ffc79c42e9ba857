"""`halo`, held against what it promises: with that overlap, blocks give the whole result, and with less they do not."""

import pickle

import dask.array as da
import numpy as np
import pytest

import polysched as ps
from tests.support.stencils import harris


def elementwise(x):
    return 2 * x + 1


def smooth(x):
    y = x.copy()
    y[1:-1, 2:-2] = x[:-2, 2:-2] + x[2:, 2:-2] + x[1:-1, :-4] + x[1:-1, 4:]
    return y


def three_sweeps(x):
    u = x.copy()
    for _ in range(3):
        u[1:-1, 1:-1] = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, 1:-1]
    return u


def framed(x):
    y = x.copy()
    y[:3] = 7
    y[:, -2:] = 9
    return y


def padded(x):
    wide = np.pad(x, ((2, 2), (0, 1)))
    return wide[:-4, :-1] + wide[4:, 1:]


def clamped(x):
    y = np.empty_like(x)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            y[i, j] = x[max(i - 2, 0), j] - x[i, min(j + 1, x.shape[1] - 1)]
    return y


def window(x):
    y = np.zeros_like(x)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            total = 0.0
            for k in range(-3, 4):
                if 0 <= i + k < x.shape[0]:
                    total += x[i + k, j] * (k + 5)
            y[i, j] = total
    return y


def insulated(x):
    u = x.copy()
    for _ in range(2):
        u[1:-1] = u[:-2] + u[2:]
        u[0], u[-1] = u[1], u[-2]
    return u


def in_blocks(function, x, depth, trim=True):
    blocks = da.from_array(x, chunks=(12, 13))
    mapped = blocks.map_overlap(function, depth=depth, boundary="none", trim=trim, meta=x[:0, :0])
    return np.block([[part.compute(scheduler="sync") for part in row] for row in mapped.to_delayed()])


X = np.random.default_rng(0).uniform(1, 2, (36, 39))


@pytest.mark.parametrize("example", ["f64[M,N]", X], ids=["symbols", "example"])
@pytest.mark.parametrize(
    ("function", "depths"),
    [
        (elementwise, (0, 0)),
        (smooth, (1, 2)),
        (three_sweeps, (3, 1)),
        (framed, (3, 2)),
        (padded, (2, 1)),
        (clamped, (2, 1)),
        (window, (3, 0)),
        (insulated, (2, 0)),
    ],
)
def test_the_depth_is_enough_and_none_of_it_is_spare(function, depths, example):
    halo = ps.trace(function, example).halo()
    assert halo == dict(enumerate(depths))
    np.testing.assert_allclose(in_blocks(function, X, halo), function(X))
    for axis in (axis for axis, depth in halo.items() if depth):
        assert not np.allclose(in_blocks(function, X, halo | {axis: halo[axis] - 1}), function(X))


@pytest.mark.parametrize(("function", "depth"), [(harris, {0: 2, 1: 2}), (lambda x: x[1:] - x[:-1], {0: (0, 1), 1: 0})])
def test_a_result_without_its_edges_needs_no_trimming(function, depth):
    assert ps.trace(function, "f64[M,N]").halo() == depth
    np.testing.assert_allclose(in_blocks(function, X, depth, trim=False), function(X))


def sweeps(u, steps):
    for _ in range(steps):
        u[1:-1] = u[:-2] + u[2:]


def relax(u):
    for i in range(1, len(u)):
        u[i] += u[i - 1]


def every_other(x):
    y = x.copy()
    y[::2] = 0
    return y


@pytest.mark.parametrize("example", ["f64[M,N]", X], ids=["symbols", "example"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.sum(axis=0),
        lambda x: x - x[0],
        lambda x: np.cumsum(x, axis=0),
        lambda x: np.roll(x, 1, axis=0),
        lambda x: x[::-1] + 1,
        lambda x: x[::2] + 1,
        lambda x: x * np.arange(len(x))[:, None],
        relax,
        every_other,
    ],
)
def test_an_axis_that_cannot_be_cut_is_refused_and_the_other_is_not(function, example):
    program = ps.trace(function, example)
    with pytest.raises(ps.Unsupported, match="halo along axis 0, where"):
        program.halo()
    assert program.halo(axes=[-1]) == {1: 0}


def test_what_depends_on_a_size_is_refused():
    assert ps.trace(sweeps, "f64[N]", 100).halo() == {0: 100}
    for program in ps.trace(sweeps, "f64[N]", "size"), ps.trace(lambda x: x / len(x), "f64[N]"):
        with pytest.raises(ps.Unsupported, match=r"grows with a size|axis's length"):
            program.halo()
    with pytest.raises(ps.Unsupported, match="same place"):
        ps.trace(lambda x: x.T + 1, "f64[M,N]").halo()


@pytest.mark.parametrize("example", ["f64[40,8]", X], ids=["fixed", "example"])
def test_a_length_that_became_a_number_is_refused_too(example):
    program = ps.trace(lambda x, scale=2.0: scale * x / len(x), example)
    assert program.halo(axes=[1]) == {1: 0}
    with pytest.raises(ps.Unsupported, match="axis's length"):
        program.halo(axes=[0])
    with pytest.raises(ps.Unsupported, match="pickled"):
        pickle.loads(pickle.dumps(program)).halo(axes=[0])


def test_arguments_of_other_shapes_are_given_whole():
    def convolve(weights, x, bias):
        y = x + bias
        for k in range(5):
            y[2:-2] += weights[k] * x[k : len(x) - 4 + k]
        return y

    program = ps.trace(convolve, "f32[5]", "f32[M,N]", "f32[N]")
    assert program.halo("x", axes=[0]) == {0: 2}
    with pytest.raises(ps.Unsupported, match="reads bias, which is not cut"):
        program.halo("x")
    for arguments, options in (["z"], {}), (["x", "bias"], {}), (["x"], {"axes": [2]}), (["x"], {"axes": 0}):
        with pytest.raises(ps.ArgumentError):
            program.halo(*arguments, **options)
