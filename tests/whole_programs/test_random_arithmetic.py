"""Random arithmetic against plain Python, bit for bit: values are reused, nearly equal terms cancel, sizes change."""

import random

import ml_dtypes
import numpy as np
import pytest

import polysched as ps
from polysched.testing.random_programs import function_of
from tests.support.values import mismatches

DTYPES = np.float16, ml_dtypes.bfloat16, np.float32, np.float64
ARITHMETIC = [
    "{0} * {1} + {2}", "{2} - {0} * {1}", "{0} * {0} - {1} * {1}", "{0} * {1} - {1} * {0}", "({0} + {1}) - {0}",
    "{0} * {1} / {1} - {0}", "np.sqrt(abs({0})) * {1} + {2}", "{0} ** 2 - {1}", "-({0} * k) + {1}", "{0} * k",
]  # fmt: skip
ON_ARRAYS = [
    "{0} - {0}.min(1, keepdims=True)", "{0} - {1}.max()", "np.where({0} * k > {1}, {0} * k - {1}, {2})",
    "{0} - np.roll({0}, 1, 1) * k", "np.flip({0}) * {1} - {2}", "({0} * k).astype(np.float32).astype(a.dtype) - {1}",
]  # fmt: skip
ON_SCALARS = [
    "{0} * k if {1} > {2} else {0} - {1} * k",
    "max({0} * k, {1}) - {0} * k",
    "{0} * a.dtype.type(i - j) + {1}",
]


def assignments(rng, forms, names):
    """Each line may read any value before it, so most are read several times."""
    for n in range(rng.randint(3, 6)):
        yield f"t{n} = " + rng.choice(forms).format(*rng.choices(names, k=3))
        names += [f"t{n}"] * 2


def array_function(rng):
    names = ["a", "b"]
    lines = list(assignments(rng, ARITHMETIC + ON_ARRAYS, names))
    return [*lines, f"b -= k * {rng.choice(names)}", f"return {names[-1]}, {rng.choice(names)} * k"]


def loop_function(rng):
    names = ["a[i, j]", "b[i, j]", rng.choice(["a[i, j - 1]", "b[i, j - 1]", "b[i - 1, j]"])]
    body = [*assignments(rng, ARITHMETIC + ON_SCALARS, names), f"b[i, j] = {names[-1]} - k * {rng.choice(names)}"]
    return ["for i in range(1, len(a)):", "    for j in range(1, a.shape[1]):", *(f"        {line}" for line in body)]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", [array_function, loop_function])
def test_arithmetic_has_pythons_bits(kind, seed, target):
    rng, dtype = random.Random(f"{seed} {target}"), DTYPES[seed % len(DTYPES)]
    source = "def f(a, b, k):\n" + "".join(f"    {line}\n" for line in kind(rng))
    print(source)
    function = function_of(source)
    jitted, data = ps.jit(function, target=target), np.random.default_rng(seed)
    for shape in (3, 37), (5, 19):
        a = data.standard_normal(shape).astype(dtype)
        # Equal, or a few units in the last place apart.
        b = (a.astype(float) * (1 + data.integers(-2, 3, shape) * float(ml_dtypes.finfo(dtype).eps))).astype(dtype)
        outcomes = []
        for callee in jitted, function:
            with np.errstate(all="ignore"):
                results = callee(a, written := b.copy(), dtype(0.9))
            outcomes.append([*(results or ()), written])
        for ours, theirs in zip(*outcomes, strict=True):
            assert not mismatches(ours, theirs, signed_zeros=False).any()
