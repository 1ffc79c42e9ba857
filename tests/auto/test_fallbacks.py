"""Programs on which isl or a strategy fails or takes too long still compile, and give plain Python's result."""

import random

import islpy as isl
import numpy as np
import pytest

import polysched as ps
from polysched.analysis import dataflow
from polysched.auto import phases, plain
from polysched.auto.cpu import choose as choose_for_host
from polysched.auto.gpu import choose
from polysched.auto.plan import Candidate
from polysched.compiling import executables
from polysched.errors import BudgetExceeded
from polysched.polyhedra.context import budget, if_possible
from polysched.testing.interpreter import interpret
from polysched.testing.random_programs import function_of
from tests.support.orders import random_ordered
from tests.support.updates import arguments


def integers(*shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(1, 99, shape) for shape in shapes]


def check(function, shapes, target):
    """The schedule that `auto` makes, once it has been seen to compute what the function does."""
    found, expected = integers(*shapes), integers(*shapes)
    schedule = ps.trace(function, *found).auto(target=target)
    schedule.compile(target=target)(*found)
    function(*expected)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    return schedule


def notes_of(schedule):
    return "\n".join(schedule.notes)


def rotate(x, t):
    for i in range(7):
        for j in range(i):
            x[(i + 1) % 7] = x[6 - j]
            x[6 - i] = t[i, j]


def test_a_write_at_a_remainder(target):
    check(rotate, [7, (7, 7)], target)


def test_a_skewed_order_of_updates_to_one_element(target):
    domains = "A[i, j] : 0 < j < i <= n", "B[i] : 0 < i <= n", "C[i, j, k] : 0 < k < i < j <= n"
    order = "{ A[i, j] -> [2i + 2j + 1, j, 0]; B[i] -> [4i + 1, 0, 0]; C[i, j, k] -> [2i + 2j, 1 - i, k] }"
    statements = [(f"[n] -> {{ {domain} }}", "h[0] = h[0] * 3 + 1") for domain in domains]
    h = np.zeros(1, np.int64)
    ps.Program.from_isl(statements, {"h": "i64[1]"}, order=order).auto(target=target).compile(target=target)(h, 3)
    assert h[0] == sum(3**n for n in range(7))


def test_a_later_write_hides_one_that_lies_in_two_places(target):
    bodies = {"Three": "t[i] = 3", "Seven": "t[i] = 7", "Copy": "y[i] = t[i]"}
    statements = [(f"{{ {name}[i] : 0 <= i < 5 }}", body) for name, body in bodies.items()]
    order = "{ Three[i] -> [0, i] : i < 4; Three[i] -> [1, i] : i >= 4; Seven[i] -> [2, i]; Copy[i] -> [3, i] }"
    program = ps.Program.from_isl(statements, {"y": "i64[5]"}, temporaries={"t": "i64[5]"}, order=order)
    program.auto(target=target).compile(target=target)(y := np.zeros(5, np.int64))
    assert y.tolist() == [7] * 5


@pytest.mark.parametrize("seed", [0, 1, 2, 99])
def test_random_piecewise_orders(seed):
    case, expected = random_ordered(random.Random(seed)), arguments()
    case.run(*expected)
    for target in "cpu", "sim":
        schedule = case.program().auto(target=target)
        interpret(schedule, *(found := arguments()))
        np.testing.assert_array_equal(found, expected)
        assert "fault" not in notes_of(schedule)


def test_a_strided_loop_whose_start_has_cases(target):
    """isl's own loops for this tree run instances that the statement does not have."""
    case, expected = random_ordered(random.Random(1218)), arguments()
    case.run(*expected)
    case.program().schedule().fuse("c2", "i").skew("c3", by="c2").compile(target=target)(*(found := arguments()))
    np.testing.assert_array_equal(found, expected)


def tables(a, b):
    for i in range(1, 64):
        for j in range(1, 64):
            a[i, j] = a[i - 1, j] + a[i, j - 1]
    for i in range(1, 64):
        b[i, 0] = i
        for j in range(1, 64):
            b[i, j] = b[i - 1, j] ^ b[i, j - 1]


@pytest.mark.filterwarnings("ignore:overflow")
def test_two_wavefronts_get_loops_of_different_names():
    schedule = check(tables, [(64, 64)] * 2, "sim")
    assert "i.tile#2" in schedule.loops() and "wavefront" not in notes_of(schedule)


def coupled(x):
    for a in range(3):
        for b in range(3):
            for c in range(4):
                for d in range(4):
                    for e in range(4):
                        for g in range(4):
                            for k in range(2):
                                x[k, 3 * a + 5 * b + 7 * c + 11 * d + 13 * e + 17 * g] ^= x[
                                    k, 31 * a + 29 * b + 23 * c + 19 * d + 17 * e + 13 * g
                                ]


def test_coupled_subscripts_hold_back_only_their_own_loops():
    check(coupled, [(2, 400)], "cpu")
    loops = ps.trace(coupled, "i64[2,400]").schedule().loops()
    assert loops["k"].parallel and not loops["a"].parallel


