import os
import subprocess
import sys
from dataclasses import replace

import islpy as isl
import pytest

from polysched.isl_tree.export import export_tree, tree_text
from polysched.isl_tree.import_tree import import_map, import_tree
from polysched.model.affine import to_set
from polysched.model.index import all_of, at_least, index, less
from polysched.model.marks import EmptyBand, Foreign, Kernel, Stage
from polysched.model.sizes import Sizes
from polysched.model.tree import Band, Leaf, Loop, Mark, Sequence, nest, walk
from polysched.testing.interpreter import instance_order
from tests.support.trees import ast_order, state_of

GRID = "[N] -> { S[i, j] : 0 <= i < N and 0 <= j < 6 }"


def described(state):
    return [(name, len(loop.dims), loop.binding, loop.vector, loop.unroll) for name, loop in state.loops.items()]


def bound(state):
    """The two loops of `state` as `row` on blocks and a vector `col` on threads."""
    i, j = state.loops.values()
    loops = [replace(i, name="row", binding="block.x"), replace(j, name="col", binding="thread.x", vector=True)]
    return state.reordered(nest(loops, j.child))


def band_of(state):
    return export_tree(state).get_root().child(0).child(0)


def test_the_text_of_a_small_tree():
    state = import_map("{ A[i] -> [i, 0]; B[i, j] -> [i, 1, j] }", state_of("[N] -> { A[0:N]; B[0:N, 0:2] }"))
    assert tree_text(state) == (
        'domain: "[N] -> { A[i0] : 0 <= i0 <= N; B[i0, i1] : 0 <= i0 <= N and 0 <= i1 <= 2 }"\n'
        "child:\n"
        '  mark: "ps.loops(i0@f45fea)"\n'
        "  child:\n"
        '    schedule: "[{ A[i0] -> [(i0)]; B[i0, i1] -> [(i0)] }]"\n'
        "    permutable: 1\n"
        "    coincident: [ 1 ]\n"
        "    child:\n"
        "      sequence:\n"
        '      - filter: "{ A[i0] }"\n'
        '      - filter: "{ B[i0, i1] }"\n'
        "        child:\n"
        '          mark: "ps.loops(i1@c84214)"\n'
        "          child:\n"
        '            schedule: "[{ B[i0, i1] -> [(i1)] }]"\n'
        "            permutable: 1\n"
        "            coincident: [ 1 ]\n"
    )


@pytest.mark.parametrize(
    ("offsets", "permutable", "coincident"),
    [((0, 0), True, [True, True]), ((0, -1), True, [True, False]), ((-1, 1), False, [False, True])],
)
def test_flags_come_from_the_dependences(offsets, permutable, coincident):
    band = band_of(state_of(GRID, {"S": offsets}))
    assert band.band_get_permutable() == permutable
    assert [band.band_member_get_coincident(n) for n in range(band.band_n_member())] == coincident


def test_stated_flags_win_and_a_band_opens_where_it_is_stated():
    state = state_of(GRID)
    i, j = state.loops.values()
    outer = band_of(state.reordered(nest([i, replace(j, band=Band(False), coincident=False)], j.child)))
    inner = outer.child(0).child(0)
    assert [(b.band_n_member(), b.band_get_permutable(), b.band_member_get_coincident(0)) for b in (outer, inner)] == [
        (1, True, True),
        (1, False, False),
    ]


def test_names_digits_bindings_and_labels_survive_text():
    source = state_of("[N] -> { S[i, j, k] : 0 <= i < N and 0 <= j < 2 and 0 <= k < 4 }")
    i, j, k = source.loops.values()
    merged = replace(i, name='a "b", (α)@\\', dims=i.dims + j.dims, binding="block.x")
    labels = [Kernel(), Stage("S", "warp"), Foreign('"\n'), Foreign("ps.Kernel()"), Foreign(""), EmptyBand()]
    tree = nest([merged, replace(k, name="k#2", vector=True, unroll=True)], k.child)
    for label in reversed(labels):
        tree = Mark(label, tree)
    state = source.reordered(tree)
    again = import_tree(str(export_tree(state)), source)
    assert described(again) == described(state)
    assert [node.label for node in walk(again.tree) if isinstance(node, Mark)] == labels
    assert tree_text(again) == tree_text(state)


def test_an_empty_band_is_a_real_band():
    source = state_of("{ A[]; B[] }")
    band = export_tree(source.reordered(Mark(EmptyBand(), source.tree))).get_root().child(0)
    assert (band.band_n_member(), band.band_get_permutable()) == (0, True)
    assert ast_order(band.get_schedule(), {}) == [("A", ()), ("B", ())]


