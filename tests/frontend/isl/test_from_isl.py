import islpy as isl
import numpy as np
import pytest

import polysched as ps
from polysched.analysis.dependences import is_parallel
from polysched.errors import ArgumentError, DataError, IllegalSchedule, Unsupported
from polysched.frontend.c.scanner import identifiers, with_flat_subscripts
from polysched.frontend.isl.from_isl import from_isl
from polysched.model.tree import Sequence
from polysched.testing.interpreter import instance_order, interpret

LINE = "[N] -> { S[i] : 0 <= i < N }"
VECTORS = {"x": "f32[N]", "y": "f32[N]"}
INIT = "[M, N] -> { Init[i, j] : 0 <= i < M and 0 <= j < N }"
UPDATE = "[M, N, K] -> { Update[i, j, k] : 0 <= i < M and 0 <= j < N and 0 <= k < K }"
MATRICES = {"A": "f64[M,K]", "B": "f64[K,N]", "C": "f64[M,N]"}
ZERO, PRODUCT = "C[i, j] = 0", "C[i, j] += A[i, k] * B[k, j]"
FUSED = "{ Init[i, j] -> [i, j, 0]; Update[i, j, k] -> [i, j, 1, k] }"
TREE = f"""
domain: "{isl.UnionSet(INIT).union(isl.UnionSet(UPDATE))}"
child:
  schedule: "[{{ Init[i, j] -> [j]; Update[i, j, k] -> [j] }}]"
  child:
    sequence:
    - filter: "{{ Init[i, j] }}"
    - filter: "{{ Update[i, j, k] }}"
"""
BOUND = f"""
domain: "{LINE}"
child:
  mark: "ps.loops(i thread.x)"
  child:
    schedule: "[{{ S[i] -> [i] }}]"
"""


def random(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).uniform(1, 2, shape).astype(dtype)


def opaque(code, **accesses):
    return [{"domain": LINE, "code": code, **accesses}]


@pytest.mark.parametrize(
    ("statements", "order"),
    [
        ([(INIT, ZERO), (UPDATE, PRODUCT)], None),
        ([(isl.Set(UPDATE), PRODUCT), (isl.BasicSet(INIT), ZERO)], FUSED),
        ({INIT: ZERO, isl.UnionSet(UPDATE): PRODUCT}, isl.UnionMap(FUSED)),
        (
            [
                {"domain": INIT, "body": ZERO},
                {"name": "Update", "domain": UPDATE.replace("Update", ""), "body": PRODUCT},
            ],
            TREE,
        ),
        ({"Init": (INIT, ZERO), "Update": {"domain": UPDATE, "body": PRODUCT}}, isl.Schedule(TREE)),
        ({"Update": PRODUCT, "Init": ZERO}, TREE),
    ],
)
def test_every_form_of_the_arguments_gives_the_same_product(statements, order):
    state = from_isl(statements, MATRICES, order, name="matmul")
    assert (state.signature.name, [p.name for p in state.signature.parameters]) == ("matmul", ["A", "B", "C"])
    for m, k, n in (3, 4, 2), (2, 0, 1):
        a, b, c = random(m, k, dtype=float), random(k, n, dtype=float), np.full((m, n), np.nan)
        interpret(state, a, b, c)
        np.testing.assert_allclose(c, a @ b)


def test_the_default_order_is_statement_by_statement_with_loops_named_after_the_iterators():
    state = from_isl(
        [("{ B[j] : 0 <= j < 2 }", "x[j] = 1"), ("{ A[0:1, j] : j = 0 or j = 2 }", "x[j] = 2")], {"x": "i8[3]"}
    )
    assert list(state.loops) == ["j", "i0", "j#2"] and state.before is None
    assert instance_order(state, {}) == [("B", (0,)), ("B", (1,)), *(("A", (i, j)) for i in (0, 1) for j in (0, 2))]


@pytest.mark.parametrize(
    "value",
    [
        "x[i] * 0.1 + h[i]",
        "h[i] * 3 + 0.5",
        "k[i] // 2 + k[i] % 3",
        "k[i] / 2 + k[i] * 100",
        "k[i] + x[i] * alpha",
        "np.sqrt(x[i]) + exp(-x[i]) + math.sin(x[i]) + abs(k[i]) ** 2",
        "max(x[i], 1.5) - minimum(h[i], 1.25)",
        "where(k[i] > 0, x[i], i) + float32(N - i)",
        "x[i - 1] if i > 0 else -1",
        "x[i + 1] if i + 1 < N and x[i + 1] > 1.5 else x[0]",
        "x[(i - 2) % 5] + x[N - 1 - i] + x[i * i % N]",
        "x[k[i]].astype(np.int32)",
    ],
)
def test_a_body_has_numpys_types_and_values(value):
    arrays = {"x": "f32[N]", "h": "f16[N]", "k": "i8[N]", "y": "f64[N]"}
    state = from_isl([(LINE, f"y[i] = {value}")], arrays, scalars={"alpha": "f64"})
    given = {"x": random(7), "h": random(7, dtype=np.float16), "k": np.arange(-3, 4, dtype=np.int8)}
    interpret(state, **given, y=(y := np.full(7, np.nan)), alpha=np.float64(0.3))
    names = {**vars(np), "np": np, "math": __import__("math"), "max": max, "N": 7, "alpha": np.float64(0.3), **given}
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(y, [eval(value, {**names, "i": i}) for i in range(7)], rtol=1e-12)


