"""The counts in docs/benchmarks.md: `python -m benchmarks.table [workload...]`."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks import chains, contractions, elementwise, loop_nests, memory_bound, time_loops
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
}


@dataclass(frozen=True)
class Entry:
    name: str
    operands: str
    figures: Callable[[], Row]


def main(arguments: Sequence[str] | None = None) -> None:
    known = (entry.name for entry in _entries(small=True))
    names, small = parse("benchmarks.table", "Print one table of every workload.", known, arguments)

    def row(entry: Entry) -> Row:
        figures = entry.figures()
        cells = {heading: figures.get(key, "") for heading, key in COLUMNS.items()}
        return {"Workload": entry.name, "Operands": entry.operands, **cells}

    print(machine())
    chosen = (entry for entry in _entries(small) if entry.name in names or not names)
    print_table("Every workload", map(row, chosen), first_width=18)


def _entries(small: bool) -> Iterator[Entry]:
    for suite in elementwise, memory_bound, time_loops, contractions, chains:
        for name, workload in suite.WORKLOADS.items():
            operands = workload.blanks(workload.extent(small) if suite is time_loops else small)
            yield Entry(name, _spelled(operands), partial(suite.counted, workload, small))
    for name, problem in PROBLEMS.items():
        sizes = ", ".join(f"{size}={n}" for size, n in (problem.small if small else problem.large).items())
        yield Entry(name, sizes, partial(loop_nests.measured, problem, small=small))


def _spelled(operands: Sequence[Any]) -> str:
    """An integer is a number of steps."""
    kinds = Counter(
        f"{NAMES[x.dtype]}[{','.join(map(str, x.shape))}]" if isinstance(x, np.ndarray) else f"{x} steps"
        for x in operands
    )
    return ", ".join(f"{count} {kind}" if count > 1 else kind for kind, count in kinds.items())


if __name__ == "__main__":
    main()
