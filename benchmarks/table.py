"""The counts and the host's times in docs/benchmarks.md: `python -m benchmarks.table [workload...]`."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks import chains, contractions, elementwise, loop_nests, memory_bound, time_loops
from benchmarks.cpu import racing
from benchmarks.cpu.cases import CASES
from benchmarks.gpu import machine
from benchmarks.options import parse
from benchmarks.polybench import PROBLEMS
from benchmarks.reporting import Row, print_table
from polysched.model.dtypes import NAMES

# Each heading, and the figure of a suite that stands under it.
COLUMNS = {
    "Floor, µs": "H100 floor, µs",
    "Launches": "Launches",
    "Bytes over floor": "Bytes over floor",
    "Bytes over untiled": "Bytes over untiled",
    "Registers": "Registers",
    "Spills, B": "Spills, B",
    "Extra MB": "Extra memory, MB",
    "To source, s": "To source, s",
    "Host, ms": "Host, ms",
    "NumPy / ours": "NumPy / ours",
    "Numba / ours": "Numba / ours",
    "Over fastmath": "Over fastmath",
}


@dataclass(frozen=True)
class Entry:
    name: str
    function: Callable[..., Any]
    operands: str
    figures: Callable[[], Row]


def main(arguments: Sequence[str] | None = None) -> None:
    known = (entry.name for entry in _entries(small=True))
    names, small = parse("benchmarks.table", "Print one table of every workload.", known, arguments)
    on_host: list[Row] = []

    def row(entry: Entry) -> Row:
        figures = dict(entry.figures())
        if (case := CASES.get(entry.name)) and case.function is entry.function:
            on_host.append(racing.raced(case, small))
            figures |= on_host[-1]
        cells = {heading: figures.get(key, "") for heading, key in COLUMNS.items()}
        return {"Workload": entry.name + " (BLAS)" * bool(figures.get("BLAS")), "Operands": entry.operands, **cells}

    print(machine())
    chosen = (entry for entry in _entries(small) if entry.name in names or not names)
    print_table("Every workload", map(row, chosen), first_width=18)
    if on_host:
        print(f"\n{racing.verdict(on_host)}")


def _entries(small: bool) -> Iterator[Entry]:
    for suite in elementwise, memory_bound, time_loops, contractions, chains:
        for name, workload in suite.WORKLOADS.items():
            operands = workload.blanks(workload.extent(small) if suite is time_loops else small)
            yield Entry(name, workload.function, _spelled(operands), partial(suite.counted, workload, small))
    for name, problem in PROBLEMS.items():
        sizes = ", ".join(f"{size}={n}" for size, n in (problem.small if small else problem.large).items())
        yield Entry(name, problem.function, sizes, partial(loop_nests.measured, problem, small=small))


def _spelled(operands: Sequence[Any]) -> str:
    """An integer is a number of steps."""
    kinds = Counter(
        f"{NAMES[x.dtype]}[{','.join(map(str, x.shape))}]" if isinstance(x, np.ndarray) else f"{x} steps"
        for x in operands
    )
    return ", ".join(f"{count} {kind}" if count > 1 else kind for kind, count in kinds.items())


if __name__ == "__main__":
    main()
