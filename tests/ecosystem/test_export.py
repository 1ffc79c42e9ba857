"""Exported files are built and run: the header by the C compiler against NVIDIA's cuda.h, and the script as it is."""

import builtins
import ctypes
import struct
import subprocess
import sys
from importlib.metadata import distribution

import ml_dtypes
import numpy as np
import pytest

import polysched as ps
from polysched.runtime.nvrtc import compile_source
from tests.support.stand_in import driver, gpuarray
from tests.support.stand_in.machine import stand_in

INCLUDE = distribution("nvidia-cuda-runtime-cu12").locate_file("nvidia/cuda_runtime/include")
INVALID_VALUE, MISALIGNED_ADDRESS = 1, 716

# The two functions of the driver that a launcher calls, handed on to the test.
SHIM = """
#include "HEADER"
int (*launch)(const char *kernel, const unsigned *shape, CUstream stream, void **parameters);
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)name;
  return module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}
CUresult cuLaunchKernel(CUfunction f, unsigned a, unsigned b, unsigned c, unsigned x, unsigned y, unsigned z,
                        unsigned shared, CUstream stream, void **parameters, void **extra) {
  const unsigned shape[] = {a, b, c, x, y, z};
  return shared || extra ? CUDA_ERROR_INVALID_VALUE : (CUresult)launch((const char *)f, shape, stream, parameters);
}
"""


def diffuse(u, rate, steps):
    for t in range(steps):
        u[1:-1] += rate * (u[:-2] - u[2:]) * (t + 1)
    return u * 2


def lookup(table, positions):
    return table[positions]


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(1).uniform(1, 2, shape).astype(dtype)


@pytest.fixture
def gpu():
    with stand_in():
        driver.init()
        driver.Device(0).retain_primary_context().push()
        yield
        driver.Context.pop()


def in_source_order(function, *arguments):
    """A launch for each step, and a temporary between them."""
    schedule = ps.trace(function, *arguments).schedule()
    for loop in [name for name in schedule._state.loops if name != "t"]:
        schedule = schedule.map_elementwise(block=32, thread=32, step=1, loop=loop)
    return schedule.compile(target="cuda")


def loaded(module):
    driver.state.sources[(cubin := compile_source(module.source, 90).cubin), 90] = module.source
    return driver.module_from_buffer(cubin)


def built(module, folder, caller):
    """The library of `caller`, in C, whose launches run on the stand-in."""
    _, header, _ = module.export(folder)
    strict = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-isystem", INCLUDE]
    subprocess.run(["g++", *strict, "-fsyntax-only", "-xc++", header], check=True)
    (folder / "caller.c").write_text(SHIM.replace("HEADER", header.name) + caller)
    subprocess.run(
        ["gcc", "-std=c99", *strict, "-shared", "-fPIC", "caller.c", "-o", "caller.so"], cwd=folder, check=True
    )
    library, kernels = ctypes.CDLL(str(folder / "caller.so")), loaded(module)
    pointers = ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *pointers)
    def launch(name, shape, stream, parameters):
        function = kernels.get_function(name.decode())
        values = [
            struct.unpack(x, ctypes.string_at(parameters[n], struct.calcsize(x)))[0]
            for n, x in enumerate(function.layout)
        ]
        function.prepare(function.layout).prepared_call(tuple(shape[:3]), tuple(shape[3:6]), *values)
        return 0 if stream == 77 else INVALID_VALUE

    ctypes.c_void_p.in_dll(library, "launch").value = ctypes.cast(launch, ctypes.c_void_p).value
    library.kept = launch
    return library


def words(*values):
    return [ctypes.c_int64(value.ptr if isinstance(value, gpuarray.GPUArray) else int(value)) for value in values]


