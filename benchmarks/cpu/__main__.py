"""The command line: `python -m benchmarks.cpu [case...]`."""

from collections.abc import Sequence

from benchmarks.cpu.cases import CASES
from benchmarks.cpu.racing import raced, verdict
from benchmarks.options import parse
from benchmarks.reporting import print_table


def main(arguments: Sequence[str] | None = None) -> None:
    names, small = parse("benchmarks.cpu", 'Time target "cpu", NumPy and Numba.', CASES, arguments)
    rows = print_table("The host", (raced(CASES[name], small) for name in names or CASES), first_width=20)
    print("\n* With parallel=True, Numba fails on the function, or its result is wrong.\n")
    print(verdict(rows))


if __name__ == "__main__":
    main()
