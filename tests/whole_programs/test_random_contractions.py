"""Random einsum specifications, shapes, layouts and operations give exactly what NumPy gives."""

import os
import random

import numpy as np
import pytest

import polysched as ps
from polysched.frontend.trace import trace

# For a longer search, set the variable to the first seed and the end, such as "0 500".
SEEDS = range(*map(int, os.environ.get("CONTRACTION_SEEDS", "0 4").split()))
# Around the lengths of vectors, slices and tiles.
SHORT, LONG = (1, 2, 3, 4, 5), (8, 9, 12, 16, 17, 24, 31, 32, 40, 64, 67, 130)
MOST_TERMS = 400_000
COMBINE = np.multiply, np.add, np.minimum, np.maximum, np.subtract, np.not_equal
REDUCE = np.add, np.minimum, np.maximum


def drawn(generator, count):
    """Labels for `count` operands in a chain and for the result, and the operands: some reversed or transposed."""
    letters = iter("abcdefghijklmnopqrstuvwxyz")
    extents = {"": np.inf}
    batch, *links = ([next(letters) for _ in range(generator.choice([1, 1, 2]))] for _ in range(count + 2))
    while np.prod(list(extents.values())) > MOST_TERMS * 8 ** (count - 2):
        extents = {x: generator.choice(SHORT) for group in (batch, *links) for x in group}
        extents |= {link[0]: generator.choice(LONG) for link in links}
    shared = batch[: generator.randrange(3)]
    terms = [links[n] + links[n + 1] + [x for x in shared if n == 0 or generator.random() < 0.8] for n in range(count)]
    *terms, result = ("".join(generator.sample(own, len(own))) for own in (*terms, links[0] + links[-1] + shared))
    dtype, values, operands = generator.choice(["f4", "f4", "f8", "i4", "i2", "i8"]), np.random.default_rng(0), []
    for term in terms:
        x = values.integers(-2, 3, [extents[label] for label in term]).astype(dtype)
        operands.append(generator.choice([x, x, x, np.asfortranarray(x), x[::-1]]))
    return terms, result, operands


def check(generator, function, operands):
    """At fixed or at symbolic sizes, and for a device that small products fill, or for one that they do not."""
    axes = [(name, axis) for name, x in zip("abc", operands, strict=False) for axis, n in enumerate(x.shape) if n > 1]
    traced = trace(function, operands, {}, symbolic=frozenset(axes if generator.random() < 0.3 else ()), specs=False)
    device = ps.Device(multiprocessors=generator.choice([1, 108]))
    schedule = ps.Program(traced.state, traced.notes).auto(device=device)
    print(*(f"{x.dtype}{x.shape}{x.strides}" for x in operands), schedule.steps, schedule.notes)
    assert "pack" in [step.name for step in schedule.steps]
    np.testing.assert_array_equal(schedule.compile(target="sim")(*operands), function(*operands), strict=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_an_einsum(seed):
    generator = random.Random(seed)
    terms, result, operands = drawn(generator, 3 if seed % 4 == 3 else 2)
    print(specification := f"{','.join(terms)}->{result}")

    def two(a, b):
        return np.einsum(specification, a, b)

    def three(a, b, c):
        return np.einsum(specification, a, b, c)

    check(generator, two if len(terms) == 2 else three, operands)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_broadcast_and_a_reduction(seed):
    generator = random.Random(1000 + seed)
    terms, result, operands = drawn(generator, 2)
    labels = generator.sample(every := sorted(set("".join(terms))), len(every))
    orders = [tuple(term.index(x) for x in labels if x in term) for term in terms]
    new_axes = [tuple(n for n, x in enumerate(labels) if x not in term) for term in terms]
    summed = tuple(n for n, x in enumerate(labels) if x not in result)
    combine, fold = generator.choice(COMBINE), generator.choice(REDUCE)
    print(terms, labels, result, combine, fold)

    def function(a, b):
        left = np.expand_dims(a.transpose(orders[0]), new_axes[0])
        right = np.expand_dims(b.transpose(orders[1]), new_axes[1])
        return fold.reduce(combine(left, right), axis=summed) * 2

    check(generator, function, operands)
