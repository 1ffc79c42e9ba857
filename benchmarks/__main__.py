"""The command line: `python -m benchmarks [suite or workload...]`."""

import os
from collections.abc import Sequence

from benchmarks import (
    chains,
    cliffs,
    contractions,
    elementwise,
    first_result,
    latency,
    loop_nests,
    memory_bound,
    scaling,
    time_loops,
)
from benchmarks.gpu import find_gpu, machine
from benchmarks.options import parse
from benchmarks.polybench import PROBLEMS

SUITES = (
    "elementwise",
    "memory",
    "time",
    "contractions",
    "cliffs",
    "chains",
    "latency",
    "first_result",
    "data",
    "polybench",
    "scaling",
)


def main(arguments: Sequence[str] | None = None) -> None:
    suites = elementwise, memory_bound, time_loops, contractions, cliffs, chains
    known = *SUITES, *(name for suite in suites for name in suite.WORKLOADS), *PROBLEMS
    given, small = parse("benchmarks", "Print the detailed tables of each suite.", known, arguments)
    names = given or SUITES

    os.environ["POLYSCHED_CACHE_SCHEDULES"] = "0"  # The tables give the time that `auto` takes.
    print(machine())
    if workloads := [w for name, w in elementwise.WORKLOADS.items() if "elementwise" in names or name in names]:
        elementwise.run(workloads, small)
    if programs := [w for name, w in memory_bound.WORKLOADS.items() if "memory" in names or name in names]:
        memory_bound.run(programs, small)
    if loops := [w for name, w in time_loops.WORKLOADS.items() if "time" in names or name in names]:
        time_loops.run(loops, small)
    if products := [w for name, w in contractions.WORKLOADS.items() if "contractions" in names or name in names]:
        contractions.run(products, small)
    if steep := [w for name, w in cliffs.WORKLOADS.items() if "cliffs" in names or name in names]:
        cliffs.run(steep, small)
    if fused := [w for name, w in chains.WORKLOADS.items() if "chains" in names or name in names]:
        chains.run(fused, small)
    if "latency" in names:
        with find_gpu() as gpu:
            latency.run(gpu, small)
    if "first_result" in names:
        first_result.run(small)
    if "data" in names:
        from benchmarks import data_loops  # Only this suite needs Numba.

        data_loops.run(small)
    if problems := [problem for name, problem in PROBLEMS.items() if "polybench" in names or name in names]:
        loop_nests.run(problems, small)
    if "scaling" in names:
        scaling.run(small)


if __name__ == "__main__":
    main()
