"""Random chains of elementwise operations, reductions and changes of layout, in integers, which match exactly."""

import random

import numpy as np
import pytest

from tests.support.reductions import SMALL_DEVICE, agree, values
from tests.support.stencils import defined

LINKS = [
    "x * 3 + 1",
    "np.maximum(x, -x // 2)",
    "x - x.max({axis}, keepdims=True)",
    "x ^ x.sum({axis}, keepdims=True, dtype=x.dtype)",
    "x + x.argmin({axis}, keepdims=True).astype(x.dtype)",
    "x * (x > x.min())",
    "np.cumsum(x, {axis}, dtype=x.dtype)",
    "np.swapaxes(x, {axis}, -1).copy()",
    "np.flip(x, {axis})",
    "np.roll(x, 3, {axis})",
    "np.pad(x, 1)",
    "np.concatenate([x, x + 1], {axis})",
    "x[..., 1:] - x[..., :-1]",
    "x.sum({axis}, dtype=x.dtype)",
    "np.lib.stride_tricks.sliding_window_view(x, 2, {axis}).min(-1)",
]


def chain(rng):
    shape = [rng.choice([7, 12, 33, 64]) for _ in range(rng.randint(1, 2))]
    shape.insert(rng.randint(0, len(shape)), rng.choice([9, 130, 257, 1028] if len(shape) == 1 else [9, 40]))
    x = result = values(*shape, dtype="i4")
    lines = []
    while len(lines) < 4 and result.ndim:
        lines.append(rng.choice(LINKS).format(axis=rng.randrange(result.ndim)))
        result = eval(lines[-1], {"np": np, "x": result})
    return defined("def f(x):\n" + "".join(f"    x = {line}\n" for line in lines) + "    return x\n"), x


@pytest.mark.parametrize("seed", range(20))
def test_a_chain_agrees_with_numpy(seed):
    function, x = chain(rng := random.Random(seed))
    agree(function, x, device=rng.choice([None, SMALL_DEVICE]))
