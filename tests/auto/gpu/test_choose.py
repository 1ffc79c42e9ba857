"""What `auto` makes of each kind of program."""

import math

import numpy as np
import pytest

import polysched as ps
from polysched.auto import parallelism, scheduler
from polysched.auto.gpu.serial import serial_loops
from polysched.polyhedra.context import budget
from tests.support.programs import diagonal, kernels_text, matmul, run, run_auto
from tests.support.stencils import defined
from tests.support.tracing import sample


def bias_gelu(x, b):
    v = x + b
    return 0.5 * v * (1 + np.tanh(0.7978845608 * (v + 0.044715 * v * v * v)))


def dequantize(q, scale):
    return q.astype(np.float16) * scale


@pytest.mark.parametrize(
    ("function", "arguments", "width"),
    [
        (bias_gelu, [sample(6, 512), sample(512)], 4),
        (bias_gelu, [sample(2, 3, 1001, dtype="f2"), sample(1001, dtype="f2")], 8),
        (dequantize, [sample(7, 509, dtype="i1"), sample(7, 1, dtype="f2")], 8),
        (dequantize, [sample(700, 3, dtype="i1"), sample(700, 1, dtype="f2")], 8),
        (np.add, [np.asfortranarray(sample(33, 65)), np.asfortranarray(sample(33, 65, seed=1))], 4),
        (np.add, [sample(9, 128)[:, :100], sample(9, 100, seed=1)[::-1, ::-1]], 4),
    ],
)
def test_an_elementwise_function_is_one_kernel_of_wide_stores_whatever_its_rows(function, arguments, width):
    schedule, module = run_auto(lambda a, b: function(a, b), *arguments)
    assert len(module.kernels) == 1
    assert f"ps::store<{width}>" in kernels_text(schedule)
    assert "ps::load<" in kernels_text(schedule)


def test_symbolic_rows_may_be_shorter_than_a_vector():
    schedule = ps.trace(dequantize, "i8[M,N]", "f16[M,1]").auto()
    for shape in (40, 1), (40, 3), (9, 7), (9, 8), (3, 1001), (0, 5), (5, 0):
        run(schedule, dequantize, sample(*shape, dtype="i1"), sample(shape[0], 1, dtype="f2"))


def test_a_misaligned_store_gets_a_head_in_the_same_kernel():
    def doubled(x):
        x *= 2

    schedule, module = run_auto(doubled, sample(3000)[1:])
    assert len(module.kernels) == 1
    assert "ps::store<4>" in kernels_text(schedule)


def test_several_results_share_a_kernel_and_their_loads():
    def both(x, y):
        return x + y, x * y

    _, module = run_auto(both, sample(1024), sample(1024, seed=1))
    traffic = module.traffic(sample(1024), sample(1024))
    assert (traffic.launches, traffic.global_bytes) == (1, 4 * 1024 * 4)


def test_a_transposed_operand_goes_through_shared_memory():
    _, module = run_auto(lambda x, y: x + y.T, sample(70, 45), sample(45, 70, seed=1))
    assert module.kernels[0].shared_bytes > 0


def test_a_product_stages_its_operands_and_its_sum():
    schedule = ps.trace(matmul, "f32[M,K]", "f32[K,N]", "f32[M,N]").auto()
    assert [(step.name, step.args) for step in schedule.steps[-3:-1]] == [("stage", ("C",)), ("pack", ("k.tile",))]
    run(schedule, matmul, sample(70, 17), sample(17, 65), sample(70, 65))


def test_a_parallel_loop_is_brought_outside_a_serial_one():
    def columns(x, y):
        for k in range(x.shape[0]):
            for j in range(x.shape[1]):
                y[j] += x[k, j]

    _, module = run_auto(columns, sample(9, 2000), sample(2000))
    assert module.traffic(sample(9, 2000), sample(2000)).launches == 1


def test_a_host_loop_remains_only_where_dependences_force_it():
    def sweeps(a, b):
        for _ in range(3):
            b[1:-1] = a[:-2] + a[::-1][2:]
            a[1:-1] = b[:-2] - b[2:]

    for n, launches in (30000, range(3, 7)), (100, [1]):
        _, module = run_auto(sweeps, sample(n), sample(n, seed=1))
        assert module.traffic(sample(n), sample(n)).launches in launches


def test_a_loop_is_cut_around_its_pivot():
    def normalised(x, k):
        for i in range(x.shape[0]):
            x[i] -= x[k]

    schedule = ps.trace(normalised, "f32[N]", "size").auto()
    assert not any("One thread" in note for note in schedule.notes)
    for k in 0, 300, 599:
        run(schedule, normalised, sample(600), k)


def test_serial_work_is_noted():
    def scan(a):
        for i in range(3, -1, -1):
            a[i] += a[i + 1]

    schedule, _ = run_auto(scan, np.ones(5))
    assert schedule.notes == ("One thread runs S0: every loop around carries a dependence.",)


def test_past_its_budget_the_scheduler_yields_to_the_sources_order(monkeypatch):
    def lagging(A):
        for i in range(1, A.shape[0]):
            A[i, 0] += 1
            A[i, 1] = A[i - 1, 0]

    program = ps.trace(lagging, "f32[M,N]")
    with monkeypatch.context() as patch:
        patch.setattr(parallelism, "SCHEDULER_BUDGET", 100)
        starved = program.auto()
    assert any("more than 100 isl operations" in note for note in starved.notes)
    assert "adopt" in [step.name for step in program.auto().steps]
    run(starved, lagging, sample(6, 7))


