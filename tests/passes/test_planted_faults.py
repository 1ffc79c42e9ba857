"""Every step's result, with a fault planted in it, is refused by the verifier.

The faults are all that a few kinds of edit give. The interpreter, which shares nothing with the verifier, says which of
them change a result.
"""

from dataclasses import replace

import numpy as np
import pytest

import polysched as ps
from polysched.analysis.folds import Update
from polysched.isl_tree.export import tree_text
from polysched.model.affine import to_set
from polysched.model.expressions import Apply, Element, postorder, rewrite
from polysched.model.index import TRUE, Index, equal, index, less
from polysched.model.rewrite import Wider
from polysched.model.statements import Assign
from polysched.model.tree import Leaf, Loop, Sequence, replaced, transform, walk
from polysched.passes.declaration import STEPS, Outcome, declaration
from polysched.passes.verify import verify
from polysched.polyhedra.sets import constant_bounds
from polysched.testing import interpret

SIZES = {"M": 5, "N": 8}


def selection(x, y):
    picked = x[x > 4]
    y[: len(picked)] = picked


def grid(x, y, z):
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            y[i, j] = x[i, j] + 1
            z[i, j] = y[i, j] * x[i, j]


def pair(x, y, z):
    for i in range(len(x)):
        y[i] = x[i] + 1
    for j in range(len(x)):
        z[j] = y[j] * 2
    for k in range(len(x)):
        x[k] = x[k] - 1


def blur(x, y):
    t = np.empty_like(x)
    for i in range(len(x)):
        t[i] = x[i] + 1
    for j in range(len(x) - 1):
        y[j] = t[j] * t[j + 1]
    for k in range(len(x) - 1):
        x[k] = y[k] + t[k]


def partition(x):
    return np.exp(x - x.max(1, keepdims=True)).sum(1)


def smooth(x):
    t = x[:-1] + x[1:]
    return t[:-1] * t[1:]


def scratch(x, y):
    t = np.empty(2, np.float32)
    for i in range(len(x)):
        for k in range(2):
            t[k] = x[i, k]
        y[i] = t[0] - t[1]


def differences(a):
    for j in range(len(a) - 1):
        a[j] = a[j + 1] - a[j]


def row_sums(x, y):
    for i in range(x.shape[0]):
        y[i] = 1
        for j in range(x.shape[1]):
            y[i] += x[i, j]
        x[i, 0] = y[i]


def centre(x):
    return x - x.sum(1)[:, None]


def scan(x, y):
    s = np.float32(1)
    for j in range(len(x)):
        s += x[j]
        y[j] = s


def histogram(x, bins):
    for j in range(len(x)):
        bins[int(x[j]) % 4] += x[j]


def scatter(x, y):
    for j in range(len(x)):
        y[int(x[j]) % 7] = x[j]


def offsets(x, y):
    s = np.float32(1)
    for j in range(len(x)):
        y[j] = s
        s += x[j]


def tally(x, bins, y):
    for j in range(len(x)):
        bins[int(x[j]) % 4] = max(bins[int(x[j]) % 4], x[j])
        x[j] += 1
        y[j] = x[j]


def running(x, y):
    for j in range(1, len(x)):
        y[j] = y[j - 1] * x[j] + 1


def overwritten(x, y):
    for i in range(len(x)):
        y[i] = x[i] + 1
    for j in range(2, len(x)):
        y[j] = y[j - 2] * x[j]


def largest(x, out):
    best, at = np.float32(-1), -1
    for j in range(len(x)):
        if x[j] > best:
            best, at = x[j], j
    out[0], out[1] = best, at


def substitution(lower, x):
    for i in range(len(x)):
        for j in range(i):
            x[i] -= lower[i, j] * x[j] / 16


def product(a, b, c):
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            for k in range(a.shape[1]):
                c[i, j] += a[i, k] * b[k, j]
    for m in range(len(c)):
        c[m, 0] *= 2


def jacobi(a, b):
    for _ in range(5):
        b[1:-1] = a[:-2] + a[2:]
        a[1:-1] = b[:-2] - b[2:]


def walls(a):
    for _ in range(3):
        old = a.copy()
        a[1:-1] = old[:-2] + 2 * old[2:]
        a[0] = a[1]


def paths(d):
    for k in range(len(d)):
        for i in range(len(d)):
            for j in range(len(d)):
                d[i, j] += d[i, k] - d[k, j] / 4


