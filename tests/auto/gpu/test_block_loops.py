"""A serial loop around a batch, or around little work, runs inside a kernel and gives what NumPy gives."""

import copy

import numpy as np
import pytest

import polysched as ps
from benchmarks.cliff_programs import viterbi
from polysched.auto.gpu.serial.block_loops import unmapped_loops
from polysched.auto.plan import Plan

H100 = ps.Device(architecture=90, multiprocessors=132)


def recurrent(x, u, h):
    for b in range(x.shape[1]):
        for t in range(1, len(x)):
            for i in range(len(u)):
                s = x[t, b, i]
                for j in range(len(u)):
                    s += u[i, j] * h[t - 1, b, j]
                h[t, b, i] = np.tanh(s)


def power(a, v):
    for _ in range(9):
        w = (a * v[:, None, :]).sum(axis=2)
        v[:] = w / np.abs(w).sum(axis=1, keepdims=True)


def descend(a, v, loss):
    rate = np.float32(0.5)
    for t in range(len(loss)):
        loss[t] = np.sqrt((v * v).sum())
        v -= rate * np.tanh((a * v[:, None, :]).sum(axis=2))
        rate *= np.float32(0.9)
        v[:] = v[:, ::-1] * rate


def substitute(lower, b, x):
    for i in range(len(x)):
        x[i] = b[i] - lower[i, :i] @ x[:i] / len(x)


def attract(x, energy):
    for t in range(len(energy)):
        d = x[:, None] - x
        x += (d / (d * d + 0.1) ** 1.5).sum(1) * 0.001
        energy[t] = np.sum(np.abs(x[:, None] - x))


def mirror(x):
    for _ in range(5):
        y = np.empty_like(x)
        for b in range(len(x)):
            for i in range(x.shape[1]):
                y[b, i] = x[b, i] + 1
        for c in range(len(x)):
            for j in range(x.shape[1]):
                x[c, j] = y[c, x.shape[1] - 1 - j] / 2


def samples(*shapes):
    random = np.random.default_rng(0)
    return [random.uniform(-1, 1, shape).astype(np.float32) for shape in shapes]


def run(schedule, function, arguments):
    """Compare with Python, on the simulator, which also looks for races. Returns the traffic."""
    module, expected, found = schedule.compile(target="sim"), copy.deepcopy(arguments), copy.deepcopy(arguments)
    for got, wanted in zip([*(module(*found) or ()), *found], [*(function(*expected) or ()), *expected], strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)
    return module.traffic(*arguments)


@pytest.mark.parametrize(
    ("function", "shapes", "launches"),
    [
        (viterbi, [(13, 13), (3, 35, 13)], 3),
        (recurrent, [(7, 3, 33), (33, 33), (7, 3, 33)], 1),
        (power, [(2001, 3, 3), (2001, 3)], 1),
        (descend, [(3, 20, 20), (3, 20), 9], 3),
        (substitute, [(67, 67), 67, 67], 1),
        (attract, [37, 4], 1),
    ],
)
def test_the_loop_runs_inside_a_kernel(function, shapes, launches):
    arguments = samples(*shapes)
    schedule = ps.trace(function, *arguments).auto(device=H100)
    assert run(schedule, function, arguments).launches == launches
    assert not any("inside a kernel" in note for note in schedule.notes)


def test_problems_that_only_a_total_joins_are_a_batch():
    def settle(a, shifts, total):
        for shift in shifts:
            v = a[0] + shift
            for _ in range(9):
                v = np.tanh(a @ v / 8)
            total[:] = total / 2 + v

    arguments = samples((33, 33), 7, 33)
    schedule = ps.trace(settle, *arguments).auto(device=H100)
    assert schedule.estimate().kernels[0].threads >= 7 * 32 and "distribute" in [x.name for x in schedule.steps]
    assert run(schedule, settle, arguments).launches == 2


def test_a_temporary_that_no_thread_has_room_for_stays_in_memory():
    def twice(x):
        for b in range(len(x)):
            y = np.empty_like(x[b])
            for i in range(x.shape[1]):
                for j in range(x.shape[2]):
                    y[i, j] = x[b, i, j] + 1
            for k in range(x.shape[1]):
                for m in range(x.shape[2]):
                    x[b, k, m] = y[k, m] * y[k, m]

    x = samples((2, 60, 8))[0].astype(np.complex128)
    blocks = ps.trace(twice, x).schedule().privatize("y").bind(b="block.x")
    assert run(blocks.map_threads("j", "m", x=4, virtual=2), twice, [x]).temporary_bytes == x.nbytes


def test_each_operand_of_a_batch_is_loaded_once():
    arguments = samples((5, 32, 32), (5, 32))
    traffic = run(ps.trace(power, *arguments).auto(device=H100), power, arguments)
    assert (traffic.loaded_bytes, traffic.temporary_bytes) == (sum(one.nbytes for one in arguments), 0)


def test_lengths_with_no_example_get_a_version_inside_a_kernel():
    def relax(a, x):
        for i in range(len(x)):
            x[i] = a[i] @ x / len(x)

    schedule = ps.trace(relax, "f32[N,N]", "f32[N]").auto(device=H100)
    assert run(schedule, relax, samples((35, 35), 35)).launches == 1
    assert schedule.estimate(N=100_000).launches >= 100_000