def script(module, folder, monkeypatch, name="exported"):
    """The script's globals. It cannot import polysched, and what it compiles runs on the stand-in."""

    def import_others(name, *rest):
        assert not name.startswith("polysched")
        return builtins.__import__(name, *rest)

    def module_from_buffer(cubin):
        assert cubin.startswith(b"\x7fELF") and all(kernel.name.encode() in cubin for kernel in module.kernels)
        return loaded(module) if source.read_text() == module.source else None

    source, _, path = module.export(folder)
    real = driver.module_from_buffer
    monkeypatch.setattr(
        driver, "module_from_buffer", lambda x: real(x) if (x, 90) in driver.state.sources else module_from_buffer(x)
    )
    found = {"__name__": name, "__file__": str(path), "__builtins__": vars(builtins) | {"__import__": import_others}}
    exec(compile(path.read_text(), path, "exec"), found)
    return found


def test_the_header_launches_host_loops_with_a_workspace_at_any_size(gpu, tmp_path):
    caller = """
    size_t bytes(int64_t n, int64_t steps) { return diffuse_workspace_bytes(n, steps); }
    int call(CUdeviceptr u, CUdeviceptr out, int64_t n, int64_t steps, CUdeviceptr workspace) {
      return diffuse_launch((CUmodule)1, (CUstream)77, u, out, 0.125f, n, steps, workspace);
    }
    """
    library = built(in_source_order(diffuse, "f32[N]", "f32", "size"), tmp_path, caller)
    for n, steps in (101, 3), (3, 0), (33, 1):
        expected, u, out = numbers(n), gpuarray.to_gpu(numbers(n)), gpuarray.to_gpu(numbers(n))
        workspace = driver.mem_alloc(library.bytes(*words(n, steps)))
        assert library.call(*words(u, out, n, steps, workspace)) == 0
        np.testing.assert_allclose(out.get(), diffuse(expected, np.float32(0.125), steps), rtol=1e-5)
        np.testing.assert_allclose(u.get(), expected, rtol=1e-5)
    launches = driver.state.launches
    assert library.call(*words(u, out, -1, 1, workspace)) == INVALID_VALUE
    assert library.call(*words(u[1:], out, 32, 1, workspace)) == MISALIGNED_ADDRESS
    assert driver.state.launches == launches


def test_the_header_explains_a_fault(gpu, tmp_path):
    caller = """
    const char *explain(int number) { return lookup_fault(number); }
    int call(CUdeviceptr table, CUdeviceptr positions, CUdeviceptr out, CUdeviceptr fault) {
      return lookup_launch((CUmodule)1, (CUstream)77, table, positions, out, fault);
    }
    """
    library = built(ps.trace(lookup, "f32[5]", "i32[2]").auto().compile(), tmp_path, caller)
    library.explain.restype = ctypes.c_char_p
    arrays = [gpuarray.to_gpu(x) for x in (numbers(5), np.int32([4, 5]), numbers(2), np.int32([0]))]
    assert library.call(*words(*arrays)) == 0
    assert b"out of bounds" in library.explain(int(arrays[3].get()[0])) and library.explain(0) is None


def test_the_script_is_a_function_of_numpy_arrays_and_of_gpuarrays(gpu, tmp_path, monkeypatch):
    run = script(in_source_order(diffuse, "f32[N]", "f32", "size"), tmp_path, monkeypatch)["run"]
    expected, u, remote = numbers(70), numbers(70), gpuarray.to_gpu(numbers(70))
    result = diffuse(expected, np.float32(0.125), 3)
    np.testing.assert_allclose([run(u, 0.125, steps=3), u], [result, expected], rtol=1e-5)
    np.testing.assert_allclose([run(remote, 0.125, 3).get(), remote.get()], [result, expected], rtol=1e-5)
    wrong = {"dtype": u.astype(float), "strides": u[::2], "multiple of 16": remote[1:], "array": 3, "shape": u[:, None]}
    for message, value in wrong.items():
        with pytest.raises(ValueError, match=message):
            run(value, 0.125, 1)


