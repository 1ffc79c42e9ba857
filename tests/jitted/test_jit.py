"""`jit` from end to end, against the function itself."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module

import numpy as np
import pytest

import polysched as ps
from tests.support.handwritten import numbers
from tests.support.machines import without_driver


@pytest.fixture
def traces(monkeypatch):
    """The symbolic sizes of each trace that `jit` makes."""
    module, made = import_module("polysched.jitted.function"), []
    real = module.trace_call

    def trace(*args, **options):
        made.append(set(options["symbolic"]))
        return real(*args, **options)

    monkeypatch.setattr(module, "trace_call", trace)
    return made


def agrees(jitted, make):
    """`make()` gives the arguments, afresh. Results and arguments must end up as they do without `jit`."""
    ours, theirs = make(), make()
    found, expected = jitted(*ours), jitted.__wrapped__(*theirs)
    assert type(found) is type(expected)
    for a, b in zip((found, *ours), (expected, *theirs), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def add(a, b):
    return a + b


def scale(x, factor=2.0, *, shift=0.0):
    """Scale, then shift."""
    return x * factor + shift


def test_jit_is_a_call_or_a_decorator(caplog):
    with without_driver():
        bare = ps.jit(scale)
        assert (bare.__name__, bare.__doc__, caplog.messages) == ("scale", scale.__doc__, [])
        for jitted in bare, ps.jit()(scale), ps.jit(target="sim")(scale):
            agrees(jitted, lambda: (numbers(5),))
        assert len(caplog.messages) == 1 and "on the host" in caplog.messages[0]


@pytest.mark.parametrize("make", [lambda: ps.jit("sim"), lambda: ps.jit(target="gpu"), lambda: ps.jit(add, device=80)])
def test_wrong_options_are_refused_at_once(make):
    with pytest.raises(ps.ArgumentError):
        make()


def test_an_extent_becomes_symbolic_once_it_has_changed(target, traces):
    jitted = ps.jit(add, target=target)
    for rows in 5, 5, 7, 9, 300, 5:
        agrees(jitted, lambda rows=rows: (numbers(rows * 6).reshape(rows, 6), numbers(6)))
    assert traces == [set(), {("a", 0)}]
    for rows in 1, 0:
        agrees(jitted, lambda rows=rows: (numbers(rows * 6).reshape(rows, 6), numbers(6)))


def test_symbolic_extents_still_broadcast_or_say_why_not():
    jitted = ps.jit(add, target="sim")
    for n, m in (5, 5), (3, 3), (1, 3), (3, 1), (0, 1):
        agrees(jitted, lambda n=n, m=m: (numbers(2 * n).reshape(n, 2), numbers(2 * m).reshape(m, 2)))
    with pytest.raises(ps.BroadcastError, match=r"\(2, 2\) and \(3, 2\)"):
        jitted(numbers(4).reshape(2, 2), numbers(6).reshape(3, 2))


def test_an_integer_becomes_symbolic_and_a_failed_requirement_traces_again(traces):
    jitted = ps.jit(lambda x, n: x[:n] + 1, target="sim")
    for n in 3, 5, 7, 9:
        agrees(jitted, lambda n=n: (numbers(10), n))
    assert traces == [set(), {("n", None)}]
    for n in 11, -3, 0:
        agrees(jitted, lambda n=n: (numbers(10), n))


def test_a_scalars_type_matters_and_its_value_does_not(traces):
    jitted = ps.jit(add, target="sim")
    scalars = [1.5, 2.5, np.float32(2), np.float32(3), np.float64(2), 2, True, np.int64(2), np.int64(3), 0.5]
    for scalar in scalars:
        agrees(jitted, lambda scalar=scalar: (np.arange(4, dtype=np.int8), scalar))
    assert len(traces) == len(set(map(type, scalars)))


def test_names_and_defaults_reach_the_right_parameters(target, traces):
    jitted, x = ps.jit(scale, target=target), numbers(4)
    calls = [((x,), {}), ((x, 3.0), {}), ((x,), {"shift": 3.0}), ((), {"shift": 1.0, "factor": 5.0, "x": x})]
    for args, kwargs in calls * 2:
        np.testing.assert_array_equal(jitted(*args, **kwargs), scale(*args, **kwargs))
    assert len(traces) == 1
    with pytest.raises(ps.ArgumentError, match="too many positional"):
        jitted(x, 1.0, 2.0)


def test_any_callable_and_any_signature():
    def mixed(*arrays, **named):
        return arrays[0] - arrays[-1] + named["z"]

    offset, x = numbers(3), numbers(3)[::-1].copy()

    def shift_first(y, source=offset):
        y[1:] = source[:-1]

    np.testing.assert_array_equal(ps.jit(mixed, target="sim")(x, x, offset, z=x), 2 * x - offset)
    np.testing.assert_array_equal(ps.jit(partial(add, b=1.0), target="sim")(x), x + 1)
    jitted = ps.jit(shift_first, target="sim")
    jitted(x), jitted(offset)
    assert (x.tolist(), offset.tolist()) == ([3, 1, 2], [1, 1, 2])


GAIN = 2


def test_what_the_function_reads_from_outside_is_watched(monkeypatch, traces):
    offset = [1]
    jitted = ps.jit(lambda x, axes: x.transpose(axes) * GAIN + offset[0], target="sim")
    x, axes = numbers(4).reshape(2, 2), [0, 1]
    set_gain = partial(monkeypatch.setitem, globals(), "GAIN", 3)
    for change in lambda: None, set_gain, partial(offset.insert, 0, 5), axes.reverse:
        change()
        for _ in range(2):
            agrees(jitted, lambda: (x, axes))
    assert len(traces) == 4


class Layer:
    def __init__(self, gain):
        self.gain = gain

    @ps.jit(target="sim")
    def apply(self, x):
        return doubled(x) * self.gain


@ps.jit(target="sim")
def doubled(x):
    return x + x


def test_a_method_sees_its_own_object_and_calls_other_jitted_functions():
    first, second = Layer(1), Layer(10)
    assert [layer.apply(numbers(1))[0] for layer in (first, second, first)] == [2, 20, 2]
    first.gain = 4
    assert first.apply(numbers(1)) == 8


def test_a_jitted_function_pickles():
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    agrees(pickle.loads(pickle.dumps(ps.jit(scale, target="sim"))), lambda: (numbers(3),))


LAYOUTS = {
    "plain": lambda x: (x, x.copy()),
    "misaligned": lambda x: (x.ravel()[1:], x.ravel()[:-1].copy()),
    "fortran": lambda x: (x, np.asfortranarray(x)),
    "every other": lambda x: (x[:, ::2], x[:, 1::2]),
    "reversed": lambda x: (x[::-1], x[:, ::-1]),
    "broadcast": lambda x: (x, np.broadcast_to(x[3], x.shape)),
    "the same": lambda x: (x, x),
    "no axes": lambda x: (x[1, 1, ...], x[2, 3, ...]),
}


def test_one_function_takes_every_layout(target):
    jitted = ps.jit(add, target=target)
    for layout in [*LAYOUTS.values()] * 2:
        agrees(jitted, lambda layout=layout: layout(numbers(144).reshape(12, 12)))


def accumulate(a, b):
    a += b


OVERLAPS = {
    "none": lambda x: (x, x.copy()),
    "the same": lambda x: (x, x),
    "transposed": lambda x: (x, x.T),
    "ahead": lambda x: (x[1:], x[:-1]),
    "behind": lambda x: (x[:-1], x[1:]),
    "interleaved": lambda x: (x[::2], x[1::2]),
}


@pytest.mark.parametrize(
    ("side", "target"), [(24, "sim"), pytest.param(24, "cuda", marks=pytest.mark.gpu), (2048, "cpu")]
)
def test_overlap_between_arguments_is_as_in_numpy(side, target):
    jitted = ps.jit(accumulate, target=target)
    for overlap in [*OVERLAPS.values()] * 2:
        agrees(jitted, lambda overlap=overlap: overlap(numbers(side * side).reshape(side, side)))


def test_a_call_with_no_overlap_pays_for_no_copy():
    jitted, x = ps.jit(accumulate, target="sim"), numbers(1024).reshape(32, 32)
    jitted(x, x.T)
    y = x.copy().T
    assert jitted.module(x, y).traffic(x, y).global_bytes == 3 * x.nbytes


def test_a_wrong_call_changes_nothing_and_the_next_one_works(target):
    jitted, x = ps.jit(accumulate, target=target), numbers(8)
    jitted(x, numbers(8))
    x.flags.writeable = False
    with pytest.raises(ps.ArgumentError, match="read-only"):
        jitted(x, numbers(8))
    x.flags.writeable = True
    for wrong in numbers(7), np.ones(8, complex), np.ma.masked_less(numbers(8), 3):
        with pytest.raises(ps.Error):
            jitted(x, wrong)
    jitted(x, numbers(8))
    np.testing.assert_array_equal(x, 3 * numbers(8))


def test_gpuarrays_stay_on_the_device(gpuarray, traces):
    jitted, x = ps.jit(scale, target="cuda"), gpuarray.to_gpu(numbers(1000))
    y = jitted(jitted(x), 0.5, shift=1.0)
    assert type(y) is gpuarray.GPUArray and len(traces) == 1
    np.testing.assert_array_equal(y.get(), numbers(1000) + 1)
    np.testing.assert_array_equal(jitted(x[1:]).get(), 2 * numbers(1000)[1:])
    ps.jit(accumulate, target="cuda")(x[1:], x[:-1])
    np.testing.assert_array_equal(x.get(), 2 * numbers(1000) - 1)
    with pytest.raises(ps.ArgumentError, match="on a GPU"):
        ps.jit(scale, target="sim")(x)


def test_a_bad_index_is_an_error(target):
    jitted = ps.jit(lambda x, at: x[at], target=target)
    with pytest.raises(ps.DataError):
        jitted(numbers(4), np.array([0, 4, 1 << 40]))
    agrees(jitted, lambda: (numbers(4), np.array([0, -1, 2])))


def test_threads_compile_each_variant_once(target, traces):
    jitted = ps.jit(scale, target=target)
    calls = [(np.arange(100, dtype=dtype), float(n)) for n in range(8) for dtype in (np.float32, np.float64)]
    with ThreadPoolExecutor(4) as pool:
        for call, found in zip(calls, pool.map(lambda call: jitted(*call), calls), strict=True):
            np.testing.assert_array_equal(found, scale(*call), strict=True)
    assert len(traces) == 2


def test_the_schedule_and_module_of_a_call_can_be_had_without_running_it():
    jitted, x = ps.jit(accumulate, target="cuda", device=ps.Device(architecture=90)), numbers(8)
    module = jitted.module(x, numbers(8))
    assert module.source == jitted.schedule(x, numbers(8)).compile(target="cuda").source
    assert module.executable.device.architecture == 90
    np.testing.assert_array_equal(x, numbers(8))


def test_indices_pass_2_to_the_31():
    column, row = np.ones((46341, 1), np.int8), np.ones((1, 46341), np.int8)
    result = ps.jit(add, target="sim").module(column, row).traffic(column, row, edge_blocks=1).result
    assert result[0, 0] == result[-1, -1] == 2


def test_importing_and_decorating_load_no_tool():
    code = "import sys, polysched as ps; ps.jit(abs); print([m for m in sys.modules if 'nvrtc' in m or 'pycuda' in m])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
