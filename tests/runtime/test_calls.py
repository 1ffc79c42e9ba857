"""What a call accepts, refuses and returns. The `target` fixture takes each test through PyCUDA as well."""

import pickle
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from polysched.analysis.broadcasting import broadcast
from polysched.arguments.buffers import describe
from polysched.errors import ArgumentError, BroadcastError, DataError, DeviceLimit
from polysched.lower.ir import For, KernelCall
from polysched.model.dtypes import BY_NAME
from polysched.model.index import ONE, at_least, index
from polysched.model.signature import (
    LIST,
    TUPLE,
    ArrayParameter,
    ArrayResult,
    ConstantParameter,
    ConstantResult,
    Container,
    Results,
    ScalarParameter,
    SizeParameter,
    SizeResult,
)
from polysched.model.sizes import Requirement, Sizes
from polysched.module import Module
from tests.support.handwritten import array, axpy, executable, gather, numbers

n = index("n")


def test_sizes_and_scalars_are_read_at_each_call(target):
    module = Module(axpy(), target)
    for count, a in (1, 2.0), (31, -1.5), (32, 3), (33, 0.25), (33, np.float64(4)), (0, 1.0), (101, 2.0):
        x, y = numbers(count), numbers(count)[::-1].copy()
        expected = float(a) * x + y
        z = module(a, x, y)
        np.testing.assert_array_equal(y, expected)
        np.testing.assert_array_equal(z, -expected, strict=True)
        assert z.flags.owndata


def test_arguments_go_by_name_and_have_defaults():
    good = axpy()
    module = Module(replace(good, signature=replace(good.signature, defaults=(("a", 3.0),))), "sim")
    np.testing.assert_array_equal(module(y=numbers(3), x=numbers(3)), [-4, -8, -12])
    np.testing.assert_array_equal(module(1.0, y=numbers(3), x=numbers(3)), [-2, -4, -6])


def read_only(value):
    value.flags.writeable = False
    return value


WRONG = {
    "dtype float64, but the program is compiled for float32": lambda y: (2.0, np.ones(8), y),
    "dtype >f4": lambda y: (2.0, np.ones(8, ">f4"), y),
    r"y has shape \(8,\), but axis 0 must have extent n = 9": lambda y: (2.0, numbers(9), y),
    r"x has shape \(2, 4\), but the program is compiled for x: f32\[n\]": lambda y: (2.0, numbers(8).reshape(2, 4), y),
    r"x has strides \(8,\)": lambda y: (2.0, numbers(16)[::2], y),
    r"x has strides \(0,\)": lambda y: (2.0, np.broadcast_to(numbers(1), 8), y),
    "y is read-only": lambda y: (2.0, numbers(8), read_only(y[:])),
    "y is written, but some of its elements share memory": lambda y: (2.0, numbers(8), as_strided(y, strides=(0,))),
    "y shares memory with x": lambda y: (2.0, y, y),
    "shares memory": lambda y: (2.0, y.base[4:12], y),
    "x must be an array, not a value of type list": lambda y: (2.0, [1.0] * 8, y),
    "MaskedArray": lambda y: (2.0, np.ma.masked_less(numbers(8), 3), y),
    "a must be a number of type float, not a value of type str": lambda y: ("2", numbers(8), y),
    "not a value of type float32": lambda y: (np.float32(2), numbers(8), y),
    "not a value of type ndarray": lambda y: (np.array(2.0), numbers(8), y),
    "no value for y": lambda y: (2.0, y),
    "was given 4 arguments": lambda y: (2.0, numbers(8), y, y),
}


def test_a_wrong_call_is_refused_before_anything_is_written(target):
    module = Module(axpy(), target)
    for _ in range(2):  # The second time, a right call has been remembered.
        for message, arguments in WRONG.items():
            memory = numbers(16)
            with pytest.raises(ArgumentError, match=message):
                module(*arguments(memory[:8]))
            np.testing.assert_array_equal(memory, numbers(16))
        module(2.0, numbers(8), numbers(8))


@pytest.mark.parametrize(("named", "message"), [({"a": 1.0}, "two values for a"), ({"w": 1}, "no parameter w")])
def test_a_wrong_name_is_refused(named, message):
    with pytest.raises(ArgumentError, match=message) as caught:
        Module(axpy(), "sim")(1.0, numbers(2), y=numbers(2), **named)
    assert caught.value.argument in named