def test_the_script_keeps_layouts_halves_views_and_containers(gpu, tmp_path, monkeypatch):
    def awkward(x, fault, range, mode="a*/'\\\n"):
        fault[...] = x.T * range
        return {"sum": x.sum(), "views": [fault[1:, ::-1], (x + 1)[::2]], "rows": (len(x), None)}

    def arguments():
        return numbers(4, 13, dtype=ml_dtypes.bfloat16)[::-1, 1::2], numbers(6, 8)[:, ::2], np.float16(1.5)

    module = ps.jit(awkward).module(*arguments())
    built(module, tmp_path, "")
    run = script(module, tmp_path, monkeypatch)["run"]
    ours, theirs = arguments(), arguments()
    found, expected = run(*ours), module(*theirs)
    np.testing.assert_equal(found, expected)
    np.testing.assert_array_equal(ours[1].base, theirs[1].base)
    assert np.shares_memory(found["views"][0], ours[1]) and type(found["sum"]) is type(expected["sum"])
    with pytest.raises(ValueError, match="mode must be"):
        run(*ours, "b")


def test_the_script_is_a_command_and_reports_faults(gpu, tmp_path, monkeypatch, capsys):
    module = ps.trace(lookup, "f32[N]", "i32[M]").auto().compile()
    np.save(tmp_path / "table.npy", np.float32([10, 20, 30]))
    np.save(tmp_path / "positions.npy", np.int32([2, -3]))
    monkeypatch.setattr(sys, "argv", ["lookup_pycuda.py", str(tmp_path / "table.npy"), str(tmp_path / "positions.npy")])
    run = script(module, tmp_path, monkeypatch, "__main__")["run"]
    assert capsys.readouterr().out == "[30. 10.]\n"
    assert run(numbers(3), np.int32([])).shape == (0,)
    with pytest.raises(IndexError, match="out of bounds"):
        run(numbers(3), np.int32([3]))


def test_the_script_takes_the_functions_own_keywords_and_defaults(gpu, tmp_path, monkeypatch):
    def cuda(np, _run, α=2.0, *, double):
        return np * α + _run + double

    x, y = numbers(5), numbers(1)
    module = ps.jit(cuda).module(x, y, double=np.int32(3))
    built(module, tmp_path, "")
    assert not (tmp_path / "cuda.h").exists()
    run = script(module, tmp_path, monkeypatch)["run"]
    np.testing.assert_allclose(run(_run=y, np=x, double=4), cuda(x, y, double=4), rtol=1e-6)
    with pytest.raises(ValueError, match=r"double is 2\.5, which is no int32"):
        run(x, y, double=2.5)


def test_the_command_may_leave_out_defaults_and_names_a_bad_argument(gpu, tmp_path, monkeypatch, capsys):
    module = ps.trace(lambda x, factor=3.0: x * factor, "f32[N]").auto().compile()
    np.save(tmp_path / "x.npy", np.float32([1, 2]))
    monkeypatch.setattr(sys, "argv", ["run.py", str(tmp_path / "x.npy")])
    script(module, tmp_path, monkeypatch, "__main__")
    assert capsys.readouterr().out == "[3. 6.]\n"
    monkeypatch.setattr(sys, "argv", [*sys.argv, "twice"])
    with pytest.raises(SystemExit, match="1"):
        script(module, tmp_path, monkeypatch, "__main__")
    assert "factor must be a number" in capsys.readouterr().err


def test_the_script_refuses_arguments_that_overlap(gpu, tmp_path, monkeypatch):
    def add(x, y):
        y += x

    run = script(ps.trace(add, "f32[8]", "f32[8]").auto().compile(), tmp_path, monkeypatch)["run"]
    for memory in numbers(12), gpuarray.to_gpu(numbers(12)):
        with pytest.raises(ValueError, match="share memory"):
            run(memory[:8], memory[4:])


def test_an_export_replaces_an_earlier_one_and_nothing_else(tmp_path):
    first, second = (ps.trace(lookup, "f32[5]", f"i32[{n}]").auto().compile(target="cuda") for n in (2, 64))
    first.export(tmp_path / "new" / "folder")
    paths = second.export(str(tmp_path / "new" / "folder"))
    assert [path.name for path in paths] == ["lookup.cu", "lookup.h", "lookup_pycuda.py"]
    assert paths[0].read_text() == second.source != first.source
    (mine := tmp_path / "lookup.h").write_text("int mine;")
    with pytest.raises(ps.ArgumentError, match="not from an export"):
        first.export(tmp_path)
    assert mine.read_text() == "int mine;" and not (tmp_path / "lookup.cu").exists()