def elimination(a):
    for k in range(len(a)):
        a[k + 1 :, k] /= a[k, k] + 64
        a[k + 1 :, k + 1 :] += a[k + 1 :, k, None] * a[k, k + 1 :]


def quarters(x, y):
    sums = [x[:, 2 * k : 2 * k + 2].sum(1) for k in (0, 1, 2, 3)]
    y[:] = sums[0] - sums[1] * sums[2] + sums[3]


def layers(x, a, b):
    return (x @ a) @ b


def decay(x):
    rate = np.float32(1)
    for t in range(3):
        for i in range(len(x)):
            x[i] += rate * t
        rate *= np.float32(0.5)


def lowest(x, least, at):
    for j in range(len(x)):
        if 6 - x[j] < least[np.int32(x[j]) % 4]:
            least[np.int32(x[j]) % 4] = 6 - x[j]
            at[np.int32(x[j]) % 4] = x[j]


def labelled(x, y):
    for i in range(len(x)):
        y[i] = x[i, (i + 1) % 3]


def gram(x, c):
    for i in range(len(c)):
        for j in range(len(c)):
            c[i, j] = 0
            for k in range(len(x)):
                c[i, j] += x[k, i] * x[k, j]


def scalars(a):
    a[0] = a[1] + 1
    a[2] = a[0] * 3


GRID = grid, "f32[4,8]", "f32[4,8]", "f32[4,8]"
ROWS = grid, "f32[M,N]", "f32[M,N]", "f32[M,N]"
PAIR = pair, "f32[N]", "f32[N]", "f32[N]"
BLUR = blur, "f32[9]", "f32[8]"
SUMS = row_sums, "f32[3,8]", "f32[3]"
PRODUCT = product, "f32[4,8]", "f32[8,4]", "f32[4,4]"
LAYERS = layers, "f32[3,4]", "f32[4,4]", "f32[4,4]"
WALLS = walls, "f32[6]"
JACOBI = jacobi, "f32[9]", "f32[9]"


def warps(start):
    return start.tile(k=4).map_warps("i", "j", block=[32, 32], warp=[16, 32], lane=[4, 8], step=[2, 2])


