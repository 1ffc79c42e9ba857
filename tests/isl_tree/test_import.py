import random

import islpy as isl
import pytest

from polysched.errors import ArgumentError, IllegalSchedule
from polysched.isl_tree.export import tree_text
from polysched.isl_tree.import_tree import import_map, import_order, import_tree
from polysched.model.marks import EmptyBand, Foreign, Kernel, Stage
from polysched.model.tree import Band, Leaf, Mark, Sequence, leaves, walk
from polysched.testing.interpreter import instance_order
from tests.support.trees import ast_order, state_of

PAIR = "[N] -> { A[i] : 0 <= i < N; B[i] : 0 <= i < N }"
GRID = "[N] -> { S[i, j] : 0 <= i < N and 0 <= j < 3 }"
BOTH = 'schedule: "[{ A[i] -> [i]; B[i] -> [i] }]"'
IN_TURN = 'sequence: [ { filter: "{ A[i] }" }, { filter: "{ B[i] }" } ]'


def tree(domain, *nodes):
    """The text of a tree whose nodes each have the next as their child."""
    return (
        "".join(f"{{ {node}, child: " for node in (f'domain: "{domain}"', *nodes))
        + "{ leaf }"
        + " }" * (len(nodes) + 1)
    )


def ending(domain, *nodes):
    """The same, where the last node is a sequence or a set."""
    return tree(domain, *nodes[:-1]).replace("{ leaf }", f"{{ {nodes[-1]} }}")


ORDERED = {
    "band": (GRID, tree(GRID, 'schedule: "[{ S[i, j] -> [-j] }, { S[i, j] -> [i + j] }]"')),
    "piecewise band": (
        GRID,
        tree(GRID, 'schedule: "[{ S[i, j] -> [i] : j = 0; S[i, j] -> [-2 - i] : j > 0 }, { S[i, j] -> [j] }]"'),
    ),
    "sequence": (PAIR, ending(PAIR, BOTH, 'sequence: [ { filter: "{ B[i] }" }, { filter: "{ A[i] }" } ]')),
    "one statement in two filters": (
        GRID,
        ending(GRID, 'sequence: [ { filter: "{ S[i, j] : i % 2 = 1 }" }, { filter: "{ S[i, j] : i % 2 = 0 }" } ]'),
    ),
    "lone filter": (GRID, tree(GRID, 'filter: "{ S[i, j] : j >= 0 }"')),
    "domain alone": (GRID, tree(GRID)),
    "band that leaves an iterator": (GRID, tree(GRID, 'schedule: "[{ S[i, j] -> [j] }]"')),
    "marks": (PAIR, ending(PAIR, 'mark: "outer"', BOTH, 'mark: "inner"', IN_TURN)),
    "context": (PAIR, ending(PAIR, 'context: "[N] -> { [] : N >= 0 }"', BOTH, IN_TURN)),
    "guard": (PAIR, ending(PAIR, BOTH, 'guard: "[N] -> { [t] : t < N }"', IN_TURN)),
    "options": (
        GRID,
        tree(
            GRID,
            'schedule: "[{ S[i, j] -> [i] }, { S[i, j] -> [j] }]", '
            'options: "{ separate[0]; unroll[1]; isolate[[] -> [a, b]] : a < 2; [isolate[] -> atomic[0]] }"',
        ),
    ),
    "expansion": (
        PAIR,
        ending(
            "[N] -> { G[t] : 0 <= 2t < N }",
            'schedule: "[{ G[t] -> [-t] }]"',
            'contraction: "{ A[i] -> G[i // 2]; B[i] -> G[i // 2] }", '
            'expansion: "[N] -> { G[t] -> A[i] : 2t <= i <= 2t + 1 and i < N; G[t] -> B[i] : i // 2 = t and i < N }"',
            IN_TURN,
        ),
    ),
    "extension": (
        PAIR,
        ending(
            "[N] -> { B[i] : 0 <= i < N }",
            'schedule: "[{ B[i] -> [i // 4] }]"',
            'extension: "[N] -> { [t] -> A[i] : 4t <= i < 4t + 4 and i < N }"',
            IN_TURN,
        ),
    ),
    "extension outside any loop": (
        PAIR,
        ending("[N] -> { B[i] : 0 <= i < N }", 'extension: "[N] -> { [] -> A[i] : 0 <= i < N }"', IN_TURN),
    ),
}


