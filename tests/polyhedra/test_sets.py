import islpy as isl
import pytest

from polysched.polyhedra.sets import integer


@pytest.mark.parametrize("number", [0, 1, -1, 2**31, 2**63 - 1, 2**63, -(2**63), 2**64, 2**64 + 5, -(2**70) - 3])
def test_an_integer_of_any_size_is_read_exactly(number):
    assert integer(isl.Val(str(number))) == number


def test_a_fraction_is_not_taken_for_its_numerator():
    with pytest.raises(ValueError, match="3/2"):
        integer(isl.Val("3/2"))
