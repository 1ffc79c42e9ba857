"""Inputs for reductions, and a comparison with NumPy that allows for another order of the terms."""

import functools

import numpy as np

import polysched as ps
from polysched.checking.samples import copied_arguments

# With one multiprocessor, small inputs get the schedules of large ones.
SMALL_DEVICE = ps.Device(multiprocessors=1)


def values(*shape, dtype="f4", seed=0):
    numbers = np.random.default_rng([seed, *shape]).standard_normal(shape)
    kind = np.dtype(dtype).kind
    return (
        numbers > -2
        if kind == "b"
        else numbers.astype(dtype)
        if kind == "f"
        else (numbers * 30).astype("i8").astype(dtype)
    )


def agree(function, *args, specs=None, device=None, schedule=None):
    """The schedule, by default the automatic one, and a counted run that has given what NumPy gives in float64."""
    schedule = schedule or ps.trace(function, *(specs or args)).auto(target="sim", device=device)
    ours, plain = copied_arguments(args), copied_arguments(args)
    wide = [a.astype("f8") if np.asarray(a).dtype.kind == "f" else a for a in copied_arguments(args)]
    counted = _module(schedule).traffic(*ours)
    with np.errstate(all="ignore"):
        runs = (counted.result, ours), (function(*plain), plain), (function(*wide), wide)
    outcomes = [_arrays(result) + _arrays(tuple(after)) for result, after in runs]
    for found, typed, exact in zip(*outcomes, strict=True):
        assert (found.dtype, found.shape) == (typed.dtype, typed.shape)
        if found.dtype.kind != "f":
            np.testing.assert_array_equal(found, typed)
        else:
            coarsest = max(np.finfo(a.dtype).eps for a in (found, *_arrays(args)) if a.dtype.kind == "f")
            tolerance, scale = (
                coarsest * (4 if coarsest > 1e-4 else 200),
                np.abs(exact[np.isfinite(exact)]).max(initial=1e-30),
            )
            np.testing.assert_allclose(found, exact, rtol=tolerance, atol=tolerance * scale)
    return schedule, counted


@functools.lru_cache(maxsize=1)
def _module(schedule):
    return schedule.compile(target="sim")


def _arrays(result):
    return [] if result is None else [np.asarray(x) for x in (result if isinstance(result, tuple) else [result])]
