import numpy as np
import pytest

import polysched as ps
from tests.support.programs import add_rows, extents, increment, matmul, run
from tests.support.tracing import sample

FACTORS = {"block": (4, 256), "thread": (2, 32), "step": (1, 4)}


def test_the_order_is_blocks_virtual_threads_threads_and_steps():
    schedule = ps.trace(add_rows, "f32[8,512]", "f32[8,512]").schedule().map_elementwise(**FACTORS)
    assert [(loop.name, loop.extent, loop.binding, loop.vector) for loop in schedule.loops().values()] == [
        ("i.block*j.block", 4, "block.x", False),
        ("j.vthread", 2, "vthread", False),
        ("i.vthread", 2, "vthread", False),
        ("i.thread*j.thread", 64, "thread.x", False),
        ("i.step", 1, None, False),
        ("j.step", 4, None, True),
    ]
    module = run(schedule, add_rows, sample(8, 512), sample(8, 512, seed=1))
    assert (module.kernels[0].grid, module.kernels[0].block) == ((4, 1, 1), (64, 1, 1))
    assert "if (" not in module.source[module.source.index('extern "C"') :]


def test_symbolic_sizes_where_tiles_break():
    schedule = ps.trace(add_rows, "f32[M,N]", "f32[M,N]").schedule().map_elementwise(**FACTORS)
    for shape in (0, 5), (1, 1), (3, 255), (4, 256), (5, 257), (7, 131):
        run(schedule, add_rows, sample(*shape), sample(*shape, seed=1))


def test_virtual_threads_go_innermost_axis_first_at_any_rank():
    def negated(x):
        return -x

    schedule = ps.trace(negated, "f32[3,5,4,9]").schedule()
    mapped = schedule.map_elementwise(block=(2, 2, 4, 8), thread=(1, 1, 2, 2), step=(1, 1, 1, 2))
    assert [name for name in mapped.loops() if "vthread" in name] == [f"out.{axis}.vthread" for axis in (3, 2, 1, 0)]
    for one in mapped, schedule.map_elementwise(block=8, thread=4, step=2):
        run(one, negated, sample(3, 5, 4, 9))


def test_reduction_loops_go_inside_the_steps():
    schedule = ps.trace(matmul, "f32[5,7]", "f32[7,12]", "f32[5,12]").schedule().reorder("k", "i", "j")
    mapped = schedule.map_elementwise(block=(4, 8), thread=(2, 2), step=(2, 4))
    assert list(mapped.loops())[-3:] == ["i.step", "j.step", "k"]
    run(mapped, matmul, sample(5, 7), sample(7, 12), sample(5, 12))


def test_producers_are_inlined():
    def scaled(x):
        t = x + 1
        return t * t

    schedule = ps.trace(scaled, "f32[300]").schedule().map_elementwise(block=128, thread=32, step=4)
    assert run(schedule, scaled, sample(300)).traffic(sample(300)).global_bytes == 2 * 300 * 4


def test_a_bound_nest_and_a_scalar_statement_are_skipped():
    bound = ps.trace(increment, "f32[9]").schedule().bind(i="block.x")
    scalar = ps.trace(lambda a: a + 1, "f32[]").schedule()
    for schedule in bound, scalar:
        assert schedule.map_elementwise(block=8, thread=4, step=2).text == schedule.text


def test_a_nest_with_no_spatial_loop_gets_a_unit_loop():
    def total(x, s):
        for k in range(x.shape[0]):
            s[()] += x[k]

    schedule = ps.trace(total, "f32[9]", "f32[]").schedule().map_elementwise(block=8, thread=4, step=2)
    assert extents(schedule) == {"unit": 1, "k": 9}
    run(schedule, total, sample(9), np.array(2, np.float32))


@pytest.mark.parametrize(
    ("factors", "error", "message"),
    [
        ({"block": 100, "thread": 32, "step": 4}, ps.ArgumentError, "no multiple"),
        ({"block": (4, 8), "thread": 4, "step": 1}, ps.ArgumentError, "one factor for each axis"),
        ({"block": 0, "thread": 4, "step": 1}, ps.ArgumentError, "block must be"),
        ({"block": 2048, "thread": 2048, "step": 1}, ps.DeviceLimit, "2048 threads"),
    ],
)
def test_factors_that_do_not_fit_are_refused(factors, error, message):
    with pytest.raises(error, match=message):
        ps.trace(increment, "f32[N]").schedule().map_elementwise(**factors)
