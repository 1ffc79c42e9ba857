"""Other libraries' device arrays, their streams, and capturing calls into their graphs."""

import gc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import polysched as ps
from polysched.arguments.buffers import describe
from polysched.model.index import ONE, index
from polysched.model.signature import ArrayResult
from polysched.module import Module
from tests.support.device import Stream, values_of
from tests.support.handwritten import axpy, numbers
from tests.support.libraries import Packed, Plain

with_own_streams = pytest.mark.parametrize("library", ["torch", "cupy"], indirect=True)


def mirrored(x, steps):
    """A temporary, and two launches for each step."""
    for _ in range(steps):
        x[:] = x[::-1] + 1
    return x * 2


def compiled():
    schedule = ps.trace(mirrored, "f32[N]", "T").schedule()
    return schedule.map_elementwise(block=256, thread=256, step=1).compile(target="cuda")


def test_an_array_is_used_where_it_lies_and_its_kind_comes_back(library, pycuda):
    x, y = library.array(numbers(5)), library.array(numbers(5))
    z = Module(axpy(), "cuda")(2.0, x, y)
    assert type(z) is (pycuda.gpuarray.GPUArray if library.kind is Plain else library.kind)
    assert (values_of(y).tolist(), values_of(z).tolist()) == ([3, 6, 9, 12, 15], [-3, -6, -9, -12, -15])


def test_a_call_comes_between_the_work_before_it_and_after_it_on_the_callers_stream(library):
    module, x, y, stream = Module(axpy(), "cuda"), library.array(numbers(3)), library.array(numbers(3)), Stream()
    with library.using(stream):
        module(0.0, x, y)
        for value in 10, 100:
            stream.fill_late(x, value)
            stream.copy(z := module(1.0, x, y))
    assert stream.copies() == [[-11, -12, -13], [-111, -112, -113]] and values_of(z).tolist() == [-111, -112, -113]


def test_nothing_is_copied_and_the_host_does_not_wait(library, mock):
    module, x, streams = Module(axpy(), "cuda"), library.array(numbers(3)), [Stream(), Stream()]
    module(0.0, x, y := library.array(numbers(3)))
    ps.synchronize()
    waits = mock["cuCtxSynchronize"]
    for turn in range(9):
        with library.using(streams[turn % 2]):
            module(1.0, x, y)
    assert mock["bytes copied to the host"] == 0 and (library.kind is Packed or mock["cuCtxSynchronize"] == waits)
    assert (mock["queued"] == 0) == (library.kind is Packed), "only DLPack has no way to order its stream after ours"


@with_own_streams
def test_calls_on_two_streams_do_not_wait_for_each_other(library, mock):
    module, slow, quick = compiled(), Stream(), Stream()
    x, y = library.array(numbers(5)), library.array(numbers(5))
    module(library.array(numbers(5)), 1)
    ps.synchronize()
    with library.using(slow):
        slow.copy(module(x, 1))
    waiting = mock["queued"]
    with library.using(quick):
        quick.copy(module(y, 1))
    assert quick.copies() == [[12, 10, 8, 6, 4]] and mock["queued"] == waiting > 0
    assert slow.copies() == quick.copies()


@with_own_streams
def test_a_long_call_on_a_stream_becomes_a_graph_there(library):
    module, x, expected, stream = compiled(), library.array(numbers(7)), numbers(7), Stream()
    with library.using(stream):
        for value in 1, 2, 3, 4:
            stream.fill_late(x, value)
            stream.copy(module(x, 20))
    assert stream.copies() == [mirrored(np.full_like(expected, value), 20).tolist() for value in (1, 2, 3, 4)]


def test_arrays_on_other_streams_are_waited_for_and_wait(first_gpu, library_named):
    torch, plain, first, second = library_named("torch"), library_named("interface"), Stream(), Stream()
    module = Module(axpy(), "cuda")
    for tensor_first in True, False:
        x, y = (kind.array(numbers(2)) for kind in ((torch, plain) if tensor_first else (plain, torch)))
        with torch.using(first), plain.using(second):
            module(0.0, x, y)
            (first if tensor_first else second).fill_late(x, 10)
            (second if tensor_first else first).fill_late(y, 5)
            module(1.0, x, y)
        (second if tensor_first else first).copy(y)
        assert (second if tensor_first else first).copies() == [[15, 15]]


@with_own_streams
def test_gpuarrays_and_numpy_arrays_may_stand_beside_a_streams_arrays(library, gpuarray):
    module, x, y, on_host = Module(axpy(), "cuda"), library.array(numbers(2)), gpuarray.to_gpu(numbers(2)), numbers(2)
    stream, default = Stream(), Stream.default()
    with library.using(stream):
        module(0.0, x, y)
        default.fill_late(y, 5)
        stream.fill_late(x, 10)
        module(1.0, x, y)
        assert y.get().tolist() == [15, 15]
        stream.fill_late(x, 100)
        module(1.0, x, on_host)
    assert on_host.tolist() == [101, 102]


def test_a_dropped_result_is_not_overwritten_while_a_stream_still_reads_it(first_gpu, library_named):
    plain, module, stream = library_named("interface"), Module(axpy(), "cuda"), Stream()
    x, y = plain.array(numbers(2)), plain.array(numbers(2))
    with plain.using(stream):
        z = module(1.0, x, y)
    stream.pause()
    stream.copy(z)
    del z
    later = [module(1.0, x, y) for _ in range(50)]
    later[-1].get()
    assert later[0].get().tolist() == [-3, -6] and stream.copies() == [[-2, -4]]