# The last step of each chain is the one that is tested.
CASES = {
    "accumulate": ((substitution, "f32[N,N]", "f32[N]"), lambda s: s.accumulate("j")),
    "adopt": (GRID, lambda s: s.adopt(tree_text(s.reorder("j", "i")._state))),
    "alternate": (WALLS, lambda s: s.compose("S0", "S1", "S2").alternate("_")),
    "assume": (ROWS, lambda s: s.assume("j", most=8)),
    "atomic": ((tally, "f32[N]", "f32[4]", "f32[N]"), lambda s: s.atomic("j")),
    "bind": (GRID, lambda s: s.bind("i", "block.x")),
    "branch": (ROWS, lambda s: s.branch("i", by="j", most=4)),
    "branch of a scatter": ((scatter, "f32[N]", "f32[7]"), lambda s: s.branch("j", by="j", most=4)),
    "compact": ((selection, "f32[8]", "f32[8]"), lambda s: s.compact("positions.0")),
    "compose": (WALLS, lambda s: s.compose("S0", "S1", "S2")),
    "carry": ((running, "f32[N]", "f32[N]"), lambda s: s.carry("j")),
    "compute_at": (BLUR, lambda s: s.tile(j=4).compute_at("t", "j.tile")),
    "defer": ((offsets, "f32[N]", "f32[N]"), lambda s: s.defer("j", "S1")),
    "distribute": (GRID, lambda s: s.distribute("j")),
    "duplicate": (BLUR, lambda s: s.duplicate("t", "S2")),
    "elect": ((scatter, "f32[N]", "f32[7]"), lambda s: s.elect("j")),
    "elect with a gather": ((histogram, "f32[N]", "f32[4]"), lambda s: s.elect("j", gather=True)),
    "extract": (LAYERS, lambda s: s.extract("S2")),
    "fixed_point": ((histogram, "f32[N]", "f32[4]"), lambda s: s.fixed_point("j")),
    "flatten": (GRID, lambda s: s.flatten("i", "j")),
    "flatten at any size": (ROWS, lambda s: s.flatten("i", "j")),
    "fuse": (PAIR, lambda s: s.fuse("i", "j")),
    "fuse_rows": (
        (centre, "f32[3,8]"),
        lambda s: s.fuse_rows({"S0": ["tmp.0"], "S1": ["tmp.0", "tmp.r0"], "S2": ["out.0", "out.1"]}, rows=1),
    ),
    "fuse_folds": ((partition, "f32[2,5]"), lambda s: s.fuse_folds("S1", "S3", size=2)),
    "inline": (BLUR, lambda s: s.inline("t")),
    "locate": ((largest, "f32[N]", "f32[2]"), lambda s: s.locate("j")),
    "locate through an index": ((lowest, "f32[N]", "f32[4]", "f32[4]"), lambda s: s.locate("j")),
    "map_elementwise": (BLUR, lambda s: s.map_elementwise(block=[4], thread=[2], step=[1])),
    "map_rows": (SUMS, lambda s: s.reduce("j").map_rows("i", block=[2, 8], thread=[2, 4], step=[1, 1])),
    "map_tiles": ((smooth, "f32[9]"), lambda s: s.overlap("S0", "S1", tile=[4]).map_tiles("out.tile0", step=[4])),
    "map_threads": (GRID, lambda s: s.map_threads("j", x=2, y=2)),
    "map_warps": (PRODUCT, warps),
    "mark_scalars": ((scalars, "f32[4]"), lambda s: s.mark_scalars()),
    "merge": (GRID, lambda s: s.merge("i", "j")),
    "mirror": ((gram, "f32[2,3]", "f32[3,3]"), lambda s: s.mirror("i")),
    "move": ((grid, *GRID[1:]), lambda s: s.distribute("i").move("i#2", after="i")),
    "overlap": ((smooth, "f32[N]"), lambda s: s.overlap("S0", "S1", tile=[4])),
    "pack": (PRODUCT, lambda s: warps(s).pack("k.tile")),
    "pick": ((labelled, "f32[3,4]", "f32[3]"), lambda s: s.pick("i", "x", axis=1)),
    "pipeline": (PRODUCT, lambda s: warps(s).pack("k.tile").pipeline("k.tile")),
    "preserve": ((differences, "f32[N]"), lambda s: s.preserve("a", "j")),
    "privatize": ((scratch, "f32[N,2]", "f32[N]"), lambda s: s.privatize("t")),
    "record": ((decay, "f32[N]"), lambda s: s.record("rate", "t")),
    "reduce": (SUMS, lambda s: s.reduce("j")),
    "reindex": ((elimination, "f32[4,4]"), lambda s: s.reindex("S1")),
    "reorder": (GRID, lambda s: s.reorder("j", "i")),
    "reverse": (GRID, lambda s: s.reverse("i")),
    "reverse_reduction": (SUMS, lambda s: s.reverse_reduction("j")),
    "roll": ((quarters, "f32[N,8]", "f32[N]"), lambda s: s.roll({"tmp.0": 1})),
    "share_bins": (
        (tally, "f32[N]", "f32[4]", "f32[N]"),
        lambda s: s.atomic("j").bind(j="block.x").share_bins("bins", at="j", bins=4),
    ),
    "shift": (GRID, lambda s: s.shift("j", 1, statements=["S1"])),
    "sieve": ((scatter, "f32[N]", "f32[7]"), lambda s: s.sieve("j", 3)),
    "skew": (GRID, lambda s: s.skew("j", by="i")),
    "snapshot": ((paths, "f32[4,4]"), lambda s: s.snapshot("k")),
    "split": (GRID, lambda s: s.split("j", 3)),
    "split_recurrence": ((running, "f32[4]", "f32[4]"), lambda s: s.split_recurrence("j", 2, 2, 1)),
    "split_reduction": (SUMS, lambda s: s.split_reduction("j", 3)),
    "split_reduction of a scan": ((scan, "f32[N]", "f32[N]"), lambda s: s.split_reduction("j", 3)),
    "split_reduction of a scatter": ((histogram, "f32[N]", "f32[4]"), lambda s: s.split_reduction("j", 3)),
    "split_tail": (GRID, lambda s: s.split_tail("j", 3)),
    "stage": (GRID, lambda s: s.bind(i="block.x", j="thread.x").stage("x", scope="shared")),
    "tensorize": (PRODUCT, lambda s: s.tensorize("i", "j", "k", instruction="tf32")),
    "tile": (GRID, lambda s: s.tile(i=2, j=4)),
    "tile_pivots": ((elimination, "f32[5,5]"), lambda s: s.tile_pivots("k", 2)),
    "tile_time": (JACOBI, lambda s: s.tile_time("_", 2, tile=[4])),
    "trim": ((overwritten, "f32[N]", "f32[N]"), lambda s: s.trim("S0")),
    "unflatten": (GRID, lambda s: s.unflatten("j", 3)),
    "unroll": (GRID, lambda s: s.unroll("j", 2)),
    "vectorize": (GRID, lambda s: s.vectorize("j", 4)),
    "spell_out": ((row_sums, "f32[N,3]", "f32[N]"), lambda s: s.spell_out("j")),
    "widen": (SUMS, lambda s: s.widen("j")),
    "within": (LAYERS, lambda s: s.extract("S2").within(0, "split", ["tmp.0", 2])),
    "write_out": ((row_sums, "f32[N,3]", "f32[N]"), lambda s: s.write_out("j")),
}