@pytest.mark.parametrize("kind", ORDERED)
def test_instances_run_in_the_order_of_isls_own_ast(kind):
    domain, text = ORDERED[kind]
    state = import_tree(text, source := state_of(domain))
    saved = tree_text(state)
    for n in 0, 1, 4, 7:
        assert instance_order(state, {"N": n}) == ast_order(text, {"N": n}) == ast_order(saved, {"N": n})
    assert tree_text(import_tree(saved, source)) == tree_text(import_tree(saved, state)) == saved


def test_a_tree_comes_as_a_schedule_a_node_or_text_and_from_any_context():
    domain, text = ORDERED["sequence"]
    source, schedule = state_of(domain), isl.Schedule(text)
    forms = [schedule, schedule.get_root().child(0), isl.Schedule.read_from_str(isl.Context(), text)]
    saved = tree_text(import_tree(text, source))
    forms.append("\ufeff# A comment.\r\n" + saved.replace("\n", "\r\n"))
    assert {tree_text(import_order(form, source)) for form in forms} == {saved}


def test_ids_with_payloads_are_known_by_name():
    source = state_of("[N] -> { S[i] : 0 <= i < N }")
    points = isl.Set("[N] -> { S[i] : 0 <= i < N }").set_dim_id(isl.dim_type.param, 0, isl.Id("N"))
    state = import_tree(isl.Schedule.from_domain(points.set_tuple_id(isl.Id("S", user=[1]))), source)
    assert instance_order(state, {"N": 2}) == [("S", (0,)), ("S", (1,))]


def test_a_group_made_by_isl_is_resolved():
    domain, text = ORDERED["sequence"]
    grouped = isl.Schedule(text).get_root().child(0).child(0).group(isl.Id("G")).get_schedule()
    assert "expansion" in str(grouped)
    assert instance_order(import_tree(grouped, state_of(domain)), {"N": 3}) == ast_order(text, {"N": 3})


def test_a_set_node_is_an_unordered_sequence():
    state = import_tree(ending(PAIR, IN_TURN.replace("sequence", "set")), state_of(PAIR))
    assert isinstance(state.tree, Sequence) and not state.tree.ordered


def test_statements_at_one_leaf_run_in_the_programs_order():
    state = import_tree(tree(PAIR, 'schedule: "[{ A[i] -> [i // 2]; B[i] -> [i // 2] }]"'), state_of(PAIR))
    assert [f"{name}{i}" for name, (i,) in instance_order(state, {"N": 3})] == ["A0", "A1", "B0", "B1", "A2", "B2"]


def test_branches_with_no_instances_go():
    text = ending(GRID, 'sequence: [ { filter: "{ S[i, j] : j > 5 }" }, { filter: "{ S[i, j] : j <= 5 }" } ]')
    state = import_tree(text, state_of(GRID))
    assert [type(node) for node in walk(state.tree) if isinstance(node, Sequence | Leaf)] == [Leaf]


def test_flags_and_options_are_kept_as_stated():
    text = ORDERED["options"][1].replace("options:", "permutable: 1, coincident: [ 0, 1 ], options:")
    i, j = import_tree(text, state_of(GRID)).loops.values()
    assert (i.coincident, i.unroll, j.coincident, j.unroll, j.band) == (False, False, True, True, None)
    assert i.band == Band(True, "{ separate[0]; [isolate[] -> atomic[0]]; isolate[[] -> [a, b]] : a <= 1 }")


def test_marks_become_labels():
    names = ["ps.Kernel()", "ps.Stage(S, shared)", "my mark", "ps.loops(a, b thread.x vector)"]
    band = 'schedule: "[{ S[i, j] -> [i] }, { S[i, j] -> [j] }]"'
    empty = 'schedule: "([] : { S[i, j] })", permutable: 1'
    state = import_tree(tree(GRID, *(f'mark: "{name}"' for name in names), band, empty), state_of(GRID))
    labels = [node.label for node in walk(state.tree) if isinstance(node, Mark)]
    assert labels == [Kernel(), Stage("S", "shared"), Foreign("my mark"), EmptyBand()]
    assert [(name, loop.binding, loop.vector) for name, loop in state.loops.items()] == [
        ("a", None, False),
        ("b", "thread.x", True),
    ]