def test_much_work_keeps_the_whole_device():
    assert ps.trace(attract, "f64[1000]", "f64[100]").auto(device=H100).estimate().launches >= 100


def test_a_sum_in_place_is_shared_among_threads():
    def cheapest(cost):
        for length in range(2, len(cost)):
            for i in range(len(cost) - length):
                for k in range(i + 1, i + length):
                    cost[i, i + length] = min(cost[i, i + length], cost[i, k] + cost[k, i + length])

    arguments = samples((67, 67))
    schedule = ps.trace(cheapest, *arguments).auto(device=H100)
    assert "accumulate" in [step.name for step in schedule.steps]
    run(schedule, cheapest, arguments)


@pytest.mark.parametrize(
    ("count", "launch", "is_split"), [(1000, 2500, True), (1000, 10**8, False), (10**6, 2500, False)]
)
def test_sums_over_a_triangle_get_partial_results_where_those_repay(count, launch, is_split):
    def pairs(a, s):
        for b in range(len(s)):
            for i in range(a.shape[1]):
                for j in range(i):
                    s[b] += a[b, i] * a[b, j]

    device = ps.Device(architecture=90, multiprocessors=132, launch_nanoseconds=launch)
    steps = ps.trace(pairs, f"f32[{count},64]", f"f32[{count}]").auto(device=device).steps
    assert ("split_reduction" in [step.name for step in steps]) == is_split


def test_a_thread_loads_for_many_iterations_of_its_recurrence_at_once():
    def there_and_back(x, y):
        for j in range(1, x.shape[1]):
            y[:, j] = np.sin(y[:, j - 1] + x[:, j])
        for k in range(x.shape[1] - 2, -1, -1):
            x[:, k] = np.cos(x[:, k + 1]) * y[:, k]

    arguments = samples((11, 67), (11, 67))
    schedule = ps.trace(there_and_back, *arguments).auto(device=H100)
    assert [step.options["scope"] for step in schedule.steps if step.name == "stage"] == ["register"] * 2
    run(schedule, there_and_back, arguments)


def test_a_few_large_problems_share_the_whole_device():
    def settle(a, v):
        for b in range(len(a)):
            v[b] += 1
            for _ in range(3):
                v[b] = np.tanh(a[b] @ v[b] / 16)

    arguments = samples((2, 801, 801), (2, 801))
    assert run(ps.trace(settle, *arguments).auto(device=H100), settle, arguments).launches > 3


def test_blocks_reuse_their_temporaries_from_one_iteration_to_the_next():
    (x,) = samples((3, 70))
    batch = ps.trace(mirror, x).schedule().privatize("y").fuse("b", "c").reorder("b", "_").bind(b="block.x")
    assert run(batch.split("_", 2).map_threads("i", "j", x=8, y=2, virtual=2), mirror, [x]).temporary_bytes == x.nbytes


def test_blocks_that_would_then_share_a_temporary_keep_its_copies():
    def shifting(x):
        y = np.empty((2, 12), x.dtype)
        for b in range(3):
            for t in range(2):
                for i in range(4):
                    y[t, 4 * ((b + t) % 3) + i] = x[b, i]
                for j in range(4):
                    x[b, j] += y[t, 4 * ((b + t) % 3) + 3 - j]

    (x,) = samples((3, 4))
    schedule = ps.trace(shifting, x).schedule().bind(b="block.x").map_threads("i", "j", x=4)
    assert run(schedule, shifting, [x]).temporary_bytes == 2 * x.nbytes


def test_only_a_scalar_that_a_nest_reads_is_recorded():
    schedule = ps.trace(descend, "f32[2,3,3]", "f32[2,3]", "f32[4]").schedule()
    with pytest.raises(ps.IllegalSchedule, match="needs a scalar"):
        schedule.record("v", "t")
    with pytest.raises(ps.IllegalSchedule, match="nothing to do"):
        schedule.record("rate", "t").record("rate", "t")


def test_threads_cannot_share_a_loop_that_passes_values_on():
    schedule = ps.trace(substitute, "f32[9,9]", "f32[9]", "f32[9]").schedule()
    with pytest.raises(ps.IllegalSchedule, match="would not wait"):
        schedule.map_threads("i", x=4)
    with pytest.raises(ps.ArgumentError, match="a pass must take"):
        schedule.map_threads("i")
    with pytest.raises(ps.IllegalSchedule, match="needs a serial loop"):
        schedule.reduce("tmp.r0").bind({"tmp.r0": "thread.x"}).map_threads("tmp.r0", y=2)


def test_a_loop_that_an_earlier_step_has_rebuilt_is_taken_as_it_is_now():
    plan = Plan(ps.trace(lambda a: (a + 1, a * 2), "f32[5,5]").schedule()._state, {})
    found = unmapped_loops(plan)
    next(found)
    plan.take("split", "out1.1", 2, why="")
    assert next(found) is plan.state.loop("out1.0")
