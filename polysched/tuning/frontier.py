"""The order of the search: next come the choices that differ in one parameter from the fastest so far."""

import heapq
from collections.abc import Mapping
from itertools import count

from polysched.tuning.candidates import Choices


class Frontier:
    """Strategies list their options best first, so every parameter's second option comes before any third."""

    def __init__(self) -> None:
        self._waiting: list[tuple[float, int, int, Choices]] = []
        self._taken: set[frozenset[tuple[str, int]]] = {frozenset()}
        self._order = count()

    def add(self, choices: Choices, seconds: float, rank: int = 0) -> None:
        heapq.heappush(self._waiting, (seconds, rank, next(self._order), {k: n for k, n in choices.items() if n}))

    def add_neighbours(self, choices: Choices, offered: Mapping[str, int], seconds: float) -> None:
        used = {name: position for name, position in choices.items() if name in offered}
        for name, options in offered.items():
            for position in range(options):
                self.add(used | {name: position}, seconds, position)

    def take(self, most: int) -> list[Choices]:
        """Choices that have not been taken before. None are left once the space is exhausted."""
        found: list[Choices] = []
        while self._waiting and len(found) < most:
            choices = heapq.heappop(self._waiting)[-1]
            if (key := frozenset(choices.items())) not in self._taken:
                self._taken.add(key)
                found.append(choices)
        return found
