"""The host selects by a mask in one pass, which ends at the mask's length."""

import numpy as np
import pytest

import polysched as ps


def positive(x):
    return x[x > 0]


def twice(x):
    kept = x[x > -1]
    return kept[1:][kept[1:] < 1]


def coordinates(x):
    return np.argwhere(x > 0)


def written_back(x):
    chosen = x > 0
    x[chosen] = x[chosen][::-1]
    return x


def by_rows(x):
    out = np.zeros(len(x))
    for i in range(len(x)):
        row = x[i][x[i] > 0]
        if len(row) > 1:
            out[i] = row[1] - row[-1]
    return out


def survivors(x):
    names, deaths = np.arange(len(x)), np.zeros(len(x), np.int64)
    for step in range(6):
        x = x * 1.5
        is_gone = abs(x) > 2
        deaths[names[is_gone]] = step + 1
        x, names = x[~is_gone], names[~is_gone]
    return deaths


@pytest.mark.parametrize(
    ("function", "specification", "passes"),
    [
        (positive, "f64[N]", 1),
        (twice, "f64[N]", 2),
        (coordinates, "f64[N,3]", 1),
        (written_back, "f64[N]", 1),
        (by_rows, "f64[N,5]", 1),
        (survivors, "f64[N]", 2),
    ],
)
def test_selections_match_numpy(function, specification, passes):
    schedule = ps.trace(function, specification).auto(target="cpu")
    assert [step.name for step in schedule.steps].count("compact") == passes
    module, random = schedule.compile(target="cpu"), np.random.default_rng(0)
    columns = [int(extent) for extent in specification[4:-1].split(",")[1:]]
    for length in 0, 1, 2, 4096, 4099:
        mixed = random.normal(size=(length, *columns))
        for x in mixed, abs(mixed), -abs(mixed) - 1:
            np.testing.assert_array_equal(module(x.copy()), function(x.copy()))


def test_rows_that_each_select_are_still_shared_out():
    module = ps.trace(by_rows, "f64[M,N]").auto(target="cpu").compile(target="cpu")
    assert "In threads: i" in repr(module) or ", i" in repr(module).split("In threads:")[1].splitlines()[0]
    x = np.random.default_rng(0).normal(size=(301, 203))
    np.testing.assert_array_equal(module(x), by_rows(x))


def test_any_other_loop_is_refused():
    schedule = ps.trace(positive, "f64[N]").schedule()
    with pytest.raises(ps.IllegalSchedule, match="as it was traced"):
        schedule.compact("ranks.0")
    with pytest.raises(ps.IllegalSchedule, match="as it was traced"):
        schedule.reverse("positions.0").compact("positions.0")