def wrong_orders(state):
    """Two neighbours change places, or a loop runs backwards."""
    for node in walk(state.tree):
        if isinstance(node, Sequence):
            for n in range(1, len(node.children)):
                parts = list(node.children)
                parts[n - 1], parts[n] = parts[n], parts[n - 1]
                yield {"tree": replaced(state.tree, node, replace(node, children=tuple(parts)))}
        elif isinstance(node, Loop):
            backwards = tuple({name: value.neg() for name, value in dim.items()} for dim in node.dims)
            yield {"tree": replaced(state.tree, node, replace(node, dims=backwards))}


def wrong_subscripts(state):
    """One read or write is mirrored along its last axis, and so stays in bounds."""
    for name, statement in state.statements.items():
        target, value = statement.body.target, statement.body.value
        bodies = [Assign(mirrored(state, target), value)]
        for read in (node for node in postorder([value]) if isinstance(node, Element)):
            wrong = mirrored(state, read)
            bodies.append(Assign(target, rewrite(value, lambda node: wrong if node is read else node)))  # noqa: B023
        for body in bodies:
            if body != statement.body:
                yield {"statements": {**state.statements, name: replace(statement, body=body)}}


def mirrored(state, element):
    if not element.subscripts or not isinstance(last := element.subscripts[-1], Index):
        return element
    return replace(element, subscripts=(*element.subscripts[:-1], state.arrays[element.array].shape[-1] - 1 - last))


def lost_instances(state):
    """A statement loses the first value of an iterator: from its leaves alone, or from its domain too."""
    for name, statement in state.statements.items():
        lost = statement.domain
        if statement.iterators:
            first = constant_bounds(state.sizes.given(lost), len(statement.iterators) - 1)[0]
            lost = to_set(less(index(statement.iterators[-1]), first + 1), name, statement.iterators)

        def without(node, name=name, lost=lost):
            is_own = isinstance(node, Leaf) and node.statement == name
            return Leaf(name, node.instances.subtract(lost)) if is_own else node

        tree, smaller = transform(state.tree, without), replace(statement, domain=statement.domain.subtract(lost))
        yield {"tree": tree}
        yield {"tree": tree, "statements": {**state.statements, name: smaller}}


def results(state, specifications):
    random, arrays = np.random.default_rng(0), []
    for specification in specifications:
        shape = [int(SIZES.get(extent, extent)) for extent in specification[4:-1].split(",")]
        arrays.append((random.permutation(np.prod(shape)) + 1).reshape(shape).astype(np.float32))
    result = interpret(state, *arrays)
    return [*arrays, *([] if result is None else [result])]


def is_right(state, expected, specifications):
    try:
        found = results(state, specifications)
    except ps.InternalError:  # It read what nothing had written, or left an array.
        return False
    return all(np.allclose(a, b, rtol=1e-5, atol=0) for a, b in zip(found, expected, strict=True))


def test_there_is_a_case_for_every_step():
    assert {case.split()[0] for case in CASES} == STEPS.keys()


def last_step(case):
    """The states at the start, before the last step, and after it. The last has not been verified."""
    (function, *specifications), chain = CASES[case]
    start = ps.trace(function, *specifications).schedule(device=ps.Device())
    *earlier, step = chain(start).steps
    assert step.name == case.split()[0]
    before = start.apply(*earlier)._state
    after = declaration(step.name).run(before, *step.args, **step.options)
    return start._state, before, after.state if isinstance(after, Outcome) else after