def test_a_step_past_the_budget_is_an_error_and_the_next_call_works():
    schedule = ps.trace(diagonal, "f32[M,N]").schedule()
    with pytest.raises(ps.BudgetExceeded), budget("tiling", 50):
        schedule.skew("j", by="i").tile(i=4, j=4)
    run(schedule.skew("j", by="i").tile(i=4, j=4), diagonal, sample(6, 7))


def test_thirty_statements_each_with_its_own_size():
    function = defined(
        f"def f({', '.join(f'x{n}' for n in range(30))}):\n" + "".join(f"  x{n} += 1\n" for n in range(30))
    )
    schedule = ps.trace(function, *(f"f32[N{n}]" for n in range(30))).auto()
    run(schedule, function, *(sample(n) for n in range(30)))


def test_a_thousand_chained_statements_are_one_kernel():
    function = defined("def f(x):\n" + "  x = x + 1\n" * 1000 + "  return x\n")
    module = ps.trace(function, "f32[3]").auto().compile(target="sim")
    assert (module(np.ones(3, np.float32)).tolist(), len(module.kernels)) == ([1001] * 3, 1)


def test_a_copy_that_keeps_a_loop_parallel_is_not_inlined():
    def advance(a):
        a[:-1] = a[1:] * 2

    schedule, _ = run_auto(advance, sample(3000))
    assert not any("One thread" in note for note in schedule.notes)


def test_what_watches_an_iteration_runs_in_its_kernel():
    def escape_time(c):
        z, count = np.zeros_like(c), np.zeros(c.shape, np.int32)
        for _ in range(20):
            z = np.where(np.abs(z) < 2, z * z + c, z)
            count += np.abs(z) < 2
        return count

    c = np.linspace(-3, 1, 9 * 35).reshape(9, 35)
    counted = run_auto(escape_time, c)[1].traffic(c)
    assert counted.launches == 1
    assert counted.temporary_bytes <= c.nbytes


def test_scratch_with_a_row_for_each_iteration_gets_no_further_axis():
    def sweeps(u):
        scratch = np.empty_like(u)
        for _ in range(2):
            for i in range(u.shape[0]):
                scratch[i, 0] = u[i, 0]
                for j in range(1, u.shape[1]):
                    scratch[i, j] = scratch[i, j - 1] * 3 - u[i, j]
                for j in range(u.shape[1]):
                    u[i, j] = scratch[i, u.shape[1] - 1 - j]

    u = sample(70, 33, dtype="i4")
    assert run_auto(sweeps, u)[1].traffic(u).temporary_bytes <= 2 * u.nbytes


def test_a_deep_nest_is_not_given_to_the_scheduler():
    names = [f"i{n}" for n in range(scheduler.DEEPEST + 1)]
    domain = f"{{ S[{', '.join(names)}] : 0 <= {', '.join(names)} < 2 }}"
    program = ps.Program.from_isl([(domain, f"x[{' + '.join(names)}] += 1")], {"x": "i32[16]"})
    schedule, x = program.auto("sim"), np.zeros(16, np.int32)
    schedule.compile("sim")(x)
    assert x.tolist() == [math.comb(len(names), n) for n in range(16)]
    assert any("loops deep" in note for note in schedule.notes)


def tangled(A, B, C, x, y):
    n = len(x)
    for i in range(n):
        for j in range(i):
            B[i, j + 1] += y[i] if j == n - 2 else C[j + 1, j]
            for k in range(n):
                s = x[j] + min(j, k)
                B[i, k] = s + min(y[k], x[j])
                A[i, n - 1 - j] = C[i, k] + B[i, k]
        B[i, i] += A[n - 1, (i + 1) % n] * x[i]


@pytest.mark.parametrize(("n", "most", "refused"), [(37, 80, False), (37, 10, True), (5, 80, True)])
def test_tangled_dependences_at_a_fixed_size_do_not_stall_the_scheduler(n, most, refused, monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_PIECES", most)
    monkeypatch.setattr(serial_loops, "plain_loops", lambda plan: ())  # A copy of A would untangle it.
    arguments = [np.random.default_rng(k).integers(1, 9, (n, n)[: 2 - k // 3]) for k in range(5)]
    schedule = ps.trace(tangled, *arguments).auto("sim")
    assert any("a cycle of its dependences has" in note for note in schedule.notes) == refused
    run(schedule, tangled, *arguments)


def test_a_write_to_one_chosen_element_of_each_row_is_parallel():
    def lower(p, labels):
        p[np.arange(len(labels)), labels] -= 1

    schedule = ps.trace(lower, "f32[M,N]", "i64[M]").auto()
    assert not any("One thread" in note for note in schedule.notes)
    run(schedule, lower, sample(301, 7), np.arange(301) % 11 - 4)


def test_updates_that_overlap_are_gathered_by_the_element_that_they_change():
    def convolve(x, w, y):
        for i in range(len(x)):
            for k in range(len(w)):
                y[i + k] += x[i] * w[k]

    schedule, module = run_auto(convolve, sample(3000, dtype="i4"), sample(5, dtype="i4"), sample(3004, dtype="i4"))
    assert [kernel.grid[0] > 1 for kernel in module.kernels] == [True]
    assert schedule.notes == ()


def test_tiny_matrices_share_a_block():
    _, module = run_auto(np.matmul, sample(503, 3, 4), sample(503, 4, 3, seed=1))
    assert [kernel.block[0] > 128 for kernel in module.kernels] == [True]