def test_views_that_only_interleave_or_touch_do_not_overlap(target):
    memory = numbers(16)
    Module(axpy(), target)(2.0, memory[:8], memory[8:])
    np.testing.assert_array_equal(memory[8:], 2 * numbers(8) + numbers(16)[8:])
    memory = numbers(16)
    copy(memory[::2], memory[1::2], target)
    np.testing.assert_array_equal(memory, np.repeat(numbers(16)[::2], 2))


STRIDED_COPY = """extern "C" __global__ void k(const float* x, float* y, int m, int n, int a, int b, int c, int d) {
  const int i = threadIdx.x / n, j = threadIdx.x % n;
  const float value = i < m ? x[i * a + j * b] : 0;
  __syncthreads();
  if (i < m) y[i * c + j * d] = value;
}"""


def copy(x, y, target, overlap=None):
    x, y = np.atleast_2d(x, y)
    arrays = [
        array(name, "m", "n", strides=strides, misalignment=describe(value).misalignment, overlap=overlap)
        for name, strides, value in (("x", "ab", x), ("y", "cd", y))
    ]
    Module(executable(STRIDED_COPY, arrays, "y", block=(64,), sizes=Sizes(tuple("mnabcd"))), target)(x, y)


VIEWS = [
    lambda m: m[:4, :4],
    lambda m: m[1:5, 3:7].T,
    lambda m: m[::-2, ::-2],
    lambda m: m[7:3:-1, 1::2],
    lambda m: m.reshape(16, 4)[5:9],
]


def test_any_strides_move_and_nothing_between_the_elements_changes(target):
    sources = [*VIEWS, lambda m: np.broadcast_to(m[2, 1:5], (4, 4)), lambda m: as_strided(m, (4, 4), (4, 4))]
    for source in sources:
        for destination in VIEWS:
            x, y, expected = numbers(64).reshape(8, 8), -numbers(64).reshape(8, 8), -numbers(64).reshape(8, 8)
            destination(expected)[...] = source(x)
            copy(source(x), destination(y), target)
            np.testing.assert_array_equal(y, expected)


def test_declared_overlap_is_kept(target):
    for source in VIEWS:
        for destination in VIEWS:
            memory, expected = numbers(64).reshape(8, 8), numbers(64).reshape(8, 8)
            destination(expected)[...] = source(expected).copy()
            copy(source(memory), destination(memory), target, overlap="x")
            np.testing.assert_array_equal(memory, expected)
    x, y = numbers(8), np.ones(1 << 20, np.float32)[:8]
    copy(x, y, target, overlap="x")
    np.testing.assert_array_equal(y, x)


def test_misalignment_is_kept(target):
    source = """extern "C" __global__ void k(const signed char* x, int* y) { *y = (unsigned long long)x % 16; }"""
    for offset in 0, 1, 7, 15:
        arrays = [array("x", 3, dtype="i8", strides=[-1], misalignment=offset), array("y", dtype="i32", role="result")]
        module = Module(executable(source, arrays, block=(1,), result=ArrayResult("y", scalar=True)), target)
        found = module(np.ones(64, np.int8)[16 + offset : 13 + offset : -1])
        assert found == offset and type(found) is np.int32


def test_scalars_of_every_type_reach_the_kernel(target):
    types = {"bool": "bool", "i8": "signed char", "f64": "double", "f16": "Bits", "u32": "unsigned", "bf16": "Bits"}
    types |= {"i64": "long long", "u16": "unsigned short", "f32": "float", "u64": "unsigned long long"}
    values = [True, -7, 0.1, 0.3, 2**32 - 1, 0.7, -(2**62) - 1, 65535, 0.9, 2**64 - 1]
    parameters = [f"{c} {name}_" for name, c in types.items()] + [f"{c}* {name}_out" for name, c in types.items()]
    body = " ".join(f"*{name}_out = {name}_;" for name in types)
    source = f'struct Bits {{ unsigned short b; }};\nextern "C" __global__ void k({", ".join(parameters)}) {{ {body} }}'
    program = executable(
        source,
        [array(f"{name}_out", dtype=name, role="result") for name in types],
        block=(1,),
        parameters=tuple(ScalarParameter(f"{name}_", BY_NAME[name], weak=False) for name in types),
        result=Results(LIST, tuple(ArrayResult(f"{name}_out", scalar=True) for name in types)),
    )
    module, typed = Module(program, target), [BY_NAME[name].type(v) for name, v in zip(types, values, strict=True)]
    for given in values, typed:
        assert [(type(v), v) for v in module(*given)] == [(type(v), v) for v in typed]
    for position, value in (0, 1), (1, 128), (1, 1.0), (4, -1), (8, np.float64(1)), (2, 10**400):
        with pytest.raises(ArgumentError, match="must be a number"):
            module(*values[:position], value, *values[position + 1 :])