@pytest.mark.parametrize(
    ("nodes", "allowed"),
    [
        (['context: "[N] -> { [] : N % 2 = 0 }"', BOTH], [0, 2, 4]),
        (['context: "[N] -> { [] : N <= 1 or N >= 4 }"', BOTH], [0, 1, 4, 5]),
        ([BOTH, 'context: "{ [t] : t < 3 }"'], [0, 1, 2, 3]),
        ([BOTH, 'context: "[k] -> { [t] : 0 <= k <= t }"'], [0, 1, 2, 3, 4, 5]),
    ],
)
def test_a_context_is_required_of_the_sizes_also_after_saving(nodes, allowed):
    source = state_of(PAIR)
    state = import_tree(tree(PAIR, *nodes), source)
    for found in state, import_tree(tree_text(state), source):
        assert [n for n in range(6) if all(r.condition.evaluate({"N": n}) for r in found.sizes.requirements)] == allowed


def test_filters_need_to_cover_only_the_sizes_that_the_context_allows():
    text = tree(GRID, 'context: "[N] -> { [] : N = 2 or N = 9 }"', 'filter: "[N] -> { S[i, j] : N = 2 or N = 9 }"')
    state = import_tree(text, state_of(GRID))
    assert instance_order(state, {"N": 2}) == ast_order(text, {"N": 2})
    placed = [leaf.instances for leaf in leaves(state.tree)]
    assert placed[0].union(placed[1]).is_equal(state.statements["S"].domain)


