"""A device's figures: the usual ones, those that are given, and what is saved of them."""

import json

import pytest

import polysched as ps
from polysched.saved.steps import Steps


def test_figures_follow_the_architecture_and_the_size():
    whole, half = (ps.Device(architecture=90, multiprocessors=count) for count in (132, 66))
    assert whole.lanes * whole.multiprocessors * whole.hertz == pytest.approx(33.5e12, rel=0.01)
    assert (half.bytes_per_second, half.hertz) == (whole.bytes_per_second // 2, whole.hertz)
    assert ps.Device(architecture=103).lanes == whole.lanes and ps.Device(architecture=52).lanes


@pytest.mark.parametrize("value", [-1, 1.5, None, False])
def test_a_bad_figure_is_refused(value):
    with pytest.raises(ps.ArgumentError, match="hertz must be a positive integer"):
        ps.Device(hertz=value)


def test_only_unusual_figures_are_saved():
    usual, slow = ps.Device(), ps.Device(hertz=10**9)
    saved = [json.loads(Steps((), device).to_json())["device"] for device in (usual, slow)]
    assert saved[1] == saved[0] | {"hertz": 10**9}
    assert "cache_bytes" not in saved[0]
    assert [Steps.from_json(Steps((), device).to_json()).device for device in (usual, slow)] == [usual, slow]
    assert eval(repr(slow), {"Device": ps.Device}) == slow
