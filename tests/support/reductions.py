"""Inputs for reductions, and a comparison with NumPy that allows for another order of the terms."""

import numpy as np

import polysched as ps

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


def agree(function, *args, specs=None, device=None):
    """The automatic schedule and a counted run of it, which has given what NumPy gives in float64."""
    schedule = ps.trace(function, *(specs or args)).auto(target="sim", device=device)
    ours, plain = ([np.copy(a) for a in args] for _ in range(2))
    wide = [a.astype("f8") if a.dtype.kind == "f" else np.copy(a) for a in args]
    counted = schedule.compile(target="sim").traffic(*ours)
    with np.errstate(all="ignore"):
        outcomes = [_arrays(counted.result) + ours, _arrays(function(*plain)) + plain, _arrays(function(*wide)) + wide]
    for found, typed, exact in zip(*outcomes, strict=True):
        assert (found.dtype, found.shape) == (typed.dtype, typed.shape)
        if found.dtype.kind != "f":
            np.testing.assert_array_equal(found, typed)
        else:
            coarsest = max(np.finfo(a.dtype).eps for a in (found, *args) if a.dtype.kind == "f")
            tolerance, scale = (
                coarsest * (4 if coarsest > 1e-4 else 200),
                np.abs(exact[np.isfinite(exact)]).max(initial=1e-30),
            )
            np.testing.assert_allclose(found, exact, rtol=tolerance, atol=tolerance * scale)
    return schedule, counted


def _arrays(result):
    return [] if result is None else [np.asarray(x) for x in (result if isinstance(result, tuple) else [result])]