def test_loops_are_named_after_the_old_loop_then_the_iterator_then_the_depth():
    skewed = tree(GRID, 'mark: "ps.loops(wave)"', 'schedule: "[{ S[i, j] -> [i + j] }]"')
    source = import_tree(skewed, state_of(GRID))
    assert list(source.loops) == ["wave", "i"]
    state = import_map("{ S[i, j] -> [2i, j + i, j, j] }", source)
    assert list(state.loops) == ["c0", "wave", "j", "j#2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            ending(PAIR, IN_TURN.replace("B[i]", "B[i] : i < 2")),
            r"never runs B\(i=2\) when N = 3\.\n.*no filter of a seq",
        ),
        (ending(PAIR, IN_TURN.replace("B[i]", "B[i]; A[1]")), r"runs A\(i=1\) twice when N = 2"),
        (tree(PAIR, 'filter: "{ A[i] }"'), r"never runs B\(i=0\).*\n.*A filter node"),
        (tree("[N] -> { A[i] : 0 <= i < N }"), r"never runs B\(i=0\).*\n.*domain does not hold"),
        (tree(PAIR.replace("< N }", "<= N }")), r"runs B\(i=0\), which the program does not have"),
        (tree(PAIR, 'schedule: "[{ A[i] -> [i] }]"'), r"gives B\(i=0\) no value in member 0"),
        (tree(PAIR, 'schedule: "[{ A[i] -> [i]; B[i] -> [i] : i < 4 }]"'), r"gives B\(i=4\) no value"),
        (tree(PAIR, BOTH, 'guard: "{ [t] : t < 2 }"'), r"never runs A\(i=2\).*\n.*guard"),
        (ORDERED["extension"][1].replace("4t + 4", "4t + 5"), r"runs A\(i=4\) twice"),
        (ORDERED["extension"][1].replace("4t + 4", "4t + 3"), r"never runs A\(i=3\)"),
        (ORDERED["extension"][1].replace(" and i < N }", " }"), r"runs A\(i=1\), which the program does not have"),
        (tree(PAIR, BOTH, 'extension: "{ [0] -> A[0] }"'), r"runs A\(i=0\) twice"),
        (ORDERED["expansion"][1].replace("2t + 1", "2t + 2"), r"runs A\(i=2\) twice"),
        (ORDERED["expansion"][1].replace("2t + 1", "2t"), r"never runs A\(i=1\).*\n.*expansion"),
    ],
)
def test_a_tree_that_does_not_run_each_instance_once_is_refused_with_an_instance(text, message):
    with pytest.raises(IllegalSchedule, match=message) as caught:
        import_tree(text, state_of(PAIR))
    assert str(caught.value.source) in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (tree(PAIR.replace("B[", "C[")), "unknown statement C; the statements are A, B"),
        (tree(PAIR.replace("B[i]", "B[i, 0]")), r"gives B 2 dimensions, but it is B\[i\]"),
        (tree(PAIR, 'filter: "{ A[i]; C[] }"'), "a filter has the unknown statement C"),
        (tree(PAIR, 'filter: "{ A[i]; B[i, j] }"'), "a filter gives B 2 dimensions"),
        (tree(PAIR, 'schedule: "[{ A[i] -> [i]; B[i, j] -> [i] }]"'), "a band gives B 2 dimensions"),
        (tree(PAIR, 'schedule: "[M] -> [{ A[i] -> [i]; B[i] -> [M] }]"'), "unknown parameter M; .* are N"),
        (tree("{ [i] : 0 <= i < 3 }"), r"not of the form Statement\[iterators\]"),
        (tree(PAIR, BOTH + ', options: "{ unrol[x] }"'), "unknown AST option { unrol"),
        (tree(PAIR, BOTH + ', options: "{ unroll[x, y] }"'), "unknown AST option { unroll"),
        (tree(PAIR, BOTH + ', options: "{ isolate[[a] -> [b]] }"'), "0 outer members"),
        (tree(PAIR, BOTH, 'context: "{ [] }"'), "has 0 dimensions, but 1 band members"),
        (tree(PAIR, 'context: "[N] -> { [] : N < 0 < N }"'), "holds for no sizes"),
        (ORDERED["extension"][1].replace("[t] -> A", "[t, u] -> A"), "2 input dimensions, but 1 band members"),
        (tree(PAIR, 'mark: "ps.Stage(Z, shared)"'), "there is no array 'Z'"),
        (tree(PAIR, 'mark: "ps.Stage(A, nowhere)"'), "is damaged: expected .*shared"),
        (tree(PAIR, 'mark: "ps.Warp()"'), "not one that this version"),
        (tree(PAIR, 'mark: "ps.loops(i thread.w)"', BOTH), "it can say vector and one of block.x"),
        (tree(PAIR, 'mark: "ps.loops(i, j, k)"', BOTH), "stands over no loop for j"),
        (f'domain: "{PAIR}"\nchild:\n  schedule: "[{{ A[i] -> [i * i] }}]"', "on line 3, isl cannot read the schedule"),
        (f'domain: "{PAIR}"\nchidl:\n  mark: "m"', "line 2 has the unknown key 'chidl'"),
        (f'domain: "{PAIR}"\0child: 1', "NUL"),
        ("", "starts with `domain:`"),
        (tree(PAIR, *['mark: "m"'] * 500), "nested more than"),
        (3, "not int"),
    ],
)
def test_a_malformed_tree_is_refused_with_its_cause(text, message):
    with pytest.raises(ArgumentError, match=message):
        import_tree(text, state_of(PAIR))


@pytest.mark.parametrize(
    ("schedule", "expected", "loops"),
    [
        ("{ A[i] -> [1, i]; B[i] -> [0, -i] }", "B2 B1 B0 A0 A1 A2", ["c0", "i"]),
        ("{ A[i] -> [0, i, 1]; B[i] -> [0, i, 0] }", "B0 A0 B1 A1 B2 A2", ["i"]),
        ("{ A[i] -> [i, 1]; B[i] -> [i] }", "B0 A0 B1 A1 B2 A2", ["i"]),
        ("{ A[i] -> [2, i] : i > 0; A[0] -> [0, 0]; B[i] -> [1] }", "A0 B0 B1 B2 A1 A2", ["i#2", "i"]),
        ("[N] -> { A[i] -> T[t] : t = N - i and 0 <= i; B[i] -> T[0] }", "B0 B1 B2 A2 A1 A0", ["c0", "i#2"]),
    ],
)
def test_a_map_gives_the_lexicographic_order_of_its_times(schedule, expected, loops):
    for form in schedule, isl.UnionMap(schedule):
        state = import_order(form, state_of(PAIR))
        assert " ".join(f"{name}{i}" for name, (i,) in instance_order(state, {"N": 3})) == expected
        assert sorted(state.loops) == sorted(loops)