def test_scalars_temporaries_and_sizes_of_their_own():
    state = from_isl(
        [
            ("{ Clear[] }", "s = 0"),
            ("[N, start] -> { Sum[i] : 0 <= i <= N and i >= start }", "s += x[i]"),
            ("{ Scale[] }", "y[0] = s * alpha + shift"),
        ],
        {"x": "f32[N+1]", "shift": "size", "y": "f32[1]"},
        scalars={"alpha": "f32"},
        temporaries={"s": "f32[]"},
    )
    assert [p.name for p in state.signature.parameters] == ["x", "shift", "y", "alpha", "N", "start"]
    x, y = np.float32([1, 2, 4]), np.float32([np.nan])
    for start, total in (-5, 7), (1, 6):
        interpret(state, x, 100, y, 2.0, 2, start)
        assert y[0] == 2 * total + 100


def test_an_access_that_fits_only_some_sizes_becomes_a_requirement():
    for statements in (
        [(LINE, "y[i] = x[2 * i]")],
        opaque("y[i] = x[2 * i];", reads="{ S[i] -> x[2i] }", writes="{ S[i] -> y[i] }"),
    ):
        sizes = from_isl(statements, {"x": "f32[M]", "y": "f32[N]"}).sizes
        sizes.complete({"M": 5, "N": 3})
        with pytest.raises(ArgumentError, match=r"axis 0 of x at S needs .* M = 4, N = 3"):
            sizes.complete({"M": 4, "N": 3})


def test_a_subscript_from_data_is_checked_as_the_program_runs():
    state = from_isl([(LINE, "y[p[i]] += x[i]")], {"p": "i32[N]", **VECTORS})
    interpret(state, np.int32([1, 1]), np.float32([2, 3]), y := np.float32([1, 1]))
    assert y.tolist() == [1, 6]
    with pytest.raises(DataError):
        interpret(state, np.int32([0, 2]), np.float32([2, 3]), y)


def test_any_names_work():
    domain = isl.Set("[n] -> { S[i] : 0 <= i < n }").set_tuple_name("für")
    domain = domain.set_dim_name(isl.dim_type.param, 0, "mod").set_dim_name(isl.dim_type.set, 0, "min")
    state = from_isl(
        [(domain, "double[min] = α[mod - 1 - min] + exp")], {"α": "f32[mod]", "double": "f32[mod]", "exp": "f32"}
    )
    interpret(state, np.float32([1, 2]), y := np.float32([9, 9]), 0.5)
    assert (y.tolist(), list(state.statements), list(state.loops)) == ([2.5, 1.5], ["für"], ["min"])


def test_an_iterator_may_share_a_name_that_the_body_does_not_use():
    state = from_isl([("{ S[N, x] : 0 <= N < 2 and 0 <= x < 3 }", "y[0] += 1")], VECTORS)
    interpret(state, np.float32([0]), y := np.float32([1]))
    assert y[0] == 7


def test_a_set_node_stays_unordered_only_where_its_children_are_independent():
    order = 'domain: "{ A[]; B[] }"\nchild:\n  set:\n  - filter: "{ B[] }"\n  - filter: "{ A[] }"'
    for second, ordered in ("x[1] = 2", False), ("x[0] = 2", True):
        tree = from_isl({"A": "x[0] = 1", "B": second}, {"x": "f32[2]"}, order).tree
        assert isinstance(tree, Sequence) and (tree.ordered, tree.children[0].statement) == (ordered, "B")


