"""The command line: `python -m benchmarks [suite or workload...]`."""

import argparse
import os
import platform
from collections.abc import Sequence

from benchmarks import contractions, elementwise, latency, loop_nests, memory_bound, scaling, time_loops
from benchmarks.gpu import find_gpu
from benchmarks.polybench import PROBLEMS

SUITES = ("elementwise", "memory", "time", "contractions", "latency", "polybench", "scaling")


def main(arguments: Sequence[str] | None = None) -> None:
    suites = elementwise, memory_bound, time_loops, contractions
    known = dict.fromkeys((*SUITES, *(name for suite in suites for name in suite.WORKLOADS), *PROBLEMS))
    parser = argparse.ArgumentParser("python -m benchmarks", description="Measure polysched, and print tables.")
    parser.add_argument("names", nargs="*", help=f"by default, every suite. Any of: {', '.join(known)}")
    parser.add_argument("--small", action="store_true", help="use tiny sizes, only to see that everything runs")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"there is no suite or workload {unknown[0]!r}; choose from {', '.join(known)}")
    names = options.names or SUITES

    with find_gpu() as gpu:
        card = gpu.name if gpu else "no GPU, so no kernel is timed"
        print(f"Python {platform.python_version()}, {os.cpu_count()} {platform.machine()} cores, {card}")
        if workloads := [w for name, w in elementwise.WORKLOADS.items() if "elementwise" in names or name in names]:
            elementwise.run(workloads, gpu, options.small)
        if programs := [w for name, w in memory_bound.WORKLOADS.items() if "memory" in names or name in names]:
            memory_bound.run(programs, gpu, options.small)
        if loops := [w for name, w in time_loops.WORKLOADS.items() if "time" in names or name in names]:
            time_loops.run(loops, gpu, options.small)
        if products := [w for name, w in contractions.WORKLOADS.items() if "contractions" in names or name in names]:
            contractions.run(products, gpu, options.small)
        if "latency" in names:
            latency.run(gpu, options.small)
        if problems := [problem for name, problem in PROBLEMS.items() if "polybench" in names or name in names]:
            loop_nests.run(problems, gpu, options.small)
        if "scaling" in names:
            scaling.run(options.small)


if __name__ == "__main__":
    main()
