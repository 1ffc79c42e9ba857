"""`np.vectorize(math.erf)`, which is how NumPy alone spells the error function."""

import math

import numpy as np
import pytest

import polysched as ps


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erf_of_float32_is_computed_in_the_dtype_that_is_asked_for(dtype):
    erf, x = np.vectorize(math.erf, otypes=[dtype]), np.linspace(-3, 3, 41, dtype=np.float32)
    module = ps.jit(lambda x: erf(x), target="sim").module(x)
    np.testing.assert_allclose(module(x), erf(x), rtol=8 * np.finfo(dtype).eps, strict=True)
    assert ("erff(" in module.source) == (dtype is np.float32)
