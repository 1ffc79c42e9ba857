"""A footprint shows which tiles share each cell of an array."""

from xml.etree import ElementTree

import numpy as np
import pytest

import polysched as ps


def smooth(a, b, steps):
    for t in range(steps):  # noqa: B007
        b[1:-1] = a[:-2] + a[2:]
        a[1:-1] = b[:-2] + b[2:]


def sums(d):
    for i in range(1, d.shape[0]):
        for j in range(1, d.shape[1]):
            d[i, j] = d[i - 1, j] + d[i, j - 1]


def counts(view):
    lines = [line.partition("|")[2].split() for line in repr(view).splitlines()[1:] if "|" in line]
    return [[0 if cell == "." else int(cell) for cell in line] for line in lines]


def test_overlapped_tiles_share_their_halos():
    tiled = ps.trace(smooth, "f32[24]", "f32[24]", 2).schedule().tile_time("t", 1, tile=[8], halo=[2])
    assert counts(tiled.footprint("a", "t.tile0")) == [[1] * 6 + [2] * 4 + [1] * 4 + [2] * 4 + [1] * 6]


def test_each_cell_has_its_readers_and_the_colour_of_its_writer():
    view = ps.trace(sums, "f32[M,N]").schedule().tile(i=4, j=4).footprint("d", "i.tile", "j.tile", M=8, N=7)
    readers = [[set() for _ in range(7)] for _ in range(8)]
    for i, j in np.argwhere(np.ones((7, 6))) + 1:
        for row, column in (i - 1, j), (i, j - 1):
            readers[row][column].add((i // 4, j // 4))
    assert counts(view) == [list(map(len, row)) for row in readers]
    dots = [path.get("d").count("M") for path in ElementTree.fromstring(view.svg).iter() if path.get("stroke-linecap")]
    assert sorted(dots) == sorted([3 * 3, 3 * 3, 4 * 3, 4 * 3, 8 + 7 - 1])
    assert "<svg" in view._repr_html_()


def test_a_large_array_is_cut_off():
    view = ps.trace(sums, "f32[8192,8192]").schedule().tile(i=8, j=8).footprint("d", "i.tile", "j.tile")
    assert np.shape(counts(view)) == (24, 32) and "goes on beyond" in repr(view)


def test_what_cannot_be_drawn_is_refused():
    schedule = ps.trace(smooth, "f32[24]", "f32[24]", 10**6).schedule()
    cube = ps.trace(lambda x: x + 1, "f32[2,3,4]").schedule()
    for reason, draw in {
        "no array 'c'": lambda: schedule.footprint("c", "t"),
        "no loop 'k'": lambda: schedule.footprint("a", "k"),
        "nested loops that count": lambda: schedule.footprint("a", "a.0", "b.0"),
        "that count the tiles": lambda: schedule.footprint("a"),
        "too many tiles": lambda: schedule.footprint("a", "t"),
        "x has 3": lambda: cube.footprint("x", "out.0"),
    }.items():
        with pytest.raises(ps.ArgumentError, match=reason):
            draw()
