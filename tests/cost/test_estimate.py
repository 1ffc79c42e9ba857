"""The estimate: its counts against the simulator's and against sums on paper, and its verdicts."""

import pickle

import numpy as np
import pytest

import polysched as ps

H100 = ps.Device(architecture=90, multiprocessors=132)


def softmax(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


def eliminate(a):
    for k in range(len(a)):
        for i in range(k + 1, len(a)):
            for j in range(k + 1, i + 1):
                a[i, j] -= a[i, k] * a[j, k]


def sweeps(a, b, steps):
    for _ in range(steps):
        for i in range(len(a)):
            b[i] = a[i] + 1
        for i in range(len(a)):
            a[i] = b[len(a) - 1 - i]


def network(x, weights):
    for w in weights:
        x = np.tanh(x @ w)
    return x


def gather(x, order):
    return x[order]


def numbers(*shape):
    return np.random.default_rng(0).uniform(0.1, 1, shape).astype(np.float32)


def in_launches(specification="f32[N,N]"):
    tiled = ps.trace(eliminate, specification).schedule(device=H100).tile(i=8, j=8)
    return tiled.bind({"i.tile": "block.y", "j.tile": "block.x", "i.point": "thread.y", "j.point": "thread.x"})


def test_counts_are_the_simulators():
    weights = [numbers(16, 16)] * 20
    for schedule, arguments, sizes in (
        (ps.trace(softmax, "f32[37,301]").auto("sim"), [numbers(37, 301)], {}),
        (in_launches(), [numbers(43, 43)], {"N": 43}),
        (ps.trace(network, "f32[24,16]", weights).auto("sim"), [numbers(24, 16), weights], {}),
    ):
        estimate, counted = schedule.estimate(**sizes), schedule.compile("sim").traffic(*arguments)
        assert (estimate.launches, estimate.temporary_bytes) == (counted.launches, counted.temporary_bytes)
        assert 0.8 < estimate.global_bytes / counted.global_bytes < 1.25
        assert sum(kernel.share for kernel in estimate.kernels) == pytest.approx(1)
    assert schedule.routines


@pytest.mark.parametrize("n", [0, 1, 2, 9, 1001, 100_000])
def test_a_shrinking_loop_has_its_launches_and_bytes_at_any_size(n):
    estimate = in_launches().estimate(N=n)
    assert estimate.launches == max(n - 1, 0)
    if n > 2:
        assert estimate.global_bytes == pytest.approx(16 * (n - 1) * n * (n + 1) / 6, rel=0.2)


def test_launches_that_are_alike_are_not_gone_through():
    schedule = ps.trace(sweeps, "f32[64]", "f32[64]", "T").schedule().bind({"i": "block.x", "i#2": "block.x"})
    estimate = schedule.estimate(T=10**12)
    assert (estimate.launches, estimate.global_bytes) == (2 * 10**12, 10**12 * 64 * 16)
    assert {kernel.bound for kernel in estimate.kernels} == {"launches"}


def test_each_bound_is_found():
    copy = ps.trace(lambda x: x + 1, "f32[N]")
    product = ps.trace(lambda a, b: a @ b, "f32[4096,4096]", "f32[4096,4096]").auto(device=H100).estimate()
    moved = copy.auto(device=H100).estimate(N=1 << 26)
    alone = copy.schedule(device=H100).estimate(N=1 << 26)
    assert [one.kernels[0].bound for one in (moved, product, alone)] == ["memory", "arithmetic", "too few threads"]
    assert moved.floor == pytest.approx(8 * 2**26 / 3e12, rel=0.02) and moved.seconds < 1.1 * moved.floor
    assert product.floor == pytest.approx(4096**3 / 33.5e12, rel=0.02) and product.seconds < 2 * product.floor
    assert alone.seconds > 1000 * alone.floor


def test_a_stride_and_a_gather_cost_more_than_their_bytes():
    program = ps.trace(lambda x: x + 1, "f32[8192,8192]").schedule(device=H100).tile({"out.0": 32, "out.1": 32})
    blocks = program.bind({"out.0.tile": "block.y", "out.1.tile": "block.x"})
    along, across = (blocks.bind({f"out.{axis}.point": "thread.x"}).estimate() for axis in (1, 0))
    assert along.global_bytes == across.global_bytes and across.seconds > 2 * along.seconds
    gathered = ps.trace(gather, "f32[67108864]", "i32[67108864]").auto(device=H100)
    assert gathered.estimate().seconds > 2 * gathered.estimate().floor


def test_the_host_has_its_own_estimate():
    program = ps.trace(softmax, "f32[M,1024]")
    schedule = program.auto("cpu")
    small, large = schedule.estimate(M=1000), pickle.loads(pickle.dumps(schedule)).estimate({"M": 4000})
    assert "host" in repr(large) and 3 < large.seconds / small.seconds < 16 and small.seconds >= small.floor
    assert program.auto().estimate(M=1000, target="cpu").seconds == small.seconds
    assert "host" in repr(ps.jit(gather, target="cpu").schedule(numbers(9), np.zeros(9, np.int32)).estimate())
    assert "sm_80" in repr(schedule.estimate(M=1000, target="sim"))


def test_a_schedule_from_the_cache_has_the_same(monkeypatch, tmp_path):
    monkeypatch.setenv("POLYSCHED_CACHE_SCHEDULES", "1")
    monkeypatch.setenv("POLYSCHED_CACHE_DIR", str(tmp_path / "cache"))
    first, second = (ps.trace(gather, "f32[N]", "i32[N]").auto("sim").estimate(N=10**7) for _ in range(2))
    assert first.kernels == second.kernels


@pytest.mark.parametrize(
    ("sizes", "message"),
    [({}, "needs a value for N"), ({"N": 4, "M": 4}, "no size 'M'"), ({"N": 2.5}, "an integer"), ({"N": -1}, "N = -1")],
)
def test_bad_sizes_are_refused(sizes, message):
    with pytest.raises(ps.ArgumentError, match=message):
        ps.trace(lambda x: x + 1, "f32[N]").schedule().estimate(**sizes)


def test_it_draws_a_table_and_a_roofline():
    estimate = in_launches().estimate(N=500)
    assert "eliminate_kernel0" in repr(estimate) and repr(estimate).startswith("An estimate for sm_90")
    assert all(part in estimate._repr_html_() for part in ("<svg", "<circle", "<table", "eliminate_kernel0"))
    assert "<svg" not in in_launches().estimate(N=0)._repr_html_()


def test_a_note_says_what_holds_a_schedule_back():
    def chain(x):
        for i in range(1, len(x)):
            x[i] = np.sin(x[i - 1])

    def said(function, *arguments):
        return [note for note in ps.trace(function, *arguments).auto(device=H100).notes if "estimate" in note]

    assert "about 1 of the device's 270,336 threads" in said(chain, "f32[100000]")[0]
    (note,) = said(sweeps, "f32[67108864]", "f32[67108864]", 20)
    assert "to and from memory" in note
    assert not said(chain, "f32[10]") and not said(chain, "f32[N]") and not said(gather, "f32[9]", "i32[10000000]")


@pytest.mark.parametrize(
    ("function", "arguments", "sizes"),
    [
        (lambda a, b: a @ b, lambda n: (f"f32[{n},4096]", "f32[4096,4096]"), (256, 257)),
        (lambda a, b: a @ b, lambda n: (f"f32[4096,{n}]", f"f32[{n},4096]"), (7, 8)),
        (lambda x: np.cumsum(x, axis=1), lambda n: (f"f32[16384,{n}]",), (2048, 2049)),
        (lambda a, b: a @ b.T, lambda n: ("f32[3,5000]", f"f32[{n},5000]"), (1365, 1366)),
    ],
)
def test_no_schedule_collapses_between_neighbouring_sizes(function, arguments, sizes):
    times = [ps.trace(function, *arguments(n)).auto(device=H100).estimate().seconds for n in sizes]
    assert max(times) < 1.7 * min(times)


def test_a_function_of_scalar_arguments_counts_once_for_a_loop():
    def given(x, rate):
        for t in range(1, len(x)):
            x[t] += rate * x[t - 1]

    def computed(x, alpha):
        given(x, np.exp(-np.sqrt(alpha)))

    first, second = (ps.trace(one, "f32[100000]", "f32").schedule(device=H100).estimate() for one in (given, computed))
    assert second.seconds == pytest.approx(first.seconds, rel=0.01)


def test_an_unrolled_choice_costs_one_case():
    """The six numbers that sum up a chunk are one statement, with a case for each."""

    def resonator(x, y, a, b):
        for t in range(2, len(x)):
            y[t] = x[t] + a * y[t - 1] + b * y[t - 2]

    estimate = ps.trace(resonator, "f32[16777216]", "f32[16777216]", "f32", "f32").auto(device=H100).estimate()
    assert estimate.seconds < 3.5 * estimate.floor
