"""A forked child runs, whatever its parent was doing. polysched is imported only where a scenario wants it."""

import ctypes
import multiprocessing
import os
import shlex
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from numpy.testing import assert_array_equal

from tests.support.processes import run_alone

FORK = multiprocessing.get_context("fork")


def affine(x):
    return x * 3 + 1


def endless(x, n):
    for _ in range(n):
        x[0] = 1 / (x[0] + 1)


def call_both():
    import polysched as ps

    for target in "cpu", "sim":
        assert_array_equal(ps.jit(affine, target=target)(np.arange(9.0)), affine(np.arange(9.0)))


def in_a_child(function):
    (child := FORK.Process(target=function)).start()
    child.join()
    assert child.exitcode == 0


def in_the_background(function, *arguments):
    (thread := threading.Thread(target=function, args=arguments, daemon=True)).start()
    return thread


@contextmanager
def finding(find_spec):
    """Call a function at the start of each import."""
    sys.meta_path.insert(0, finder := SimpleNamespace(find_spec=find_spec))
    yield
    sys.meta_path.remove(finder)


@contextmanager
def importing_only_where_forks_wait():
    """A fork in the middle of any other import would leave that module locked."""
    from polysched.process import forks

    unguarded = []
    with finding(lambda name, *_: None if forks._importers else unguarded.append(name)):
        yield
    assert not unguarded, unguarded


def fork_under_every_lock():
    import polysched as ps
    from polysched.model.expressions import _Interned
    from polysched.model.state import State
    from polysched.polyhedra import context

    def hold():
        with context.budget("waiting", 1), context.options(ast_build_atomic_upper_bound=1 - usual), _Interned._lock:
            for member in vars(State).values():
                if isinstance(member, cached_property) and hasattr(member, "lock"):
                    member.lock.acquire()
            is_holding.set()
            threading.Event().wait()

    def child():
        assert context.CONTEXT.get_ast_build_atomic_upper_bound() == usual
        with importing_only_where_forks_wait():
            call_both()

    usual, is_holding = context.CONTEXT.get_ast_build_atomic_upper_bound(), threading.Event()
    with importing_only_where_forks_wait():
        simulated = ps.trace(endless, "f64[1]", "size").auto(target="sim").compile(target="sim")
        simulated(x := np.zeros(1), 0)
    in_the_background(simulated, x, 10**13)
    while not x[0]:
        time.sleep(0.01)
    in_the_background(hold)
    is_holding.wait()
    in_a_child(child)


def test_a_child_runs_though_other_threads_were_compiling_and_simulating():
    run_alone(fork_under_every_lock)


def fork_beside_a_first_call():
    def dawdle(name, *_):
        if name == "polysched.runtime.call_plan" and os.getpid() == parent:
            is_importing.set()
            time.sleep(1)

    parent, is_importing = os.getpid(), threading.Event()
    with finding(dawdle):
        in_the_background(call_both)
        is_importing.wait()
        in_a_child(call_both)


def test_a_child_runs_though_another_thread_was_loading_what_a_first_call_needs():
    run_alone(fork_beside_a_first_call)


def fork_beside_a_compiler(folder):
    from polysched.runtime.host.compiler import build_library

    # The compiler starts to read only after the fork, and the text is more than a pipe holds.
    started, go = Path(folder, "started"), Path(folder, "go")
    script = f'touch "{started}"; while [ ! -e "{go}" ]; do sleep 0.01; done; exec {os.environ.get("CXX", "c++")} "$@"'
    os.environ.update(CXX=shlex.join(["sh", "-c", script, "sh"]), POLYSCHED_CACHE_DIR=f"{folder}/cache")
    images = []
    building = in_the_background(lambda: images.append(build_library("int one = 1;" + "\n" * 200_000, [])))
    while not started.exists():
        time.sleep(0.01)
    FORK.Process(target=threading.Event().wait, daemon=True).start()
    if not (leaving := os.fork()):
        sys.exit()  # With all that is registered to run at exit.
    os.waitpid(leaving, 0)
    go.touch()
    building.join()
    assert images[0].startswith(b"\x7fELF")


def test_children_neither_hold_up_nor_spoil_the_parents_compiler(tmp_path):
    run_alone(fork_beside_a_compiler, tmp_path)


def fork_beside_the_cache(folder):
    from polysched.runtime.caching.cache import cached

    def use(numbers):
        for number in numbers:
            assert cached((number,), lambda n=number: bytes(n)) == bytes(number)

    def child():
        use([70_000])
        assert cached((70_000,), bytes) == bytes(70_000), "it was not kept"

    os.environ["POLYSCHED_CACHE_DIR"] = folder
    for _ in range(2):
        in_the_background(use, (time.sleep(0.001) or n for n in range(60_000)))
    for _ in range(15):
        in_a_child(child)


def test_a_child_uses_the_cache_that_other_threads_were_using(tmp_path):
    run_alone(fork_beside_the_cache, tmp_path)


def use_threads():
    """The most threads that there are while long calls run must rise."""
    import polysched as ps

    x, function = np.arange(3_000_000.0), ps.jit(affine, target="cpu")
    counts, done = set(), threading.Event()

    def watch():
        while not done.wait(0.0001):
            counts.add(len(os.listdir("/proc/self/task")))

    in_the_background(watch)
    while max(counts.copy(), default=0) < 4:
        assert_array_equal(function(x), affine(x))
    done.set()
    call_both()


def fork_after_openmp(folder):
    source = "int run() { int n = 0;\n#pragma omp parallel reduction(+:n)\n n += 1;\n return n; }"
    command = ["c++", "-x", "c", "-", "-fopenmp", "-shared", "-fPIC", "-o", f"{folder}/other.so"]
    subprocess.run(command, input=source, text=True, check=True)
    other = ctypes.CDLL(f"{folder}/other.so")
    assert other.run() == 3 and "polysched" not in sys.modules
    in_a_child(use_threads)
    use_threads()
    in_a_child(lambda: (use_threads(), in_a_child(use_threads)))
    assert other.run() == 3


def test_a_child_has_threads_of_its_own_whoever_used_openmp(tmp_path):
    run_alone(fork_after_openmp, tmp_path)
