"""Exported files are built and run: the header by the C compiler against NVIDIA's cuda.h, and the script as it is."""

import builtins
import ctypes
import math
import subprocess
import sys
from importlib.metadata import distribution
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import polysched as ps
from polysched.runtime.cuda.driver import call
from polysched.runtime.cuda.first_gpu import DRIVER_LIBRARY
from polysched.runtime.cuda.nvrtc import compile_source
from polysched.runtime.targets import default_device
from tests.support.device import Stream, values_of
from tests.support.machines import python
from tests.support.tensor_cores import exact, integers, matmul, tensorized

INCLUDE = distribution("nvidia-cuda-runtime-cu12").locate_file("nvidia/cuda_runtime/include")
INVALID_VALUE, MISALIGNED_ADDRESS = 1, 716


def diffuse(u, rate, steps):
    for t in range(steps):
        u[1:-1] += rate * (u[:-2] - u[2:]) * (t + 1)
    return u * 2


def lookup(table, positions):
    return table[positions]


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(1).uniform(1, 2, shape).astype(dtype)


def in_source_order(function, *arguments):
    """A launch for each step, and a temporary between them."""
    schedule = ps.trace(function, *arguments).schedule()
    for loop in [name for name in schedule._state.loops if name != "t"]:
        schedule = schedule.map_elementwise(block=32, thread=32, step=1, loop=loop)
    return schedule.compile(target="cuda")


def built(module, folder, caller):
    """The library of `caller`, in C, which finds the module and a stream of its own in two variables."""
    source, header, *_ = module.export(folder)
    strict = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-isystem", INCLUDE]
    subprocess.run(["g++", *strict, "-fsyntax-only", "-xc++", header], check=True)
    (folder / "caller.c").write_text(f'#include "{header.name}"\nCUmodule module;\nCUstream stream;\n{caller}')
    subprocess.run(
        ["gcc", "-std=c99", *strict, "-shared", "-fPIC", "caller.c", "-o", "caller.so"], cwd=folder, check=True
    )
    ctypes.CDLL(DRIVER_LIBRARY, ctypes.RTLD_GLOBAL)
    library, cubin = ctypes.CDLL(str(folder / "caller.so")), compile_source(source.read_text(), architecture()).cubin
    ctypes.c_void_p.in_dll(library, "module").value = int(call("cuModuleLoadData", cubin))
    ctypes.c_void_p.in_dll(library, "stream").value = Stream().handle
    return library


def architecture():
    return default_device("cuda").architecture


def words(*values):
    """Arguments for the library. What is being copied to them arrives first, since its stream would not wait."""
    call("cuCtxSynchronize")
    return [ctypes.c_int64(int(getattr(value, "gpudata", value))) for value in values]


def script(module, folder, name="exported"):
    """The script's globals. It cannot import polysched."""

    def import_others(name, *rest):
        assert not name.startswith("polysched")
        return builtins.__import__(name, *rest)

    _, _, path, *_ = module.export(folder)
    found = {"__name__": name, "__file__": str(path), "__builtins__": vars(builtins) | {"__import__": import_others}}
    exec(compile(path.read_text(), path, "exec"), found)
    return found


