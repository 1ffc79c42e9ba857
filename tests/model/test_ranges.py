import itertools
import random

import numpy as np

from polysched.model.index import at_least, delinearize, index, maximum, minimum, select
from polysched.model.ranges import Ranges

VALUES = {"g": range(6), "s": range(4), "d": range(-3, 3), "N": range(4, 13, 4)}
KNOWN = Ranges({name: (values[0], values[-1]) for name, values in VALUES.items()}, {"N": 4})
g, s, d, N = map(index, VALUES)


def expression(rng, depth):
    if depth == 0:
        return rng.choice([g * 4 + s, g, s, d, N, index(rng.randint(-5, 9))])
    a, b = expression(rng, depth - 1), expression(rng, rng.randrange(depth))
    by = rng.choice([N, d * 2 + 1, index(2), index(4), index(12), index(7)])
    return rng.choice(
        [a + b, a - b, a * b, a // by, a % by, minimum(a, b), maximum(a, b), select(at_least(a, b), a, d)]
    )


def test_bounds_divisors_and_simplification_hold_at_every_point():
    rng = random.Random(0)
    points = [dict(zip(VALUES, point, strict=True)) for point in itertools.product(*VALUES.values())]
    for value in (expression(rng, rng.randint(1, 3)) for _ in range(300)):
        (low, high), divisor, simpler = KNOWN.interval(value), KNOWN.divisor(value), KNOWN.simplify(value)
        for point in points:
            found = value.evaluate(point)
            assert low <= found <= high, (value, point)
            assert found % divisor == 0 if divisor else found == 0, (value, point)
            assert simpler.evaluate(point) == found, (value, simpler, point)


def test_a_lane_moves_out_of_a_division_by_a_multiple_of_the_width():
    assert KNOWN.simplify((4 * g + s) % N) == (4 * g) % N + s
    assert KNOWN.simplify((4 * g + s) // 12) == g // 3


def test_a_condition_narrows_a_variable():
    assert KNOWN.assuming(at_least(2 * g, 3)).interval(g) == (2, 5)
    assert KNOWN.assuming(at_least(7, 2 * g)).interval(g) == (0, 3)


def test_delinearize_agrees_with_numpy_and_leaves_the_slowest_coordinate_unbounded():
    coordinates = delinearize(g, [N, 3])
    for number in range(100):
        expected = np.unravel_index(number, (100, 4, 3))
        assert tuple(value.evaluate({"g": number, "N": 4}) for value in coordinates) == expected
