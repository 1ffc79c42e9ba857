"""The options that every benchmark command takes."""

import argparse
from collections.abc import Iterable, Sequence


def parse(
    command: str, description: str, known: Iterable[str], arguments: Sequence[str] | None
) -> tuple[list[str], bool]:
    """The names that were given, and whether sizes are to be small."""
    names = dict.fromkeys(known)
    parser = argparse.ArgumentParser(f"python -m {command}", description=description)
    parser.add_argument("names", nargs="*", help=f"by default, everything. Any of: {', '.join(names)}")
    parser.add_argument("--small", action="store_true", help="use tiny sizes, only to see that everything runs")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in names]:
        parser.error(f"there is no suite or workload {unknown[0]!r}; choose from {', '.join(names)}")
    return options.names, options.small