def test_streams_that_come_and_go_do_not_make_the_pool_grow(first_gpu, library_named, mock):
    plain, module, streams = library_named("interface"), Module(axpy(), "cuda"), [Stream() for _ in range(20)]
    x, y = plain.array(numbers(2)), plain.array(numbers(2))
    before = mock["cuMemAlloc"]
    for stream in streams:
        with plain.using(stream):
            stream.copy(module(1.0, x, y))
    assert mock["cuMemAlloc"] - before == 5
    assert [stream.copies() for stream in streams] == [[[-n, -2 * n]] for n in range(2, 22)]


def test_the_copy_of_a_reversed_result_is_in_order_with_the_stream_too(first_gpu, library_named):
    plain, jitted, stream = library_named("interface"), ps.jit(lambda x: ((x + 1)[::-1], x[::-1])), Stream()
    x = plain.array(numbers(4))
    with plain.using(stream):
        jitted(x)
        Stream.default().pause()
        results = jitted(x)
        stream.fill_late(x, 99)
    for result in results:
        stream.copy(result)
    assert stream.copies() == [[5, 4, 3, 2], [4, 3, 2, 1]]


@with_own_streams
def test_a_view_of_a_gpuarray_is_copied_in_a_librarys_call_too(library, gpuarray):
    with library.using(Stream()):
        view = ps.jit(lambda x, y: y[::-1])(library.array(numbers(2)), gpuarray.to_gpu(numbers(3)))
    assert view.get().tolist() == [3, 2, 1]


def test_autograd_hears_of_a_write(first_gpu, library_named):
    torch = library_named("torch")
    x, y = torch.array(numbers(2)), torch.array(numbers(2))
    Module(axpy(), "cuda")(1.0, x, y)
    assert (x._version, y._version) == (0, 1)


@pytest.mark.parametrize("library", ["cupy", "dlpack"], indirect=True)
def test_a_view_of_a_result_is_of_its_kind_and_keeps_it_alive(library):
    program, backward = axpy(), ArrayResult("z", (index(3),), (-ONE,), index(3))
    module = Module(replace(program, signature=replace(program.signature, result=backward)), "cuda")
    view = module(1.0, library.array(numbers(4)), library.array(numbers(4)))
    gc.collect()
    module(5.0, library.array(numbers(4)), library.array(numbers(4)))
    assert type(view) is library.kind and describe(view).strides == (-4,) and values_of(view).tolist() == [-8, -6, -4]


@with_own_streams
@pytest.mark.parametrize("steps", [1, 20])
def test_a_call_is_captured_into_the_callers_graph_which_outlives_the_module(library, steps):
    module, x, expected, stream = compiled(), library.array(numbers(9)), numbers(9), Stream()
    with library.using(stream):
        for _ in range(3):
            module(x, steps)
            mirrored(expected, steps)
        with library.captured(stream) as launch:
            result = module(x, steps)
        np.testing.assert_array_equal(values_of(x), expected, "a capture runs nothing")
        del module
        gc.collect()
        ps.release_memory()
        # One of them would get the temporary's memory, if the graph did not own that.
        bystanders = [library.array(numbers(9)) for _ in range(4)]
        for _ in range(2):
            launch()
            np.testing.assert_array_equal(values_of(result), mirrored(expected, steps))
    np.testing.assert_array_equal([values_of(one) for one in bystanders], [numbers(9)] * 4)


@with_own_streams
def test_each_launch_of_a_captured_call_reports_its_bad_data(library):
    def looked_up(table_of_this_test, at):
        return table_of_this_test[at]

    lookup, table, at, stream = ps.jit(looked_up), library.array(numbers(4)), library.array(np.int32([1, 2])), Stream()
    with library.using(stream):
        lookup(table, at)
        with library.captured(stream) as launch:
            result = lookup(table, at)
        for _ in range(2):
            stream.fill_late(at, 0.0)
            launch()
            ps.synchronize()
            assert values_of(result).tolist() == [1, 1]
            stream.fill_late(at, 1.0)  # As an integer, it is huge.
            launch()
            with pytest.raises(ps.DataError, match="out of bounds"):
                ps.synchronize()


@with_own_streams
def test_what_a_capture_cannot_hold_is_refused_and_leaves_it_whole(library):
    module, x, y, stream = Module(axpy(), "cuda"), library.array(numbers(2)), library.array(numbers(2)), Stream()
    with_a_word = Module(replace(axpy(), faults=("a fault that no call has had a word for",)), "cuda")
    not_loaded = Module(replace(axpy(), source=f"{axpy().source} // It is never called outside a capture."), "cuda")
    on_default_stream = SimpleNamespace(
        __cuda_array_interface__={"shape": (2,), "typestr": "<f4", "data": (describe(y).address, False), "version": 3}
    )
    with library.using(stream):
        module(0.0, x, y)
        with library.captured(stream) as launch:
            for arrays in (x, numbers(2)), (x, on_default_stream), (on_default_stream, x):
                with pytest.raises(ps.ArgumentError, match="only arrays of the capturing stream"):
                    module(1.0, *arrays)
            for cold in with_a_word, not_loaded:
                with pytest.raises(ps.ToolError, match="Call it once before the capture"):
                    cold(1.0, x, y)
            module(1.0, x, y)
        launch()
    assert values_of(y).tolist() == [2, 4]
