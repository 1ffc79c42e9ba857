"""NumPy's functions that are about complex numbers. Each takes real ones too."""

import math
from typing import Any

import numpy as np

from polysched.frontend.numpy.dtype_views import of_one_type, part_of
from polysched.frontend.numpy.ufuncs import call_ufunc
from polysched.frontend.tracing.conversions import tensor
from polysched.frontend.tracing.dtype_rules import dtype_of
from polysched.frontend.tracing.handlers import handles
from polysched.frontend.tracing.queries import is_traced
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import scalar
from polysched.model.dtypes import is_complex
from polysched.model.expressions import apply


@handles(".conj", ".conjugate")
def _conjugate(recorder: Recorder, a: Any) -> Any:
    """Unlike the ufunc, the method gives a real array itself."""
    z = of_one_type(recorder, a)
    if not is_traced(z):
        return z.conjugate()
    if not is_complex(dtype_of(z)):
        return part_of("real", recorder, z)
    return scalar(recorder, apply("conjugate", z.at()), z.weak) if z.scalar else call_ufunc(recorder, np.conjugate, z)


@handles(np.angle)
def _angle(recorder: Recorder, z: Any, deg: bool = False) -> Any:
    z = tensor(recorder, z)
    angle = call_ufunc(recorder, np.arctan2, *((z.imag, z.real) if is_complex(z.dtype) else (0, z)))
    return angle * (180 / math.pi) if deg else angle


@handles(np.iscomplexobj, bind=True)
@handles(np.isrealobj, bind=False)
def _has_complex_type(wanted: bool, recorder: Recorder, x: Any) -> bool:
    return is_complex(tensor(recorder, x).dtype) == wanted


@handles(np.isreal)
def _isreal(recorder: Recorder, x: Any) -> Any:
    return call_ufunc(recorder, np.equal, tensor(recorder, x).imag, 0)


@handles(np.iscomplex)
def _iscomplex(recorder: Recorder, x: Any) -> Any:
    x = tensor(recorder, x)
    found = call_ufunc(recorder, np.not_equal, x.imag, 0)
    return found if is_complex(x.dtype) else found.copy()  # For real numbers, NumPy's result is in C order.