@pytest.mark.parametrize(
    ("statements", "parallel"),
    [
        (opaque("y[i] = x[i];", reads="{ S[i] -> x[i] }", writes="{ S[i] -> y[i] }"), True),
        (opaque("y[i] = x[0];", reads="{ S[i] -> x[*] }", writes="{ S[i] -> y[i] }"), True),
        (opaque("y[i] = y[0];", reads="{ S[i] -> y[0] }", writes="{ S[i] -> y[i] }"), False),
        (opaque("f(y);", writes="{ S[i] -> y[j] : 0 <= j <= i }"), False),
        (opaque("b = a;", reads={"a": "{ S[i] -> x[i - 1] : i > 0 }"}, writes={"b": "{ S[i] -> y[i] }"}), True),
        (opaque("b = a;", reads={"a": "{ S[i] -> y[i - 1] : i > 0 }"}, writes={"b": "{ S[i] -> y[i] }"}), False),
    ],
)
def test_declared_accesses_decide_the_dependences_of_opaque_code(statements, parallel):
    state = from_isl(statements, VECTORS)
    assert is_parallel(state, state.loop("i")) == parallel


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("A[i][j] = A[ i + 1, f(j, 2) ];", "A[i * s + j] = A[( i + 1) * s + ( f(j, 2) )];"),
        ("A[A[0][1]] [x[2]] += A[k];", "A [(A[0 * s + 1]) * s + (x[2])] += A[k];"),
        ('p.A[i][j] = "A[i][j]"[0]; // A[i][j]', 'p.A[i][j] = "A[i][j]"[0]; // A[i][j]'),
    ],
)
def test_subscripts_in_c_become_flat(code, expected):
    assert with_flat_subscripts(code, {"A": ["s", "t"]}, "it") == expected


def test_only_variables_count_as_names_in_c():
    assert identifiers("double a = min(b.c, 1e-5f) + ps::d; /* e */ f->g = 'h';", "it") == {"a", "b", "f"}


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ([(LINE, "y[i] = x[i - 1]")], r"S\(i=0\) is out of bounds: it uses position -1 on axis 0 of x: f32\[N\]"),
        ([(LINE, "y[i + 1] = 0")], r"S\(i=1\) is out of bounds: it uses position 2 .* y: f32\[N\], when N = 2"),
        (opaque("y[i + 1] = 0;", writes="{ S[i] -> y[i + 1] }"), r"S\(i=1\) is out of bounds"),
        (opaque("a = 0;", writes={"a": "{ S[i] -> y[i - 1] }"}), r"S\(i=0\) is out of bounds"),
        ([("{ S[i] : i >= 0 }", "y[0] = 0")], "domain of S is not bounded"),
        ([("{ S[i] : 0 <= i < N }", "y[i] = 0")], "not an isl set.*every parameter is declared"),
        ([(LINE, "y[i] = z[i]")], "uses z, which is no array"),
        ([(LINE, "y[i, 0] = 0")], r"gives 2 subscripts to y: f32\[N\]"),
        ([(LINE, "y[i] = x.sum()")], "works on whole arrays"),
        ([(LINE, "y[i] = 1; x[i] = 1")], "must be one assignment"),
        ([(LINE, "y[i] = (float) x[i];")], "is not Python.*C is given as code"),
        ([(LINE, "N = 1")], "assigns to `N`"),
        ([(LINE, "y[i] = 0"), (LINE, "x[i] = 0")], "two statements are called S"),
        ([("{ S[x] : 0 <= x < 2 }", "y[x] = 0")], "x in S is both an iterator and an array"),
        ({"T": (LINE, "y[i] = 0")}, "statement T has a domain for S"),
        ({"S": "y[i] = 0"}, "has no domain"),
        ([{"domain": LINE, "bdoy": ""}], "unknown key 'bdoy'"),
        ([{"domain": LINE, "body": "y[i] = 0", "writes": "{ S[i] -> y[i] }"}], "reads and writes go with code"),
        ([3], "a statement is a"),
        (LINE, "list or a dict"),
        (opaque("y[i] = x[i];", writes="{ S[i] -> y[i] }"), "uses x, but neither reads nor writes"),
        (opaque("", writes="{ S[i] -> z[i] }"), "name no array"),
        (opaque("", writes="{ T[i] -> y[i] }"), "starts from no statement"),
        (opaque("", writes="{ S[i] -> y[i, 0] }"), "does not lead from"),
        (opaque("", writes="[K] -> { S[i] -> y[K] }"), "the parameter K"),
        (opaque("", writes={"a": "{ S[i] -> y[*] }"}), "more than one element"),
        (opaque("", writes={"int": "{ S[i] -> y[i] }"}), "needs a C name"),
        (opaque("", reads={"a": "{ S[i] -> x[i] }"}, writes={"a": "{ S[i] -> y[i] }"}), "different elements"),
        (opaque("} else {"), "unmatched '}'"),
        (opaque("/* open"), r"unmatched '/\*'"),
        (opaque("y[i][0] = 1;", writes="{ S[i] -> y[i] }"), "gives y 2 subscripts"),
    ],
)
def test_a_bad_statement_is_refused_with_its_cause(statements, message):
    with pytest.raises(ArgumentError, match=message):
        from_isl(statements, VECTORS)


