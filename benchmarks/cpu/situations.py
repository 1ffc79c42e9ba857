"""What a table of fastest calls hides: a busy core, a large result, a small call, and a processor with only AVX2."""

import multiprocessing
import os
import shlex
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from statistics import mean
from threading import Barrier
from typing import Any
from unittest.mock import patch

import numpy as np

import polysched as ps
from benchmarks.cpu import roofline
from benchmarks.cpu.cases import CASES
from benchmarks.cpu.racing import PAUSE_SECONDS, ROUNDS, fastest
from benchmarks.elementwise import copy
from benchmarks.reporting import timed
from benchmarks.time_programs import jacobi2d
from polysched.process import machine

_SPAWN = multiprocessing.get_context("spawn")
# Seconds for which a mean is taken, and that a process waits for another to start.
_WINDOW, _PATIENCE = 1, 120


def blas_kernels() -> str:
    """Those of each BLAS that this process has loaded."""
    if not find_spec("threadpoolctl"):
        return "unknown, as threadpoolctl is not installed"
    from threadpoolctl import threadpool_info

    return "; ".join(
        f"{Path(one['filepath']).parent.name}: {one['internal_api']} {one['version']}, "
        f"{one.get('architecture', 'unknown')} kernels, {one['num_threads']} threads"
        for one in threadpool_info()
        if one["user_api"] == "blas"
    )


def busy_core(small: bool) -> str:
    quiet, cores = _stencil_seconds(small), machine.usable_cores()
    started = _SPAWN.Event()
    spinner = _SPAWN.Process(target=_spin, args=(started,), daemon=True)
    spinner.start()
    try:
        started.wait(_PATIENCE)
        taken = _stencil_seconds(small)
    finally:
        spinner.kill()
        spinner.join()
    with _SPAWN.Manager() as manager, ProcessPoolExecutor(cores, _SPAWN) as pool:
        pooled = mean(pool.map(_stencil_seconds, [small] * cores, [manager.Barrier(cores)] * cores))
    return (
        f"A stencil takes {1e3 * quiet:.2f} ms as a mean. With one core taken it takes {taken / quiet:.2f} times that,"
        f" and in a pool of {cores} processes {pooled / quiet:.2f} times (target 2.5 at most)."
    )


def _spin(started: Any) -> None:
    started.set()
    while True:
        pass


def _stencil_seconds(small: bool, start: Barrier | None = None) -> float:
    """The mean of calls that wait for their threads many times each."""
    stencil = ps.jit(jacobi2d, target="cpu")
    a, b = np.random.default_rng(0).random((2, 20, 20) if small else (2, 350, 350))
    stencil(a, b, 160)
    if start:
        start.wait(_PATIENCE)
    time.sleep(PAUSE_SECONDS)
    seconds, end = [], time.perf_counter() + (0 if small else _WINDOW)
    while not seconds or time.perf_counter() < end:
        seconds.append(timed(stencil, a, b, 160)[0])
    return mean(seconds)


def large_result(small: bool) -> str:
    """The bandwidth is measured again, since it drifts on a machine that is shared."""
    roof = roofline.measure(small)
    x, jitted = np.ones(1024 if small else 1 << 26, np.float32), ps.jit(copy, target="cpu")
    jitted(x)
    ours, numpy = (2 * x.nbytes / seconds for seconds in _best_of([jitted, copy], [x], small))
    return (
        f"`x + 1` with a result of {x.nbytes / 1e6:.0f} MB moves {ours / 1e9:.1f} GB/s,"
        f" {ours / roof.copy_bytes:.0%} of the copy bandwidth. NumPy moves {numpy / 1e9:.1f} GB/s."
    )


def small_call(small: bool) -> str:
    x, jitted, calls = np.ones(1024, np.float32), ps.jit(copy, target="cpu"), 1 if small else 2000
    jitted(x)
    ours, numpy = (min(timeit.repeat(lambda f=f: f(x), number=calls, repeat=20)) / calls for f in (jitted, copy))
    return (
        f"A cached call of `x + 1` on 1,024 floats takes {1e6 * ours:.1f} µs (target 5), and NumPy {1e6 * numpy:.1f}."
    )


def avx2(small: bool) -> str:
    """In a process of its own, since OpenBLAS chooses its kernels as it is loaded."""
    if "avx2" not in machine.features():
        return "This processor has no AVX2."
    compiler = shlex.join([*shlex.split(os.environ.get("CXX") or "c++"), "-mno-avx512f"])
    with patch.dict(os.environ, CXX=compiler, OPENBLAS_CORETYPE="Haswell"), ProcessPoolExecutor(1, _SPAWN) as pool:
        return pool.submit(_product_with_avx2, small).result()


def _product_with_avx2(small: bool) -> str:
    case, host = CASES["product_f64"], ps.Host.present()
    narrow = ps.Host(32, 16, host.first_cache_bytes, host.core_cache_bytes, host.last_cache_bytes, host.cores)
    (a, b), jitted = case.inputs(small), ps.jit(case.function, target="cpu", device=narrow)
    np.testing.assert_allclose(jitted(a, b), a @ b, 1e-12)
    operations = 2 * a.size * b.shape[1]
    ours, numpy = (operations / seconds for seconds in _best_of([jitted, case.function], [a, b], small))
    return (
        f"With only AVX2, product_f64 reaches {ours / 1e9:.0f} GFLOP/s, {ours / numpy:.2f} times NumPy's"
        f" {numpy / 1e9:.0f} ({blas_kernels()})."
    )


def _best_of(functions: list[Callable[..., Any]], arguments: list[Any], small: bool) -> list[float]:
    rounds = [[fastest(function, arguments.copy, small) for function in functions] for _ in range(ROUNDS)]
    return [min(turns) for turns in zip(*rounds, strict=True)]


SITUATIONS = {situation.__name__: situation for situation in (busy_core, large_result, small_call, avx2)}
