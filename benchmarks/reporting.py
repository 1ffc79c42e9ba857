"""A stopwatch, and Markdown tables that appear a row at a time."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

_T = TypeVar("_T")

Row = Mapping[str, Any]


def timed(action: Callable[..., _T], *arguments: Any) -> tuple[float, _T]:
    """Seconds on the wall clock, and the result."""
    start = time.perf_counter()
    result = action(*arguments)
    return time.perf_counter() - start, result


def print_table(title: str, rows: Iterable[Row], first_width: int = 16) -> list[Row]:
    """Print the rows as they come, and return them. The keys of the first are the headings."""

    def line(cells: Iterable[str]) -> None:
        print("|", " | ".join(text.ljust(width) for text, width in zip(cells, widths, strict=True)), "|", flush=True)

    print(f"\n## {title}\n")
    widths: list[int] = []
    printed = []
    for row in rows:
        if not widths:
            widths = [max(len(heading), 6 if n else first_width) for n, heading in enumerate(row)]
            line(row)
            line("-" * width for width in widths)
        line(map(cell, row.values()))
        printed.append(row)
    return printed


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 999.5 else f"{value:#.3g}".rstrip(".")
    return str(value)
