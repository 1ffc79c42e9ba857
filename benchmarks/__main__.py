"""The command line: `python -m benchmarks [suite or workload...]`."""

from collections.abc import Sequence

from benchmarks import contractions, elementwise, latency, loop_nests, memory_bound, scaling, time_loops
from benchmarks.gpu import find_gpu, machine
from benchmarks.options import parse
from benchmarks.polybench import PROBLEMS

SUITES = ("elementwise", "memory", "time", "contractions", "latency", "polybench", "scaling")


def main(arguments: Sequence[str] | None = None) -> None:
    suites = elementwise, memory_bound, time_loops, contractions
    known = *SUITES, *(name for suite in suites for name in suite.WORKLOADS), *PROBLEMS
    given, small = parse("benchmarks", "Print the detailed tables of each suite.", known, arguments)
    names = given or SUITES

    with find_gpu() as gpu:
        print(machine(gpu))
        if workloads := [w for name, w in elementwise.WORKLOADS.items() if "elementwise" in names or name in names]:
            elementwise.run(workloads, gpu, small)
        if programs := [w for name, w in memory_bound.WORKLOADS.items() if "memory" in names or name in names]:
            memory_bound.run(programs, gpu, small)
        if loops := [w for name, w in time_loops.WORKLOADS.items() if "time" in names or name in names]:
            time_loops.run(loops, gpu, small)
        if products := [w for name, w in contractions.WORKLOADS.items() if "contractions" in names or name in names]:
            contractions.run(products, gpu, small)
        if "latency" in names:
            latency.run(gpu, small)
        if problems := [problem for name, problem in PROBLEMS.items() if "polybench" in names or name in names]:
            loop_nests.run(problems, gpu, small)
        if "scaling" in names:
            scaling.run(small)


if __name__ == "__main__":
    main()