def with_body(state, name, body):
    return replace(state, statements={**state.statements, name: replace(state.statements[name], body=body)})


@pytest.mark.parametrize("plant", [wrong_orders, wrong_subscripts, lost_instances])
@pytest.mark.parametrize("case", CASES)
def test_a_fault_that_changes_a_result_is_caught(case, plant):
    (_, *specifications), _ = CASES[case]
    start, before, after = last_step(case)
    expected = results(start, specifications)
    assert is_right(verify(before, after), expected, specifications)

    caught = 0
    for changes in plant(after):
        faulty = replace(after, **changes)
        try:
            verify(before, faulty)
        except (ps.IllegalSchedule, ps.InternalError):
            caught += not caught and not is_right(faulty, expected, specifications)
        else:
            assert is_right(faulty, expected, specifications), f"the verifier let this pass:\n{tree_text(faulty)}"
    assert caught


@pytest.mark.parametrize("name", ["load_x", "store_out"])
def test_an_access_that_has_lost_its_guard_is_caught(name):
    _, before, after = last_step("overlap")
    unguarded = after.statements[name].with_elements(lambda element: replace(element, guard=TRUE))
    with pytest.raises(ps.InternalError, match=f"{name} would reach outside"):
        verify(before, with_body(after, name, unguarded.body))


def test_a_wide_value_may_not_pass_through_an_integer():
    _, before, after = last_step("widen")
    body = after.statements["S1_store"].body
    truncated = Apply(body.value.dtype, "cast", (Apply(np.dtype("i8"), "cast", (body.value,)),))
    with pytest.raises(ps.IllegalSchedule, match="changes the value"):
        verify(before, with_body(after, "S1_store", Assign(body.target, truncated)))


def test_a_term_that_is_counted_twice_is_caught():
    _, before, after = last_step("split_reduction")
    body = after.statements["S1_finish"].body
    partial = body.value.children[1]
    first = replace(partial, subscripts=(*partial.subscripts[:-1], index(0)))
    value = replace(body.value, operands=(body.target, replace(body.value, operands=(partial, first))))
    with pytest.raises(ps.IllegalSchedule, match="repeated"):
        verify(before, with_body(after, "S1_finish", Assign(body.target, value)))


def test_chunks_are_proved_at_a_size_that_has_several():
    before = ps.trace(product, *["f32[N,N]"] * 3).schedule().flatten("i", "j")._state
    after = declaration("split_reduction").run(before, "k", 4).state
    verify(before, after)
    finish = after.statements["S0_finish"].substituted({"k.chunk": index(0)})
    with pytest.raises(ps.IllegalSchedule, match="changes the value that is read from c"):
        verify(before, replace(after, statements={**after.statements, "S0_finish": finish}))


def test_two_loops_of_one_name_are_caught():
    state = ps.trace(*PAIR).schedule()._state
    with pytest.raises(ps.InternalError, match="two loops have the name i"):
        verify(state, state.reordered(replaced(state.tree, state.loop("j"), replace(state.loop("j"), name="i"))))


def test_instances_that_a_statement_does_not_have_are_caught():
    state = ps.trace(*BLUR).schedule()._state
    (leaf,) = state.leaves["S2"]
    more = leaf.instances.union(to_set(equal(index("k"), 8), "S2", ["k"]))
    with pytest.raises(ps.InternalError, match="has none such"):
        verify(state, state.reordered(replaced(state.tree, leaf, Leaf("S2", more))))


def test_a_narrower_accumulator_does_not_pass_for_a_wider_one(monkeypatch):
    half, widened = np.dtype(np.float16), Update.widened
    monkeypatch.setattr(Update, "widened", lambda update: widened(update)._in(half))
    monkeypatch.setattr("polysched.passes.rewrites.widen.Wider", lambda _, arrays: Wider(half, arrays))
    with pytest.raises((ps.IllegalSchedule, ps.InternalError), match=r"keeps less|changes the value"):
        ps.trace(*SUMS).schedule().widen("j")


def test_a_step_cannot_leave_the_verifier_without_a_state_to_compare_with():
    state = ps.trace(*GRID).schedule()._state
    with pytest.raises(ps.InternalError, match="does not say how it stands for the old one"):
        verify(state, state.as_source())
