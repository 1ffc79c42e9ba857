"""A plot's numbers and arrows, against those worked out from the loops by hand."""

import re
from xml.etree import ElementTree

import pytest

import polysched as ps
from tests.support.programs import add_rows, diagonal, increment, matmul, smooth
from tests.views.pages import shown


def grid(plot):
    return [[int(n) for n in line.partition("|")[2].split()] for line in repr(plot).splitlines() if "|" in line][1:]


def arrows(plot):
    """Each as (row, column) of its two ends, read from the picture: the dots nearest to the ends of its shaft."""
    paths = list(ElementTree.fromstring(plot.svg).iterfind(".//{*}path"))

    def strokes(kind):
        ways = "".join(path.get("d") for path in paths if path.get(kind[0]) == kind[1])
        return [[float(n) for n in re.findall(r"[\d.]+", way.removesuffix("h0"))] for way in ways.split("M")[1:]]

    xs, ys = (sorted(set(axis)) for axis in zip(*strokes(("stroke-linecap", "round")), strict=True))

    def cell(x, y):
        return tuple(min(range(len(axis)), key=lambda n: abs(axis[n] - at)) for axis, at in ((ys, y), (xs, x)))

    return sorted((cell(*way[:2]), cell(*way[-2:])) for way in strokes(("fill", "none")))


@pytest.fixture(scope="module")
def rows():
    return ps.trace(add_rows, "f32[M,N]", "f32[M,N]").schedule()


@pytest.fixture(scope="module")
def bound(rows):
    return rows.tile(i=2, j=3).bind({"i.tile": "block.y", "j.tile": "block.x", "j.point": "thread.x"})


@pytest.mark.parametrize(
    ("color", "number"),
    [
        ("tile", lambda i, j: i // 2 * 3 + j // 3),
        ("block", lambda i, j: i // 2 * 3 + j // 3),
        ("thread", lambda i, j: j % 3),
        ("time", lambda i, j: i % 2),
    ],
)
def test_each_colouring(bound, color, number):
    plot = bound.plot(M=5, N=7, color=color)
    expected = [[number(i, j) for j in range(7)] for i in range(5)]
    assert grid(plot) == expected
    assert [int(n) for n in shown(plot).texts["text"][-35:]] == [n for row in expected for n in row]


def test_a_statement_beside_a_loop_on_threads_runs_in_its_first():
    def fill(x, y):
        for i in range(2):
            y[i] = 1
            for j in range(3):
                x[i, j] = 2

    schedule = ps.trace(fill, "f32[2,3]", "f32[2]").schedule().bind(i="thread.y", j="thread.x")
    assert grid(schedule.plot(color="thread")) == [[0], [0, 1, 2], [3], [3, 4, 5]]


def test_time_follows_the_schedule(rows):
    assert grid(rows.reorder("j", "i").reverse("i").plot({"M": 2, "N": 3})) == [[1, 3, 5], [0, 2, 4]]
    line = ps.trace(increment, "f32[N]").schedule().vectorize("i", width=4)
    assert grid(line.plot(N=10, color="time")) == [[0, 0, 0, 0, 1, 1, 1, 1, 2, 3]]


def test_the_default_colouring_tells_dots_apart(rows, bound):
    assert [plot.color for plot in (rows.plot(), rows.tile(i=16).plot(), bound.plot(), bound.plot(M=2, N=3))] == [
        "time", "tile", "block", "thread",
    ]  # fmt: skip


def test_neighbouring_tiles_differ_in_colour_when_the_palette_wraps(rows):
    paths = ElementTree.fromstring(rows.tile(i=2, j=2).plot(M=4, N=18).svg).iterfind(".//{*}path[@stroke-linecap]")
    columns = [re.findall(r"M([\d.]+)", path.get("d")) for path in paths]
    assert {own.count(column) for own in columns for column in own} == {2}, "a colour has one tile in a column"


def test_arrows_join_dependent_instances():
    source = ps.trace(diagonal, "f32[M,N]").schedule()
    assert arrows(source.plot(M=4, N=4)) == [((i, j + 1), (i + 1, j)) for i in range(2) for j in range(2)]
    assert arrows(source.plot(M=4, N=4, arrows=False)) == []
    two = ps.trace(smooth, "f32[5]", "f32[3]").schedule()
    assert arrows(two.plot()) == sorted(((0, i + n), (1, i)) for i in range(3) for n in (0, 2))
    assert grid(two.plot(statements="S1")) == [[0, 1, 2]]


def test_axes_pick_the_plane():
    source = ps.trace(matmul, "f32[2,3]", "f32[3,4]", "f32[2,4]").schedule()
    assert arrows(source.plot()) == [] and "k: at its first value" in repr(source.plot())
    assert arrows(source.plot(axes=("k", "j"))) == [((k, j), (k + 1, j)) for k in range(2) for j in range(4)]


def test_a_huge_space_shows_its_corner(rows):
    plot = rows.plot(M=10**9, N=10**12)
    assert grid(plot) == [[32 * i + j for j in range(32)] for i in range(24)]
    assert "goes on beyond" in shown(plot).text and "goes on beyond" not in repr(rows.plot())


def test_too_many_arrows_are_cut_short_and_counted():
    def blur(a):
        for i in range(1, 99):
            for j in range(1, 99):
                a[i, j] = a[i - 1, j] + a[i - 1, j - 1] + a[i - 1, j + 1] + a[i, j - 1]

    assert re.search(r"first \d+ of 2906 arrows", shown(ps.trace(blur, "f32[100,100]").schedule().plot()).text)


def test_a_dense_dependence_is_thinned_and_says_so():
    def scatter(p, y):
        for i in range(24):
            for j in range(32):
                y[p[i, j]] += 1

    assert "first arrow is kept" in shown(ps.trace(scatter, "i32[24,32]", "f32[9]").schedule().plot()).text


def test_chosen_sizes_meet_the_requirements():
    def late(a):
        for i in range(len(a)):
            a[i] = a[11]

    schedule = ps.trace(late, "f32[N]").schedule()
    assert "N = 12." in repr(schedule.plot())
    with pytest.raises(ps.ArgumentError, match="but N = 5"):
        schedule.plot(N=5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"color": "thread"}, "no loop in view is bound to a thread axis; choose from time"),
        ({"color": "red"}, "no such colouring"),
        ({"K": 3}, "no size 'K'; the sizes are M, N"),
        ({"N": 2.5}, "must be an integer"),
        ({"N": -1}, "N = -1"),
        ({"sizes": 8}, "a dict of sizes"),
        ({"axes": ("i", "k")}, "no iterator 'k'; the iterators are i, j"),
        ({"axes": ("i", "i")}, "different iterators"),
        ({"statements": ["S9"]}, "no statement 'S9'; the statements are S0"),
    ],
)
def test_a_bad_option_is_named(rows, options, message):
    with pytest.raises(ps.ArgumentError, match=message):
        rows.plot(**options)