@pytest.mark.parametrize("value", ["np.load('f')", "x.__class__", "[n for n in x]", "(lambda: 1)()", "exp(x[i], 1, 2)"])
def test_a_body_is_no_general_python(value):
    with pytest.raises(Unsupported, match="<S>:1: "):
        from_isl([(LINE, f"y[i] = {value}")], VECTORS)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"arrays": {"y": "float[N]"}}, ArgumentError, "is not like"),
        ({"arrays": {"y": "vector"}}, ArgumentError, "is not like"),
        ({"arrays": {"y": np.zeros(3)}}, ArgumentError, "needs a specification"),
        ({"arrays": ["f32[N]"]}, ArgumentError, "must be a dict"),
        ({"scalars": {"N": "f32"}}, ArgumentError, "name of a size too"),
        ({"temporaries": {"y": "f32[N]"}}, ArgumentError, "given twice"),
        ({"temporaries": {"t": "f32"}}, ArgumentError, "must be an array"),
        ({"arrays": {"y": "f32[N]"}, "temporaries": {"x": "f32[N]"}}, ArgumentError, r"S\(i=0\) reads the temporary x"),
        ({"order": "{ S[i] -> [i] : i > 0 }"}, IllegalSchedule, r"never runs S\(i=0\)"),
        ({"order": 3}, ArgumentError, "not int"),
        ({"order": BOUND}, ArgumentError, r"program.schedule\(tree\)"),
    ],
)
def test_bad_arrays_and_orders_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        from_isl([(LINE, "y[i] = x[i]")], **{"arrays": VECTORS, **options})


def test_a_temporary_must_be_written_wherever_it_is_read():
    statements = [("[N] -> { W[i] : 0 <= i < N and i != 3 }", "t[i] = x[i]"), (LINE, "y[i] = t[i]")]
    with pytest.raises(ArgumentError, match=r"S\(i=3\) reads the temporary t before it is written"):
        from_isl(statements, VECTORS, temporaries={"t": "f32[N]"})


def test_a_long_body_does_not_recurse():
    state = from_isl([(LINE, "y[i] = x[i]" + " + 1" * 1000)], VECTORS)
    interpret(state, np.float32([1]), y := np.float32([0]))
    assert y[0] == 1001


def test_opaque_code_and_python_bodies_run_together_on_the_simulator():
    rows = "[M] -> { Row[i] : 0 <= i < M }"
    accesses = "{ Row[i] -> A[i, *]; Twice[i, j] -> A[i, j] }"
    program = ps.Program.from_isl(
        [
            {
                "domain": "[M, K] -> { Twice[i, j] : 0 <= i < M and 0 <= j < K }",
                "code": "A[i, j] = alpha * A[i * K + j] + i; // A[i][j]",
                "writes": accesses,
            },
            {
                "domain": rows,
                "code": "total = before; for (int k = 0; k < K; k++) total += A[i][k]; next = total;",
                "reads": [accesses, {"before": "{ Row[i] -> x[i - 1] : i > 0 }"}],
                "writes": {"total": "{ Row[i] -> y[i] }", "next": "[M] -> { Row[i] -> z[i + 1] : i + 1 < M }"},
            },
            (rows.replace("Row", "Last"), "y[i] -= x[i]"),
        ],
        {"A": "f32[M,K]", "x": "f32[M]", "y": "f32[M]", "z": "f32[M]"},
        scalars={"alpha": "f32"},
    )
    for schedule in program.schedule(), program.schedule().bind({"j": "thread.x", "i#2": "block.x"}):
        a, x, y, z = random(5, 3), random(5), np.full(5, np.nan, "f4"), np.full(5, -1, "f4")
        totals = (2 * a + np.arange(5)[:, None]).sum(1) + np.array([0, *x[:-1]])
        schedule.compile(target="sim")(a, x, y, z, 2.0)
        np.testing.assert_allclose([y, z], [totals - x, [-1, *totals[:-1]]], rtol=1e-5)


def test_opaque_code_converts_half_precision_itself():
    code = "y[i] = ps::to_half(sqrtf(ps::from_half(x[i])) + a);"
    statements = opaque(code, reads=["{ S[i] -> x[i] }", {"a": "{ S[i] -> x[0] }"}], writes="{ S[i] -> y[i] }")
    program = ps.Program.from_isl(statements, {"x": "f16[N]", "y": "f16[N]"})
    program.schedule().compile(target="sim")(np.float16([4, 9]), y := np.float16([np.nan, np.nan]))
    assert y.tolist() == [6, 7]
