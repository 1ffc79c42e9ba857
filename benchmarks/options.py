"""The options that every benchmark command takes."""

import argparse
from collections.abc import Iterable, Sequence


def parser_for(command: str, description: str, known: Iterable[str]) -> argparse.ArgumentParser:
    """It gives the `names`, and whether sizes are to be `small`."""
    names = dict.fromkeys(known)

    def checked(name: str) -> str:
        if name not in names:
            raise argparse.ArgumentTypeError(f"there is no suite or workload {name!r}; choose from {', '.join(names)}")
        return name

    parser = argparse.ArgumentParser(f"python -m {command}", description=description)
    parser.add_argument("names", nargs="*", type=checked, help=f"by default, everything. Any of: {', '.join(names)}")
    parser.add_argument("--small", action="store_true", help="use tiny sizes, only to see that everything runs")
    return parser


def parse(
    command: str, description: str, known: Iterable[str], arguments: Sequence[str] | None
) -> tuple[list[str], bool]:
    options = parser_for(command, description, known).parse_args(arguments)
    return options.names, options.small
