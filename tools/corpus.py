"""Compile a wide corpus for both targets, and write each source to a file. `compare_sources.py` runs this.

It runs in the root of the checkout to be compiled, whose package, benchmarks and docs it takes. So it may use only
what every commit since the release has.

    python corpus.py FOLDER DRAWN PATTERN
"""

import doctest
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from functools import partial
from pathlib import Path
from random import Random

import numpy as np

import polysched as ps
from benchmarks import contractions, elementwise, memory_bound, time_loops
from benchmarks.cpu.cases import CASES
from benchmarks.polybench import PROBLEMS
from polysched.testing.random_programs import RandomProgram, random_program
from polysched.testing.random_steps import random_schedule

TARGETS = "sim", "cpu"
RANDOM_PROGRAMS = 60

# A name, and a function that gives a schedule, for each target.
Schedules = Iterator[tuple[str, str, Callable[[], ps.Schedule]]]


def automatic(program: ps.Program, device: ps.Device | None = None) -> Schedules:
    for target in TARGETS:
        yield "auto", target, partial(program.auto, target, device or ps.Device())


def traced(function: Callable, arguments: Callable[[], list], device: ps.Device | None = None) -> Schedules:
    return automatic(ps.trace(function, *arguments()), device)


def documented(page: Path) -> Schedules:
    """Every program and schedule to which the page's examples give a name."""
    text = re.sub(r"(?m)^```$", "", page.read_text("utf-8"))
    names: dict = {"__name__": "__main__"}
    seen = {}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for example in doctest.DocTestParser().get_examples(text):
            test = doctest.DocTest([example], names, page.name, str(page), 0, text)
            doctest.DocTestRunner(verbose=False).run(test, out=len, clear_globs=False)
            names = test.globs
            for name, value in names.items():
                if isinstance(value, ps.Program | ps.Schedule):
                    seen.setdefault(id(value), (name, value))
    for name, value in seen.values():
        if isinstance(value, ps.Program):
            yield from ((f"{value.name}.auto", target, make) for _, target, make in automatic(value))
        else:
            yield from ((name, target, lambda value=value: value) for target in TARGETS)


def drawn(seed: int, folder: Path) -> Schedules:
    """The first commit to be compiled draws the program and its steps, and the second replays them."""
    path = folder / f"{seed}.json"
    if not path.exists():
        rng = Random(seed)
        found = random_program(rng)
        steps = random_schedule(rng, found.program.schedule(device=ps.Device())).steps.to_json()
        path.write_text(json.dumps([found.source, found.specifications, steps]), "utf-8")
    source, specifications, steps = json.loads(path.read_text("utf-8"))
    program = RandomProgram(source, tuple(specifications)).program
    yield from automatic(program)
    for target in TARGETS:
        yield "steps", target, partial(program.replay, steps)


def corpus(random: Path) -> dict[str, Callable[[], Schedules]]:
    entries = {}
    for name, case in CASES.items():
        entries[f"host/{name}"] = partial(traced, case.function, partial(case.inputs, False))
    for name, workload in (elementwise.WORKLOADS | memory_bound.WORKLOADS).items():
        entries[f"memory/{name}"] = partial(traced, workload.function, partial(workload.blanks, False))
    for name, workload in contractions.WORKLOADS.items():
        for device in ps.Device(), ps.Device(architecture=90, tensor_cores="wgmma"):
            if device == ps.Device() or workload.dtype != np.float32:
                operands = partial(workload.blanks, False)
                entries[f"products/{name}.{device.tensor_cores}"] = partial(traced, workload.function, operands, device)
    for name, workload in time_loops.WORKLOADS.items():
        entries[f"time/{name}"] = partial(traced, workload.function, partial(workload.blanks, workload.size))
    for name, problem in PROBLEMS.items():
        entries[f"symbolic/{name}"] = partial(traced, problem.function, problem.specification)
        entries[f"sized/{name}"] = partial(traced, problem.function, partial(problem.inputs, problem.small, "f64"))
    for page in Path("README.md"), *sorted(Path("docs").glob("*.md")):
        if page.stem not in ("pytorch", "dask", "tuning"):  # These need other packages, or choose by the clock.
            entries[f"docs/{page.stem}"] = partial(documented, page.resolve())
    for seed in range(RANDOM_PROGRAMS):
        entries[f"random/{seed}"] = partial(drawn, seed, random)
    return entries


def write(folder: Path, random: Path, entry: str) -> float:
    """Write the entry's sources, each after its steps. Return the seconds of CPU from schedule to source."""
    seconds = 0.0
    (folder / entry).mkdir(parents=True, exist_ok=True)
    for name, target, make in corpus(random)[entry]():
        start = time.process_time()
        try:
            schedule = make()
            text = "".join(f"// {step}\n" for step in schedule.steps) + schedule.compile(target).source
        except ps.Error as error:
            text = f"{type(error).__name__}: {error}\n"
        seconds += time.process_time() - start
        repeats = len(list((folder / entry).glob(f"{name}.{target}.*")))
        (folder / entry / f"{name}.{target}.{repeats}").write_text(text, "utf-8")
    return seconds


def main(folder: Path, random: Path, pattern: str) -> None:
    """An entry with a time in the folder is not compiled again."""
    random.mkdir(parents=True, exist_ok=True)
    record = folder / "seconds.json"
    seconds = json.loads(record.read_text("utf-8")) if record.exists() else {}
    entries = [entry for entry in corpus(random) if re.search(pattern, entry) and entry not in seconds]
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        seconds.update(zip(entries, pool.map(partial(write, folder, random), entries), strict=True))
    record.write_text(json.dumps(seconds), "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
