"""What became of each graph, as plain data."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple


class Left(NamedTuple):
    """An operator that stays with PyTorch, such as "aten.sort.default"."""

    operator: str
    reason: str


@dataclass
class Graph:
    """`kind` is "forward", "backward" or "inference". Views are in neither list, as they cost no kernel.

    `taken` names the operators in polysched's regions, and `sources` holds each region's NumPy function.
    """

    kind: str
    taken: list[str] = field(default_factory=list)
    left: list[Left] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)

    def leave(self, operator: str, reason: str) -> None:
        self.left.append(Left(operator, reason))
        logging.getLogger("polysched").info("polysched: %s stays with PyTorch, because %s", operator, reason)

    def __str__(self) -> str:
        lines = [f"{self.kind}: {len(self.taken)} taken, {len(self.left)} left to PyTorch"]
        lines += [f"  {n} x {operator}: {reason}" for (operator, reason), n in Counter(self.left).items()]
        return "\n".join(lines)