def test_results_keep_their_structure_and_views_their_memory(target):
    source = 'extern "C" __global__ void k(unsigned short* y) { y[threadIdx.x] = 0x3f80 + threadIdx.x; }'
    arrays = [array("x", "n"), array("y", 2, 3, dtype="bf16", strides=[1, 2], role="result")]
    items = (
        ArrayResult("x"),
        ArrayResult("x", (n // 2,), (index(-2),), n - 1),
        ArrayResult("y"),
        ArrayResult("y", (index(3),), (index(2),), ONE),
        Results(TUPLE, (SizeResult(2 * n), ConstantResult("done"), ArrayResult("x", (), (), ONE, scalar=True))),
    )
    result = Results(Container(dict, tuple("abcde")), items)
    module = Module(executable(source, arrays, block=(6,), result=result, sizes=Sizes(("n",))), target)
    x = read_only(numbers(6))
    found = module(x)
    assert found["a"] is x and found["e"] == (12, "done", 2) and type(found["e"][2]) is np.float32
    assert found["b"].tolist() == [6, 4, 2] and np.shares_memory(found["b"], x) and not found["b"].flags.writeable
    assert found["c"].dtype == ml_dtypes.bfloat16 and found["c"].flags.f_contiguous
    np.testing.assert_array_equal(found["c"].astype(float), 1 + np.arange(6).reshape(3, 2).T / 128)
    found["d"][...] = 5
    assert (found["c"][1] == 5).all() and (found["c"][0] < 2).all()
    assert module(numbers(1))["b"].shape == (0,)


def test_a_host_loop_launches_in_order(target):
    source = """extern "C" __global__ void fill(float* t) { t[threadIdx.x] = threadIdx.x; }
      extern "C" __global__ void step(const float* t, float* y, int i) { y[i] = y[i - 1] + t[i % 32]; }"""
    host = (KernelCall(0, ()), For("c", ONE, index("last"), 1, (KernelCall(1, (("i", index("c")),)),)))
    parameters = ArrayParameter("y", "y"), SizeParameter("last", index("last"))
    arrays = [array("y", 50), array("t", 32, role="temporary")]
    program = executable(source, arrays, "y", host=host, parameters=parameters, sizes=Sizes(("last",)))
    program = replace(program, kernels=(program.kernels[0], replace(program.kernels[1], block=(1,))))
    for last in 49, np.int64(3), 0:
        y = np.zeros(50, np.float32)
        Module(program, target)(y, last)
        np.testing.assert_array_equal(y[: last + 1], np.cumsum(np.arange(last + 1) % 32))
        assert not y[last + 1 :].any()
    assert Module(program, target).traffic(y, 10).launches == 11


def checks_only(parameters, arrays=(), sizes=None):
    return Module(executable("", arrays, parameters=parameters, sizes=sizes or Sizes()), "sim")


def test_specialised_values_must_come_again():
    module = checks_only((SizeParameter("k", index(3)), ConstantParameter("axes", (0, 1)), ConstantParameter("p", 0.0)))
    assert module(3, (0, 1), 0.0) is None
    for wrong in (4, (0, 1), 0.0), (3.0, (0, 1), 0.0), (3, (False, True), 0.0), (3, (0, 1), -0.0), (3, (0, 1), 1.0):
        with pytest.raises(ArgumentError):
            module(*wrong)


def test_parameters_traced_as_one_view_must_be_one_again():
    module, x = checks_only((ArrayParameter("a", "a"), ArrayParameter("b", "a")), [array("a", 4)]), numbers(4)
    module(x, x[:])
    with pytest.raises(ArgumentError, match="b must be the same view as a"):
        module(x, x.copy())


def test_requirements_on_sizes_are_checked():
    _, sizes = broadcast((n, index(2)), (index("m"), index(2)), Sizes(("n", "m")))
    sizes = sizes.require(Requirement(at_least(n, 1), "a[0] at model.py:3"))
    module = checks_only(
        (ArrayParameter("a", "a"), ArrayParameter("b", "b")), [array("a", n, 2), array("b", "m", 2)], sizes
    )
    module(np.ones((1, 2), np.float32), np.ones((3, 2), np.float32))
    with pytest.raises(BroadcastError, match=r"\(2, 2\) and \(3, 2\)"):
        module(np.ones((2, 2), np.float32), np.ones((3, 2), np.float32))
    with pytest.raises(ArgumentError, match=r"model\.py:3 needs n >= 1, but n = 0"):
        module(np.ones((0, 2), np.float32), np.ones((1, 2), np.float32))


@pytest.mark.parametrize(
    ("grid", "block", "size", "need", "limit"),
    [
        ((1,), (n, 32), 33, 1056, 1024),
        ((1,), (1, 1, n), 65, 65, 64),
        ((1, n), (1,), 65536, 65536, 65535),
        ((1,), (1,), 2**31, 33, 32),
    ],
)
def test_a_later_launch_past_the_device_stops_the_first_too(grid, block, size, need, limit):
    source = 'extern "C" __global__ void a(float* y) { *y = 1; } extern "C" __global__ void b(int n) {}'
    parameters = ArrayParameter("y", "y"), SizeParameter("n", n)
    program = executable(source, [array("y", 1)], "y", block=(1,), parameters=parameters, sizes=Sizes(("n",)))
    program = replace(program, kernels=(program.kernels[0], replace(program.kernels[1], grid=grid, block=block)))
    y = np.zeros(1, np.float32)
    with pytest.raises(DeviceLimit) as caught:
        Module(program, "sim")(y, size)
    assert (caught.value.need, caught.value.limit, y[0]) == (need, limit, 0)


def test_a_fault_in_the_data_is_an_error_and_the_next_call_works(target):
    module = Module(gather(), target)
    with pytest.raises(DataError, match="an index of x is out of bounds"):
        module(numbers(4), np.array([0, 9, -1, 2], np.int32))
    np.testing.assert_array_equal(module(numbers(4), np.array([3, 3, 0, 1], np.int32)), [4, 4, 1, 2])


def test_a_module_pickles_after_it_has_run(target):
    module = Module(axpy(), target)
    module(1.0, numbers(3), numbers(3))
    loaded = pickle.loads(pickle.dumps(module))
    assert (loaded.source, loaded.kernels, loaded.target) == (module.source, module.kernels, target)
    np.testing.assert_array_equal(loaded(2.0, numbers(3), numbers(3)), [-3, -6, -9])


def test_resources_come_from_nvrtc():
    source = """
      extern "C" __global__ void wide(const double2* __restrict__ x, float2* y) {
        __shared__ float s[100];
        s[threadIdx.x] = x[threadIdx.x].x + x[threadIdx.x].y;
        __syncthreads();
        y[threadIdx.x] = {s[0], s[threadIdx.x ^ 1]};
      }
      extern "C" __global__ void __launch_bounds__(1024) wide_spills(volatile short* x) {
        short kept[300];
      #pragma unroll
        for (int i = 0; i < 300; ++i) kept[i] = x[i];
      #pragma unroll
        for (int i = 0; i < 300; ++i) x[i] = kept[299 - i];
      }"""
    wide, spills = Module(executable(source, [array("x", 1), array("y", 1)]), "cuda").resources()
    assert (wide.kernel, wide.spill_bytes, wide.shared_bytes) == ("wide", 0, 400) and 0 < wide.registers <= 32
    assert (wide.load_widths, wide.store_widths) == ({16: 1}, {8: 1})
    assert spills.spill_bytes > 0 and spills.local_bytes > 0 and spills.registers <= 64
    assert (spills.load_widths, spills.store_widths, spills.shared_bytes) == ({2: 300}, {2: 300}, 0)
