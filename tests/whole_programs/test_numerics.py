"""NumPy's ufuncs on edge values, the whole way through: on the simulator, the host, and any GPU."""

import numpy as np
import pytest

import polysched as ps
from polysched.model.dtypes import is_float
from polysched.model.expressions import UFUNCS
from tests.support.values import INEXACT, REAL_DTYPES, edge_values, mismatches

# NumPy's own choice between two zeros varies with the dtype and the machine.
EITHER_ZERO = {"fmax", "fmin", "maximum", "minimum", "nextafter", "sign"}


def ufuncs_on(dtype):
    for name in sorted(UFUNCS):
        ufunc = getattr(np, name)
        if not is_float(dtype) and name in ("power", "reciprocal"):  # Some of the edge values have no result.
            continue
        try:
            if ufunc.resolve_dtypes((dtype,) * ufunc.nin + (None,))[:-1] == (dtype,) * ufunc.nin:
                yield ufunc
        except TypeError:
            continue


@pytest.mark.parametrize("dtype", REAL_DTYPES.values(), ids=REAL_DTYPES)
def test_every_ufunc_gives_numpys_values(dtype, target):
    ufuncs = tuple(ufuncs_on(dtype))

    def everything(a, b):
        return [ufunc(a) if ufunc.nin == 1 else ufunc(a, b) for ufunc in ufuncs]

    a, b = (x.ravel() for x in np.meshgrid(edge_values(dtype), edge_values(dtype)))
    with np.errstate(all="ignore"):
        expected = everything(a, b)
    # On the host each keeps a loop of its own, so that those which have a vector form use it.
    run = (
        ps.trace(everything, a, b).schedule().compile(target) if target == "cpu" else ps.jit(everything, target=target)
    )
    for ufunc, ours, theirs in zip(ufuncs, run(a, b), expected, strict=True):
        name = ufunc.__name__
        wrong = mismatches(ours, theirs, exact=name not in INEXACT, signed_zeros=name not in EITHER_ZERO)
        if name.startswith("logaddexp") and target != "sim":  # Near 0 they cancel, which shows the last bit of log1p.
            wrong[wrong] = ~(np.abs(ours[wrong] - theirs[wrong]) <= np.spacing(dtype.type(1)))
        assert not wrong.any(), f"{name}({a[wrong][0]}, {b[wrong][0]}) is {ours[wrong][0]}, not {theirs[wrong][0]}"
