"""Seconds from the first call of a whole program to its result: with an empty cache, and then in a second process."""

import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import polysched as ps
from benchmarks import whole_programs as programs
from benchmarks.gpu import find_gpu
from benchmarks.reporting import Row, print_table, timed

PROGRAMS = {
    "k-means, by means": (programs.kmeans_by_means, programs.kmeans_inputs),
    "k-means, 80 clusters": (programs.kmeans_by_means, lambda: programs.kmeans_inputs(80)),
    "k-means, by masks": (programs.kmeans_by_masks, programs.kmeans_inputs),
    "k-means, in place": (programs.kmeans_in_place, programs.kmeans_inputs),
    "k-means, by loops": (programs.kmeans_by_loops, programs.kmeans_inputs),
    "GPT-2, 1 layer": (programs.gpt2, lambda: programs.gpt2_inputs(1)),
    "GPT-2, 12 layers": (programs.gpt2, programs.gpt2_inputs),
}


def run(small: bool) -> None:
    with find_gpu() as gpu:
        targets = ["cpu"] if small else ["cpu", "sim", *["cuda"] * bool(gpu)]
    print_table("The first result", _rows(list(PROGRAMS)[: 1 if small else None], targets), first_width=20)


def _rows(names: list[str], targets: list[str]) -> Iterator[Row]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in names:
            for target in targets:
                with tempfile.TemporaryDirectory() as cache:
                    (first, again), (second, _) = (pool.submit(_calls, name, target, cache).result() for _ in range(2))
                yield {
                    "Program": name,
                    "Target": target,
                    "Empty cache, s": first,
                    "Second process, s": second,
                    "Second call, s": again,
                }


def _calls(name: str, target: str, cache: str) -> tuple[float, float]:
    """The second call shows how much of the first is the run itself, which on the simulator is long."""
    os.environ.update(POLYSCHED_CACHE_DIR=cache, POLYSCHED_CACHE_SCHEDULES="1", POLYSCHED_PROGRESS_SECONDS="inf")
    function, inputs = PROGRAMS[name]
    arguments, fast = inputs(), ps.jit(function, target=target)
    (first, found), (again, _) = timed(fast, *arguments), timed(fast, *arguments)
    expected = function(*arguments)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)
    return first, again