def two_nests(x, y):
    x += y
    y[1:] = x[:-1] * 3


@pytest.mark.parametrize("fault", [KeyError("planted"), isl.Error("planted"), ps.ArgumentError("planted")])
@pytest.mark.parametrize(
    ("target", "module", "name"),
    [("sim", choose, "fuse_nests"), ("sim", choose, "_map_elements"), ("cpu", choose_for_host, "order_nests")],
)
@pytest.mark.parametrize("in_candidate", [True, False])
def test_a_strategy_that_fails_is_undone(target, module, name, fault, in_candidate, monkeypatch, caplog):
    def steps(plan):
        plan.take("reverse", next(name for name, loop in plan.state.loops.items() if not loop.binding), why="")
        raise fault

    def failing(plan, _):
        yield Candidate("It is not reversed", steps) if in_candidate else steps(plan)

    monkeypatch.setattr(module, name, failing)
    schedule = check(two_nests, [1 << 17] * 2, target)
    assert "planted" in notes_of(schedule) and "planted" in caplog.text
    assert "reverse" not in [step.name for step in schedule.steps]
    assert any(loop.binding for loop in schedule.loops().values())
    caplog.clear()


@pytest.mark.parametrize("failures", [1, 2])
@pytest.mark.parametrize(("target", "name"), [("sim", "lower"), ("cpu", "generate_function")])
def test_a_schedule_that_yields_no_code_gives_way(target, name, failures, monkeypatch):
    real, left = getattr(executables, name), [ps.DeviceLimit("a planted kernel", "threads", 2, 1)] * failures

    def failing(*given):
        if left:
            raise left.pop()
        return real(*given)

    monkeypatch.setattr(executables, name, failing)
    schedule = check(two_nests, [1 << 17] * 2, target)
    assert notes_of(schedule).count("planted") == failures
    assert bool(schedule.steps) == (failures == 1)


def test_nests_get_threads_after_the_budget_has_ended(monkeypatch):
    monkeypatch.setattr(phases, "TOTAL_BUDGET", 100)
    schedule = check(two_nests, [999] * 2, "sim")
    assert "plainest mapping" in notes_of(schedule) and "One thread" not in notes_of(schedule)


def test_of_too_many_nests_the_largest_get_threads(monkeypatch):
    monkeypatch.setattr(plain, "MOST_KERNELS", 2)
    monkeypatch.setattr(plain, "FEW_KERNELS", 1)
    function = function_of("def f(x, y, z):\n    x += 1\n    y += 2\n    z += 3\n")
    assert "One thread runs S0, S2." in notes_of(check(function, [50, 900, 70], "sim"))


@pytest.mark.parametrize("target", ["sim", "cpu"])
def test_a_loop_of_too_many_accesses_keeps_its_order(target, monkeypatch):
    monkeypatch.setattr(dataflow, "_MOST_PAIRS", 50)
    body = "".join(f"        x[i] = x[i - {n % 2}] ^ (y[i] + {n})\n" for n in range(14))
    check(function_of(f"def f(x, y):\n    for i in range(1, 50):\n{body}"), [50, 50], target)


def test_a_long_serial_program_takes_several_kernels():
    body = "".join(f"    x[{n}] = x[{n + 1}] + {n}\n" for n in range(120))
    function = function_of(f"def f(x):\n    for i in range(1, 130):\n        x[i] ^= x[i - 1]\n{body}")
    assert len(check(function, [130], "sim").compile(target="sim").kernels) == 2


def work():
    return [isl.Set(f"{{ [i] : 0 <= i < {n} }}").lexmax() for n in range(200)]


def test_budgets_nest():
    with budget("the whole", 10**7):
        with pytest.raises(BudgetExceeded, match="a part"), budget("a part", 5000):
            work()
        assert work()
    with pytest.raises(BudgetExceeded, match="the whole"), budget("the whole", 5000), if_possible(), budget("a part"):
        work()


def test_the_clock_ends_a_budget():
    with pytest.raises(BudgetExceeded, match="s of CPU"), budget("the whole", seconds=-1), budget("a part"):
        work()
    assert work()


def test_an_error_of_isl_comes_out_as_ours(monkeypatch):
    schedule = ps.trace(two_nests, "i64[9]", "i64[9]").schedule()

    def refuse(*_):
        raise isl.Error("planted")

    monkeypatch.setattr(isl.AstBuild, "node_from_schedule", refuse)
    with pytest.raises(ps.InternalError, match="planted"):
        schedule.compile(target="sim")


@pytest.mark.parametrize("where", ["cpu", "sim"])
def test_reshapes_in_a_chain_are_not_all_inlined(where):
    def shuffle(x):
        for _ in tuple(range(8)):
            x = np.roll(x.reshape(7, 11, 13).transpose(2, 0, 1).reshape(-1), 5) * 0.5 + x
        return x

    x = np.arange(1001.0)
    assert ps.jit(shuffle, target=where)(x).tolist() == shuffle(x).tolist()