def test_the_header_launches_host_loops_with_a_workspace_at_any_size(gpuarray, tmp_path):
    caller = """
    size_t bytes(int64_t n, int64_t steps) { return diffuse_workspace_bytes(n, steps); }
    int call(CUdeviceptr u, CUdeviceptr out, int64_t n, int64_t steps, CUdeviceptr workspace) {
      return diffuse_launch(module, stream, u, out, 0.125f, n, steps, workspace);
    }
    """
    library = built(in_source_order(diffuse, "f32[N]", "f32", "size"), tmp_path, caller)
    for n, steps in (101, 3), (3, 0), (33, 1):
        expected, u, out = numbers(n), gpuarray.to_gpu(numbers(n)), gpuarray.to_gpu(numbers(n))
        workspace = gpuarray.empty(library.bytes(*words(n, steps)), np.uint8)
        assert library.call(*words(u, out, n, steps, workspace)) == 0
        np.testing.assert_allclose(values_of(out), diffuse(expected, np.float32(0.125), steps), rtol=1e-5)
        np.testing.assert_allclose(u.get(), expected, rtol=1e-5)
    assert library.call(*words(u, out, -1, 1, workspace)) == INVALID_VALUE
    assert library.call(*words(u[1:], out, 32, 1, workspace)) == MISALIGNED_ADDRESS
    np.testing.assert_allclose(values_of(u), expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_both_launchers_make_tensor_maps(gpuarray, tmp_path, dtype):
    if architecture() != 90:
        pytest.skip("only sm_90 has wgmma")
    a, b, c = integers(dtype, 72, 136), integers(dtype, 136, 24), integers("f4", 72, 24)
    module, product = (
        tensorized(matmul, a, b, c, tile=(64, 64), instruction="wgmma").compile("cuda"),
        exact(a) @ exact(b),
    )
    caller = "int call(CUdeviceptr a, CUdeviceptr b, CUdeviceptr c) { return matmul_launch(module, stream, a, b, c); }"
    arrays = [gpuarray.to_gpu(x) for x in (a, b, c)]
    assert built(module, tmp_path, caller).call(*words(*arrays)) == 0
    np.testing.assert_array_equal(values_of(arrays[2]), exact(c) + product)
    script(module, tmp_path)["run"](*arrays)
    np.testing.assert_array_equal(values_of(arrays[2]), exact(c) + 2 * product)


def test_tiles_beyond_the_static_limit_are_asked_for_at_the_launch(gpuarray, tmp_path):
    a, b, c = integers(np.float16, 20, 136), integers(np.float16, 136, 8), integers("f4", 20, 8)
    module = tensorized(matmul, a, b, c, tile=(32, 8), depth=128, stages=5).compile("cuda")
    assert module.kernels[0].dynamic_bytes > 48 * 1024
    arrays = [gpuarray.to_gpu(x) for x in (a, b, c)]
    module(*arrays)
    script(module, tmp_path)["run"](*arrays)
    np.testing.assert_array_equal(values_of(arrays[2]), exact(c) + 2 * exact(a) @ exact(b))


def scaled(x, alpha, beta):
    x *= math.sqrt(beta - 0.5) / (alpha * len(x) - 2) + math.exp(alpha) + beta**-1.5


def with_large_integers(x, alpha, n):
    x *= 1.0 / (alpha - (n**4 + 1) / 17)


def test_the_header_refuses_the_scalars_that_python_raises_for(gpuarray, tmp_path):
    caller = """
    int call(CUdeviceptr x, double alpha, double beta) { return scaled_launch(module, stream, x, alpha, beta, 4); }
    """
    library = built(ps.trace(scaled, "f32[N]", 1.0, 1.0).auto().compile(target="cuda"), tmp_path, caller)
    expected, x = numbers(4), gpuarray.to_gpu(numbers(4))
    for alpha, beta in (0.5, 1), (1, 0.25), (1000, 1):
        assert library.call(*words(x), ctypes.c_double(alpha), ctypes.c_double(beta)) == INVALID_VALUE
    assert library.call(*words(x), ctypes.c_double(2), ctypes.c_double(3)) == 0
    scaled(expected, 2.0, 3.0)
    np.testing.assert_allclose(values_of(x), expected, rtol=1e-6)


def test_the_script_refuses_the_scalars_that_python_raises_for(gpuarray, tmp_path):
    run = script(ps.trace(scaled, "f32[N]", 1.0, 1.0).auto().compile(target="cuda"), tmp_path)["run"]
    expected, x = numbers(4), numbers(4)
    for alpha, beta, fault in (0.5, 1.0, "divided by zero"), (1.0, 0.25, "math.sqrt"), (1000.0, 1.0, "math.exp"):
        with pytest.raises(ValueError, match=fault):
            run(x, alpha, beta)
    run(x, 2.0, 3.0)
    scaled(expected, 2.0, 3.0)
    np.testing.assert_allclose(x, expected, rtol=1e-6)


def test_a_check_that_c_cannot_spell_is_made_by_the_script_and_named_in_the_header(gpuarray, tmp_path):
    module = ps.trace(with_large_integers, "f32[4]", 1.0, "size").auto().compile(target="cuda")
    run, x = script(module, tmp_path)["run"], numbers(4)
    with pytest.raises(ValueError, match="divided by zero"):
        run(x, 1.0, 2)
    run(x, 3.0, 2)
    np.testing.assert_array_equal(x, numbers(4) / 2)
    assert "must rule out the scalars" in (tmp_path / "with_large_integers.h").read_text()


def test_the_header_explains_a_fault(gpuarray, tmp_path):
    caller = """
    const char *explain(int number) { return lookup_fault(number); }
    int call(CUdeviceptr table, CUdeviceptr positions, CUdeviceptr out, CUdeviceptr fault) {
      return lookup_launch(module, stream, table, positions, out, fault);
    }
    """
    library = built(ps.trace(lookup, "f32[5]", "i32[2]").auto().compile(), tmp_path, caller)
    library.explain.restype = ctypes.c_char_p
    arrays = [gpuarray.to_gpu(x) for x in (numbers(5), np.int32([4, 5]), numbers(2), np.int32([0]))]
    assert library.call(*words(*arrays)) == 0
    assert b"out of bounds" in library.explain(int(values_of(arrays[3])[0])) and library.explain(0) is None


def test_the_script_is_a_function_of_numpy_arrays_and_of_gpuarrays(gpuarray, tmp_path):
    run = script(in_source_order(diffuse, "f32[N]", "f32", "size"), tmp_path)["run"]
    expected, u, remote = numbers(70), numbers(70), gpuarray.to_gpu(numbers(70))
    result = diffuse(expected, np.float32(0.125), 3)
    np.testing.assert_allclose([run(u, 0.125, steps=3), u], [result, expected], rtol=1e-5)
    np.testing.assert_allclose([run(remote, 0.125, 3).get(), remote.get()], [result, expected], rtol=1e-5)
    wrong = {"dtype": u.astype(float), "strides": u[::2], "multiple of 16": remote[1:], "array": 3, "shape": u[:, None]}
    for message, value in wrong.items():
        with pytest.raises(ValueError, match=message):
            run(value, 0.125, 1)


def test_the_script_keeps_layouts_halves_views_and_containers(gpuarray, tmp_path):
    def awkward(x, fault, range, mode="a*/'\\\n"):
        fault[...] = x.T * range
        return {"sum": x.sum(), "views": [fault[1:, ::-1], (x + 1)[::2]], "rows": (len(x), None)}

    def arguments():
        return numbers(4, 13, dtype=ml_dtypes.bfloat16)[::-1, 1::2], numbers(6, 8)[:, ::2], np.float16(1.5)

    module = ps.jit(awkward).module(*arguments())
    built(module, tmp_path, "")
    run = script(module, tmp_path)["run"]
    ours, theirs = arguments(), arguments()
    found, expected = run(*ours), module(*theirs)
    np.testing.assert_equal(found, expected)
    np.testing.assert_array_equal(ours[1].base, theirs[1].base)
    assert np.shares_memory(found["views"][0], ours[1]) and type(found["sum"]) is type(expected["sum"])
    with pytest.raises(ValueError, match="mode must be"):
        run(*ours, "b")


def test_the_script_takes_trees_and_brings_its_tables(gpuarray, tmp_path):
    table, counts = numbers(9, dtype=ml_dtypes.bfloat16)[:0:-2], np.zeros(1)

    def scaled(tree):
        tree["it's"][0].x += table * tree[1]
        return {"total": tree["it's"][0].x.sum()}

    def tree():
        return {"it's": [SimpleNamespace(x=numbers(4))], 1: 2.0}

    module, ours, theirs = ps.jit(scaled).module(tree()), tree(), tree()
    built(module, tmp_path, "")
    assert "of scaled.table.bin" in (tmp_path / "scaled.h").read_text()
    np.testing.assert_allclose(script(module, tmp_path)["run"](ours)["total"], scaled(theirs)["total"], rtol=1e-6)
    np.testing.assert_array_equal(ours["it's"][0].x, theirs["it's"][0].x)
    refused = {"returns a SimpleNamespace": lambda x: SimpleNamespace(x=x), "counts, from": lambda x: counts.fill(1)}
    for message, function in refused.items():
        with pytest.raises(ps.Unsupported, match=message):
            ps.jit(function).module(numbers(2)).export(tmp_path / "refused")


def test_the_script_is_a_command_and_reports_faults(gpuarray, tmp_path):
    module = ps.trace(lookup, "f32[N]", "i32[M]").auto().compile()
    np.save(tmp_path / "table.npy", np.float32([10, 20, 30]))
    np.save(tmp_path / "positions.npy", np.int32([2, -3]))
    run = script(module, tmp_path)["run"]
    done = python(tmp_path / "lookup_pycuda.py", tmp_path / "table.npy", tmp_path / "positions.npy")
    assert (done.returncode, done.stdout, done.stderr) == (0, "[30. 10.]\n", "")
    assert run(numbers(3), np.int32([])).shape == (0,)
    with pytest.raises(IndexError, match="out of bounds"):
        run(numbers(3), np.int32([3]))


def test_the_script_takes_the_functions_own_keywords_and_defaults(gpuarray, tmp_path):
    def cuda(np, _run, α=2.0, *, double):
        return np * α + _run + double

    x, y = numbers(5), numbers(1)
    module = ps.jit(cuda).module(x, y, double=np.int32(3))
    built(module, tmp_path, "")
    assert not (tmp_path / "cuda.h").exists()
    run = script(module, tmp_path)["run"]
    np.testing.assert_allclose(run(_run=y, np=x, double=4), cuda(x, y, double=4), rtol=1e-6)
    with pytest.raises(ValueError, match=r"double is 2\.5, which is no int32"):
        run(x, y, double=2.5)


def test_the_command_may_leave_out_defaults_and_names_a_bad_argument(gpuarray, tmp_path, monkeypatch, capsys):
    module = ps.trace(lambda x, factor=3.0: x * factor, "f32[N]").auto().compile()
    np.save(tmp_path / "x.npy", np.float32([1, 2]))
    monkeypatch.setattr(sys, "argv", ["run.py", str(tmp_path / "x.npy")])
    script(module, tmp_path, "__main__")
    assert capsys.readouterr().out == "[3. 6.]\n"
    monkeypatch.setattr(sys, "argv", [*sys.argv, "twice"])
    with pytest.raises(SystemExit, match="1"):
        script(module, tmp_path, "__main__")
    assert "factor must be a number" in capsys.readouterr().err
    for _ in range(2):
        call("cuCtxPopCurrent")  # A command drops its context, which PyCUDA then leaves current.


def test_the_script_gives_gpuarrays_that_pycuda_can_use(gpuarray, pycuda, tmp_path):
    def views(x):
        return x + 1, (x + 1)[1], (x + 1)[::-1, ::2], x[:, ::-1], x.T * 2

    x = numbers(3, 5)
    run = script(ps.trace(views, x).auto().compile(), tmp_path)["run"]
    for found, expected in zip(run(gpuarray.to_gpu(x)), views(x), strict=True):
        assert isinstance(found.gpudata, pycuda.driver.PointerHolderBase | pycuda.driver.DeviceAllocation)
        np.testing.assert_array_equal(found.ravel().get(), expected.ravel())


def test_results_whose_shapes_come_from_data_are_cut(gpuarray, tmp_path):
    def picked(x):
        return x[:, x[0] > x[0, 1]], np.argwhere(x > x[1, 1]), x[x != x]

    x = numbers(3, 5)
    run = script(ps.trace(picked, x).auto().compile(), tmp_path)["run"]
    for on_host, on_device, expected in zip(run(x), run(gpuarray.to_gpu(x)), picked(x), strict=True):
        np.testing.assert_array_equal(on_host, expected, strict=True)
        np.testing.assert_array_equal(on_device.get(), expected, strict=True)
    assert "the corner of shape [3, *count]" in (tmp_path / "picked.h").read_text()


def test_the_script_keeps_no_context_alive(pycuda, mock, tmp_path):
    run = script(ps.trace(lookup, "f32[N]", "i32[M]").auto().compile(), tmp_path)["run"]
    for _ in range(2):
        pycuda.driver.Device(0).make_context()
        assert run(np.float32([10, 20]), np.int32([1])) == 20
        pycuda.driver.Context.pop()
        assert mock["contexts"] == 0


def test_the_script_refuses_arguments_that_overlap(gpuarray, tmp_path):
    def add(x, y):
        y += x

    run = script(ps.trace(add, "f32[8]", "f32[8]").auto().compile(), tmp_path)["run"]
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


def halve(x):
    while x.max() > 1:
        x /= 2


def test_both_launchers_read_the_flag_of_a_loop_on_the_host(gpuarray, tmp_path):
    module = ps.trace(halve, "f32[2000]").auto().compile(target="cuda")
    caller = """
    size_t bytes(void) { return halve_workspace_bytes(); }
    int call(CUdeviceptr x, CUdeviceptr workspace) { return halve_launch(module, stream, x, workspace); }
    """
    library, x = built(module, tmp_path, caller), gpuarray.to_gpu(numbers(2000) * 4)
    workspace = gpuarray.empty(library.bytes(), np.uint8)
    assert library.call(*words(x, workspace)) == 0
    np.testing.assert_array_equal(values_of(x), numbers(2000) / 2)
    script(module, tmp_path)["run"](on_host := numbers(2000) * 16)
    np.testing.assert_array_equal(on_host, numbers(2000) / 2)


def turned(z, by):
    z *= 1 / by
    return z.imag


def test_complex_scalars_and_views_in_both_launchers(gpuarray, tmp_path):
    caller = """
    int call(CUdeviceptr z, int64_t n) {
      const polysched_complex128 by = {3, -4};
      return turned_launch(module, stream, z, by, n);
    }
    """
    z = numbers(10).view(np.complex64)
    module = ps.trace(turned, "c64[N]", 1j).auto(target="cuda").compile(target="cuda")
    ours, theirs = gpuarray.to_gpu(z), z.copy()
    expected = turned(theirs, 3 - 4j)
    assert built(module, tmp_path, caller).call(*words(ours, 5)) == 0
    np.testing.assert_allclose(values_of(ours), theirs, rtol=1e-6)

    run = script(module, tmp_path)["run"]
    np.testing.assert_allclose(run(z.copy(), 3 - 4j), expected, rtol=1e-6)
    np.testing.assert_allclose(run(gpuarray.to_gpu(z), 3 - 4j).get(), expected, rtol=1e-6)
    with pytest.raises(ValueError, match="division by zero"):
        run(z, 0j)