@pytest.mark.parametrize(
    ("schedule", "error", "message"),
    [
        ("{ A[i] -> [i] }", IllegalSchedule, r"never runs B\(i=0\).*\n.*no time"),
        ("{ A[i] -> [i]; B[i] -> [i]; B[3] -> [9] }", IllegalSchedule, r"runs B\(i=3\) twice when N = 4"),
        ("{ A[i] -> [t]; B[i] -> [i] }", IllegalSchedule, r"runs A\(i=0\) twice"),
        ("{ A[i] -> [i]; B[i] -> [i]; C[] -> [0] }", ArgumentError, "unknown statement C"),
        ("{ A[i] -> [i]; B[i] -> [i * i] }", ArgumentError, "not an isl map"),
        ("{ A[i] -> [i] }; { B[i] -> [i] }", ArgumentError, "after its closing brace"),
    ],
)
def test_a_bad_map_is_refused(schedule, error, message):
    with pytest.raises(error, match=message):
        import_map(schedule, state_of(PAIR))


def random_subtree(rng, names, depth):
    def value():
        linear = f"{rng.randint(-2, 2)}i + {rng.randint(-2, 2)}j + {rng.choice(['0', '1', 'N'])}"
        return rng.choice([linear, linear, f"({linear}) // 3", f"({linear}) % 4", f"max(i, {linear})"])

    if depth and rng.random() < 0.5:
        member = "; ".join(f"{name}[i, j] -> [({value()})]" for name in names)
        return f'{{ schedule: "[N] -> [{{ {member} }}]", child: {random_subtree(rng, names, depth - 1)} }}'
    if depth:
        cut = f"{value()} >= {rng.randint(0, 2)}"
        sides = ("; ".join(f"{name}[i, j] : {side}" for name in names) for side in (cut, f"not ({cut})"))
        branches = (
            f'{{ filter: "[N] -> {{ {side} }}", child: {random_subtree(rng, names, depth - 1)} }}' for side in sides
        )
        return f"{{ sequence: [ {', '.join(branches)} ] }}"
    return "{ sequence: [ " + ", ".join(f'{{ filter: "{{ {name}[i, j] }}" }}' for name in rng.sample(names, 2)) + " ] }"


@pytest.mark.parametrize("seed", range(20))
def test_random_trees_keep_their_order_and_their_text(seed):
    domain = "[N] -> { S[i, j] : 0 <= j <= i < N; T[i, j] : 0 <= i < 3 and 0 <= j < N }"
    text = f'{{ domain: "{domain}", child: {random_subtree(random.Random(seed), ["S", "T"], 3)} }}'
    state = import_tree(text, source := state_of(domain))
    assert instance_order(state, {"N": 4}) == ast_order(text, {"N": 4})
    assert tree_text(import_tree(saved := tree_text(state), source)) == saved


@pytest.mark.parametrize(
    "text",
    [
        tree(PAIR, 'filter: "{ A[i]; B[i]; Dead[i]; B[i, j]; [i] }"', BOTH),
        tree(PAIR, 'filter: "[M] -> { A[i]; B[i]; Dead[i] : i < M }"', BOTH),
        tree(PAIR, 'schedule: "[{ A[i] -> [i]; B[i] -> [i]; Dead[i] -> [i]; [x] -> [x] }]"'),
        f"%YAML 1.2\n---\n{tree(PAIR, BOTH)}\n...\n",
    ],
)
def test_what_says_nothing_of_the_program_is_ignored(text):
    assert tree_text(import_tree(text, state_of(PAIR))) == tree_text(import_tree(tree(PAIR, BOTH), state_of(PAIR)))
