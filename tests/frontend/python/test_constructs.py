"""Less common ways to write a function, each against plain Python, at fixed and at symbolic sizes."""

import math

import numpy as np
import pytest

from tests.support.tracing import check, sample


def every_kind_of_parameter(a, b=2, /, c=3, *rest, d, e=5, **others):
    return a * b + c * sum(rest) + d * e + others.get("f", 0)


def calls_an_outer_function(x):
    return every_kind_of_parameter(x, d=7), every_kind_of_parameter(x, 3, 4, 5, 6, d=x, e=2, f=x)


def calls_a_nested_function(x):
    def nested(a, b=x * 2, /, c=3, *rest, d, e=x + 1, **others):
        return a * b + c * sum(rest) + d * e + others.get("f", 0)

    return nested(x, d=7), nested(x, 3, c=4, d=x, f=x), nested(x, 3, 4, 5, 6, d=1, e=2)


def annotates_imports_and_deletes(x):
    import math as maths

    scale: float = 2.0
    y = x * scale
    del scale
    return y * maths.pi


def filters_a_comprehension(x):
    return np.array([x[i] * k for i in range(3) if i != 1 for k in reversed([2, 3])])


def breaks_from_a_while_with_no_counter(x):
    step = 1
    while True:
        x, step = x + step, step * 2
        if step > 4:
            break
    return x


def slices_from_a_bound_of_either_sign(x):
    out = np.zeros(len(x), x.dtype)
    for i in range(len(x)):
        out[i] = x[i - 2 :].sum()
    return out


def stores_a_row_with_leading_axes(x):
    out = np.zeros_like(x)
    out[:] = x[None, None]
    return out


def rounds_union_numbers(x):
    best = max(x[0], 0.1)
    return math.floor(best), math.ceil(best), int(best), math.floor(max(x[1], 0.0))


def multiplies_an_array_by_two_union_numbers(x):
    small = x.astype(np.float16)
    return np.add(small * max(x[0], 1), max(x[1], 0.5)), np.add(small * max(-x[0], 1), max(-x[1], 0.5))


def masks_an_iterator(x):
    return np.array([x[i & 3] for i in range(len(x))])


def calls_ufuncs_on_what_a_mask_picks(x):
    return abs(x[x < 0]).sum(), np.exp(x[x > 0]).sum()


FUNCTIONS = [
    calls_an_outer_function,
    calls_a_nested_function,
    annotates_imports_and_deletes,
    filters_a_comprehension,
    breaks_from_a_while_with_no_counter,
    slices_from_a_bound_of_either_sign,
    stores_a_row_with_leading_axes,
    rounds_union_numbers,
    multiplies_an_array_by_two_union_numbers,
    masks_an_iterator,
    calls_ufuncs_on_what_a_mask_picks,
]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_answer_is_pythons(function, sign):
    check(function, sign * sample(10))