def test_any_statement_iterator_and_size_names_survive_text():
    source = state_of("{ S[i] : 0 <= i < 1 }")
    domain = to_set(all_of(at_least(index("y.0"), 0), less(index("y.0"), index("min"))), "α", ["y.0"])
    statement = replace(
        source.statements["S"].substituted({"i": index("y.0")}), name="α", iterators=("y.0",), domain=domain
    )
    loop = Loop("y.0", ({"α": statement.function(index("min") - index("y.0"))},), Leaf("α", domain))
    state = source.as_source(sizes=Sizes(("min",)), statements={"α": statement}, tree=loop)
    again = import_tree(tree_text(state), state)
    assert instance_order(again, {"min": 2}) == [("α", (1,)), ("α", (0,))]
    assert tree_text(again) == tree_text(state)


def test_what_has_no_instances_is_left_out():
    state = state_of("{ A[]; B[] }")
    a, b = state.tree.children
    nothing = Leaf("A", isl.Set("{ A[] : false }"))
    padded = Sequence((Mark(Kernel(), nothing), Sequence((nothing, Sequence((a, b))), ordered=False)))
    assert tree_text(state.reordered(padded)) == tree_text(state)
    assert tree_text(state_of("{ }")) == 'domain: "{  }"\n'


def test_an_isolated_part_that_no_longer_fits_its_band_is_left_out():
    state = state_of(GRID)
    i, j = state.loops.values()
    stated = Band(True, "{ atomic[0]; isolate[[] -> [a]] : a < 4 }")
    assert 'options: "{ atomic[0] }"' in tree_text(state.reordered(nest([replace(i, band=stated), j], j.child)))


def test_names_and_bindings_follow_their_loops_through_an_interchange():
    source = state_of(GRID)
    band = band_of(bound(source))
    swapped = band.band_get_partial_schedule().apply_multi_aff(isl.MultiAff("{ [a, b] -> [b, a] }"))
    for place in band.delete(), band.delete().parent():
        assert described(import_tree(place.insert_partial_schedule(swapped), source)) == described(bound(source))[::-1]


def test_names_and_bindings_survive_a_band_split():
    source = state_of(GRID)
    assert described(import_tree(band_of(bound(source)).band_split(1), source)) == described(bound(source))


def test_names_and_bindings_go_with_the_loops_that_tiling_replaces():
    state = bound(state_of(GRID))
    tiled = import_tree(band_of(state).band_tile(isl.MultiVal("{ [4, 2] }")), state)
    assert described(tiled) == [(f"c{depth}", 1, None, False, False) for depth in range(4)]


def test_a_name_outlives_its_band_without_harm():
    state = import_map("{ S[i, j] -> [-i, -j] }", state_of(GRID))
    assert described(import_tree(band_of(bound(state)).delete(), state)) == described(state_of(GRID))


def test_each_part_of_a_distributed_loop_keeps_its_binding():
    state = import_map("{ A[i] -> [2i, 0]; B[i] -> [2i, 1] }", state_of("{ A[0:3]; B[0:3] }"))
    state = state.reordered(replace(state.tree, name="even", binding="thread.x"))
    split = import_tree(band_of(state).order_before(isl.UnionSet("{ A[i] }")), state)
    assert [(name, loop.binding) for name, loop in split.loops.items()] == [
        ("even", "thread.x"),
        ("even#2", "thread.x"),
    ]


def test_the_text_does_not_depend_on_how_the_tree_was_written():
    one = state_of("[M, N] -> { A[i] : 0 <= i < N or 2N <= i < M; B[j] : 0 <= j < M }")
    other = state_of("[N, K, M] -> { B[j] : M > j >= 0; A[i] : M > i >= 2N or N > i >= 0 }")
    assert tree_text(one) == tree_text(other)


def test_the_text_is_the_same_in_other_processes():
    domain = "[N, M] -> { " + "; ".join(f"{name}[i] : 0 <= i < N + M" for name in "QWERTYUIOP") + " }"
    script = (
        "from polysched.isl_tree.export import tree_text; from tests.support.trees import state_of; "
        f"print(tree_text(state_of({domain!r})), end='')"
    )
    for seed in "1", "2":
        environment = {**os.environ, "PYTHONHASHSEED": seed, "PYTHONPATH": os.pathsep.join(sys.path)}
        run = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
        )
        assert run.stdout == tree_text(state_of(domain))
