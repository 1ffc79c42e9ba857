import pickle

import islpy as isl
import pytest

from polysched.errors import ArgumentError
from polysched.isl_tree.cursor import Cursor
from polysched.isl_tree.export import export_tree
from polysched.isl_tree.import_tree import import_map, import_tree
from polysched.testing.interpreter import instance_order
from tests.support.trees import ast_order, state_of

TREE = """
domain: "[N] -> { A[i, j] : 0 <= i < N and 0 <= j < 3; B[k] : 0 <= k < 2; C[] }"
child:
  sequence:
  - filter: "{ A[i, j] }"
    child:
      mark: "here"
      child:
        schedule: "[{ A[i, j] -> [i] }, { A[i, j] -> [2j] }]"
        permutable: 1
        coincident: [ 1, 0 ]
        options: "{ unroll[1] }"
  - filter: "{ B[k] }"
    child:
      schedule: "[{ B[k] -> [-k] }]"
  - filter: "{ C[] }"
"""
ROOT = Cursor(TREE)
SEQUENCE = ROOT.child().as_sequence()
BAND = ROOT.find("band").as_band()


def order(cursor, n=1):
    return " ".join(name + "".join(map(str, point)) for name, point in ast_order(cursor.tree, {"N": n}))


def test_navigation_and_search():
    assert " ".join(cursor.kind for cursor in ROOT.walk()) == (
        "domain sequence filter mark band leaf filter band leaf filter leaf"
    )
    assert (BAND.path, BAND.parent.as_mark().name, BAND.root) == ((0, 0, 0, 0), "here", ROOT)
    assert [child.statements for child in SEQUENCE.children] == [("A",), ("B",), ("C",)]
    assert SEQUENCE.child(-1).as_filter().filter.is_equal(isl.UnionSet("{ C[] }"))
    assert [band.path for band in ROOT.find_all("band")] == [(0, 0, 0, 0), (0, 1, 0)]
    assert ROOT.find(lambda cursor: cursor.statements == ("B",)) == SEQUENCE.child(1)
    assert Cursor(BAND.node) == BAND == pickle.loads(pickle.dumps(BAND)) != ROOT
    assert len({BAND, Cursor(BAND.node), ROOT}) == 2


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: BAND.parent.as_band(), "expected a band, but found <mark 'here' at /0/0/0>"),
        (lambda: BAND.as_sequence(), "expected a sequence or a set, but found <band at /0/0/0/0>"),
        (lambda: ROOT.as_mark(), "expected a mark, but found <domain at />"),
        (lambda: BAND.child(3), "has no child 3: it has 1"),
        (lambda: BAND.child().child(), "has no child 0: it has 0"),
        (lambda: ROOT.parent, "is the root"),
        (lambda: BAND.find("sequence"), "no sequence node under <band .*found only band, leaf"),
        (lambda: ROOT.find("bands"), "no kind of node called 'bands'"),
        (lambda: ROOT.band("i"), "there is no loop 'i'"),
        (lambda: SEQUENCE.child().insert_mark("m"), "insert_mark is not possible on <filter at /0/0>: cannot insert"),
        (lambda: BAND.insert_mark('a "b"'), "no quote"),
        (lambda: BAND.insert_band("[{ A[i, j] -> [i * j] }]"), "syntax error"),
        (lambda: BAND.tile(4), "has 2 members, but got 1 tile sizes"),
        (lambda: BAND.tile(4, 0), "from 1 up"),
        (lambda: BAND.split(0), "would leave an empty band"),
        (lambda: BAND.reorder(0, 0), "each member"),
        (lambda: SEQUENCE.reorder(0, 1), "each of the 3 children"),
        (lambda: SEQUENCE.group(2, 1), "comes after"),
        (lambda: SEQUENCE.split(1, "{ A[i, j] }"), "does not split"),
        (lambda: ROOT.map(lambda cursor: cursor.root), "at or below"),
        (lambda: Cursor(None), "not NoneType"),
    ],
)
def test_errors_say_what_was_found(attempt, message):
    with pytest.raises(ArgumentError, match=message):
        attempt()


def test_a_cursor_is_immutable():
    before = str(BAND.tree)
    BAND.tile(2, 2).insert_mark("new")
    assert str(BAND.tree) == before
    with pytest.raises(AttributeError):
        BAND._node = None


