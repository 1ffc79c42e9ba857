"""The host's lowerings say what they did, refuse what dependences forbid, and a fault in one of them is caught."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest

import polysched as ps
from polysched.errors import InternalError
from polysched.lower.cpu import accumulators, interiors, panels, register_tiles, unrolling
from polysched.lower.cpu.lower import lower
from polysched.lower.ir import If
from polysched.lower.lowered import works
from polysched.model.expressions import loads_of
from tests.lower.cpu.test_panels import add_rows, whole_numbers
from tests.lower.cpu.test_vectors import clamped, rolled, within_the_edges


def automatic(function, *arguments):
    return ps.trace(function, *arguments).auto(target="cpu")


def as_written(function, *arguments):
    return ps.trace(function, *arguments).schedule().compile(target="cpu")


def triangle(y, a):
    for k in range(len(a)):
        for j in range(min(k, 8)):
            y[j] += a[k, j]


def roots(x, out):
    for i in range(len(x)):
        out[i] = math.sqrt(x[i])


def total(x, y):
    for k in range(len(x)):
        y[0] += x[k]


def softmax(x):
    e = np.exp(x)
    return e / e.sum(1, keepdims=True)


SCHEDULES = {
    "product": lambda: automatic(lambda a, b: a @ b.T, "f32[M,K]", "f32[N,K]"),
    "few rows": lambda: automatic(lambda a, b: a @ b, "f32[4,600]", "f32[600,N]"),
    "triangle": lambda: ps.trace(triangle, "i32[8]", "i32[N,8]").schedule(),
    "sum": lambda: ps.trace(total, "f32[N]", "f32[1]").schedule().reduce("k"),
    "rolled": lambda: automatic(rolled, "i32[M,N]"),
    "clamped": lambda: automatic(clamped, "i32[M,N]"),
    "window": lambda: automatic(within_the_edges, "i32[3,67]"),
    "softmax": lambda: automatic(softmax, "f32[M,N]"),
    "gather": lambda: automatic(lambda table, at: table[at], "i32[5,N]", "i64[M]"),
    "roots": lambda: automatic(roots, "f64[N]", "f64[N]"),
}


@pytest.mark.parametrize(
    ("program", "remark"),
    [
        ("product", " x 256 x 32 from b serves all of"),
        ("product", "A panel of 8 x 256 from a serves all of"),
        ("product", "A tile of 8 x 32 from out stays in registers along"),
        ("sum", "y has 32 accumulators along k."),
        ("clamped", "The interior of j runs apart from its ends."),
        ("softmax", "has its own e."),
        ("gather", "One check serves all of"),
        ("roots", "is reported after the loop."),
    ],
)
def test_a_lowering_shows_in_the_module_and_in_its_source(program, remark):
    module = SCHEDULES[program]().compile(target="cpu")
    assert remark in repr(module) and remark in module._repr_html_()
    assert any(remark in line for line in module.source.splitlines() if line.lstrip().startswith("//"))
    assert repr(pickle.loads(pickle.dumps(module))) == repr(module)


def shifted(x, y):
    for j in range(1, len(x)):
        y[j] = x[j - 1] + 1


def corner(y, x):
    for k in range(9):
        for j in range(8):
            y[j] += x[0] + k


def folded(y, x):
    for k in range(9):
        for j in range(8):
            y[j // 2] = 3 * y[j // 2] + x[j] + k


def spread(y, x):
    for k in range(9):
        for j in range(8):
            y[j] = 3 * y[j] + x[j] + k


@pytest.mark.parametrize(("function", "remark"), [(shifted, "In vectors: j"), (corner, "stays in registers")])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_dependence_between_the_arguments_forbids_a_lowering(function, remark, in_place):
    found, expected = (whole_numbers(37, 37, dtype=np.int64) for _ in range(2))
    other = 0 if in_place else 1
    module = as_written(function, found[0], found[other])
    assert (remark in repr(module)) != in_place
    module(found[0], found[other])
    function(expected[0], expected[other])
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("function", [spread, folded])
def test_the_points_of_a_tile_write_distinct_elements(function):
    found, expected = (whole_numbers(8, 8, dtype=np.int64) for _ in range(2))
    module = as_written(function, *found)
    assert ("stays in registers" in repr(module)) == (function is spread)
    module(*found)
    function(*expected)
    np.testing.assert_array_equal(found, expected)


def test_a_tile_need_not_start_at_zero():
    def band(y, a, at):
        for k in range(len(a)):
            for j in range(at + 1, min(at + 9, len(y))):
                y[j] = 3 * y[j] + a[k, j]

    module = as_written(band, "i64[N]", "i64[M,N]", "size")
    assert "A tile of 8 from y stays in registers along k." in repr(module)
    for at in 0, 3, 4, 5, 12, 13:
        found, expected = (whole_numbers(13, (5, 13), dtype=np.int64) for _ in range(2))
        module(*found, at)
        band(*expected, at)
        np.testing.assert_array_equal(found[0], expected[0])


def test_a_value_that_outlives_an_iteration_keeps_its_array():
    def rows(x, y):
        t = np.empty_like(x)
        for i in range(len(x)):
            for j in range(x.shape[1]):
                t[i, j] = 2 * x[i, j]
            for j in range(x.shape[1]):
                y[i, j] = t[max(i - 1, 0), j]

    x, y = whole_numbers((5, 7), (5, 7))
    module = as_written(rows, x, y)
    assert "has its own" not in repr(module)
    module(x, y)
    np.testing.assert_array_equal(y, 2 * x[[0, 0, 1, 2, 3]])


def shorter(loop):
    return loop and replace(loop, last=loop.last - 1)


def longer(loop):
    return loop and replace(loop, last=loop.last + 1)


def looser(case):
    value, slacks = case
    return value, [slack + 1 for slack in slacks]


def halved(panel):
    first, *others = panel.array.shape
    return replace(panel, array=replace(panel.array, shape=(first // 2, *others)))


def turned(nodes):
    return [replace(node, then=node.then[::-1]) if isinstance(node, If) else node for node in nodes]


def is_clearing(items):
    return not any(loads_of(work.bodies[0].value) for work, _ in works(items))


# A program, a function of a lowering, what is done to its result, and the words with which that is caught.
FAULTS = [
    ("clamped", interiors, "_around", lambda parts: [parts[0], shorter(parts[1]), parts[2]], "loses or gains"),
    ("clamped", interiors, "_around", lambda parts: [*parts, parts[2]], "repeats"),
    ("clamped", interiors, "_around", lambda parts: parts[::-1], "changes its order"),
    ("clamped", interiors, "_case_at", looser, "assumes"),
    ("rolled", interiors, "_interior", lambda found: (longer(found[0]), found[1]), "assumes|loses or gains"),
    ("product", register_tiles, "_in_registers", lambda nodes: (), "loses or gains"),
    ("product", register_tiles, "_in_registers", lambda nodes: nodes + nodes, "repeats"),
    ("few rows", register_tiles, "covering", shorter, "too small"),
    ("few rows", register_tiles, "_slacks", lambda slacks: [x + 1 for x in slacks], "adds iterations"),
    ("triangle", register_tiles, "narrowed", lambda loop: replace(loop, first=loop.first - 1), "loses or gains"),
    ("triangle", register_tiles, "branch", turned, "changes its order"),
    ("sum", accumulators, "branch", lambda nodes: (), "loses or gains"),
    ("sum", accumulators, "branch", lambda nodes: nodes + nodes, "repeats"),
    ("sum", accumulators, "minimum", lambda end: end - 1, "loses or gains"),
    ("window", unrolling, "covering", shorter, "lose iterations"),
    ("product", panels, "serial_nest", lambda items: (), "change the value"),
    ("product", panels, "LocalBuffer", halved, "too small"),
    ("product", panels, "serial_nest", lambda items: () if is_clearing(items) else items, "not cleared"),
    ("product", panels, "serial_nest", lambda items: items if is_clearing(items) else (), "not filled"),
]


@pytest.mark.parametrize(("program", "lowering", "name", "spoil", "words"), FAULTS)
def test_a_planted_fault_is_caught(program, lowering, name, spoil, words, monkeypatch):
    schedule, sound = SCHEDULES[program](), getattr(lowering, name)
    monkeypatch.setattr(lowering, name, lambda *arguments: spoil(sound(*arguments)))
    with pytest.raises(InternalError, match=words):
        lower(schedule._state)


def test_a_lost_copy_of_an_unrolled_body_is_caught(monkeypatch):
    schedule = SCHEDULES["window"]()
    monkeypatch.setattr(unrolling, "range", lambda *bounds: range(*bounds)[:-1], raising=False)
    with pytest.raises(InternalError, match="lose iterations"):
        lower(schedule._state)


@pytest.mark.parametrize(("in_place", "words"), [(True, "goes stale"), (False, "changes between its reads")])
def test_a_panel_of_what_is_not_shared_is_caught(in_place, words, monkeypatch):
    def add_blocks(total, rows):
        for block in range(2):
            for k in range(8):
                for i in range(4):
                    for j in range(8):
                        total[4 * block + i, j] += rows[k + block, j]

    monkeypatch.setattr(panels, "shared_parts", lambda state, value, *_: loads_of(value)[-1:])
    arguments = [np.ones((9, 8))] * 2 if in_place else ["f64[8,8]", "f64[9,8]"]
    with pytest.raises(InternalError, match=words):
        as_written(add_rows if in_place else add_blocks, *arguments)