def test_members_flags_and_extents():
    assert (len(BAND.members), BAND.permutable, BAND.coincident, BAND.names) == (2, True, (True, False), (None, None))
    changed = BAND.with_flags(permutable=False, coincident=[False, True])
    assert (changed.permutable, changed.coincident) == (False, (False, True))
    assert BAND.extents[0].is_equal(isl.PwAff("[N] -> { [N] : N > 0 }")) and BAND.extents[1] == 3
    tiles = BAND.tile(16, 100)
    assert tiles.extents[0].is_equal(isl.PwAff("[N] -> { [(N + 15) // 16] : N > 0 }"))
    assert (tiles.extents[1], tiles.child().as_band().extents) == (1, (16, 3))


def test_band_edits():
    assert order(BAND.reorder(1, 0), 2).startswith("A00 A10 A01 A11 A02 A12")
    assert BAND.reorder(1, 0).coincident == (False, True) and "unroll[0]" in str(BAND.reorder(1, 0).tree)
    assert order(BAND.tile(2, 4), 2).startswith("A00 A01 A10 A11 A02 A12")
    assert str(BAND.tile(2, 4).tree).count("unroll") == 1
    assert [len(band.members) for band in BAND.split(1).find_all("band")] == [1, 1]
    assert order(BAND.remove().insert_band("[{ A[i, j] -> [-j] }]")).startswith("A02 A01 A00")


def test_marks_go_in_and_out():
    marked = BAND.insert_mark("mine")
    assert (marked.name, marked.path, marked.child().kind) == ("mine", BAND.path, "band")
    assert marked.remove() == BAND


def test_sequence_edits():
    assert order(SEQUENCE) == "A00 A01 A02 B1 B0 C"
    assert order(SEQUENCE.reorder(2, 1, 0)) == "C B1 B0 A00 A01 A02"
    assert order(SEQUENCE.move(0, -1)) == "B1 B0 C A00 A01 A02"
    assert order(SEQUENCE.group(1, 2).reorder(1, 0)) == "B1 B0 C A00 A01 A02"
    assert SEQUENCE.group(1, 2).child(1).child().as_sequence().ordered
    assert order(SEQUENCE.split(0, "{ A[i, 1] }").move(1, 3)) == "A01 B1 B0 C A00 A02"
    assert SEQUENCE.reorder(2, 0, 1).move(0, 2) == SEQUENCE


def test_a_sequence_edit_keeps_every_kind_of_node_and_any_mark():
    node = BAND.node.insert_mark(isl.Id('a "quoted" name')).insert_guard(isl.Set("{ [] }"))
    node = node.insert_context(isl.Set("[N] -> { [] : N >= 0 }")).root().child(0).child(1).child(0).child(0)
    node = node.group(isl.Id("G")).root().child(0).child(2).child(0)
    node = node.graft_after(isl.ScheduleNode.from_extension(isl.UnionMap("{ [] -> D[] }")))
    sequence = Cursor(node).root.find("sequence").as_sequence()
    moved = sequence.move(0, -1)
    assert sorted(cursor.kind for cursor in moved.walk()) == sorted(cursor.kind for cursor in sequence.walk())
    assert [mark.name for mark in moved.find_all("mark")] == ["here", 'a "quoted" name']
    assert order(moved) == "B1 B0 C D A00 A01 A02"


def test_map_edits_each_node_once_and_lets_exceptions_through():
    def tile(cursor):
        return cursor.tile(*[2] * len(cursor.members)).child() if cursor.kind == "band" else cursor

    assert len(ROOT.map(tile).find_all("band")) == 4
    for _ in range(20):
        with pytest.raises(ZeroDivisionError):
            ROOT.map(lambda cursor: 1 / 0)


def test_loops_are_found_by_name_and_keep_it_through_a_pass():
    source = state_of("[N] -> { S[i, j] : 0 <= i < N and 0 <= j < 2; T[k] : 0 <= k < N }")
    root = Cursor(export_tree(import_map("{ S[i, j] -> [0, i, j]; T[k] -> [1, k] }", source)))
    assert root.band("k").statements == ("T",)
    swapped = root.band("j").reorder("j", "i")
    assert (swapped.names, swapped.tile(2, 2).names) == (("j", "i"), (None, None))
    state = import_tree(swapped.split("i").tree, source)
    assert list(state.loops) == ["j", "i", "k"]
    assert [point for _, point in instance_order(state, {"N": 2})[:4]] == [(0, 0), (1, 0), (0, 1), (1, 1)]
