"""The search itself: build some candidates at once, and then, while nothing compiles, check and time each."""

from __future__ import annotations

import heapq
import logging
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future, wait
from itertools import count
from typing import Any

from polysched.errors import BudgetExceeded, DeviceLimit, IllegalSchedule, InternalError, SimulationError
from polysched.model.state import State
from polysched.tuning import timing
from polysched.tuning.candidates import Choices, CompiledCandidate
from polysched.tuning.examples import ExpectedResults

# A smaller gain than this may be noise.
LEAST_GAIN = 1.02
# A candidate whose first call takes this many times the best gets no second one.
PATIENCE = 3
# Fewer candidates to a round follow the fastest more closely, and more keep more compilers busy.
ROUND = min(max(os.cpu_count() or 1, 4), 16)

_Build = Callable[[Choices], CompiledCandidate]

_LOG = logging.getLogger("polysched")


class Frontier:
    """The order of the search: next come the choices that differ in one parameter from the fastest so far.

    Strategies list their options best first, so every parameter's second option comes before any third.
    """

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


class TimedSearch:
    """Making one times the `untuned` schedule. From then on `best` is a checked candidate with its time."""

    def __init__(self, untuned: CompiledCandidate, source: State, values: Sequence[Any]) -> None:
        self._expected, self._spill_bytes = ExpectedResults(untuned.module, source, values), untuned.spill_bytes
        start = time.monotonic()
        self.untuned_seconds = timing.seconds(untuned.module, self._expected.arguments, math.inf)
        self._judging_seconds = 2 * (time.monotonic() - start)
        self.best = untuned, self.untuned_seconds
        self.verdicts = Counter({"timed": 1})
        self._tried: list[Choices] = [{}]
        self.frontier, self._sources = Frontier(), {_kernels_of(untuned)}
        self.frontier.add_neighbours({}, untuned.offered, self.untuned_seconds)

    def run(self, build: _Build, executor: Executor, deadline: float, report: Callable[[], None]) -> None:
        """Until no choices are left, or until `time.monotonic` reaches the deadline."""
        while (left := deadline - time.monotonic()) > 0 and (batch := self.frontier.take(ROUND)):
            # What has been built by then can still be timed.
            cutoff = deadline - min(len(batch) * self._judging_seconds, left / 2)
            futures = [executor.submit(build, choices) for choices in batch]
            try:
                while (left := cutoff - time.monotonic()) > 0 and wait(futures, min(left, 1)).not_done:
                    report()
                built = [pair for pair in zip(batch, futures, strict=True) if pair[1].done()]
            finally:
                for future in futures:
                    future.cancel()
            for choices, future in built:
                if time.monotonic() < deadline:
                    self.verdicts[self._verdict(choices, future)] += 1
                    report()
            if len(built) < len(batch):
                return

    def has_tried(self, choices: Choices) -> bool:
        return choices in self._tried

    def _verdict(self, choices: Choices, future: Future[CompiledCandidate]) -> str:
        try:
            verdict, detail = self._judge(future.result())
        except (IllegalSchedule, DeviceLimit, BudgetExceeded) as error:
            verdict, detail = "refused", str(error)
        except (InternalError, SimulationError) as error:
            verdict, detail = "wrong", str(error)
        self._tried.append(choices)
        if verdict == "wrong":
            _LOG.warning("polysched: tuning drops %s, which is a fault in polysched: %s", choices, detail)
        else:
            _LOG.info("polysched: tuning %s: %s, %s", choices, verdict, detail)
        return verdict

    def _judge(self, candidate: CompiledCandidate) -> tuple[str, str]:
        if _kernels_of(candidate) in self._sources:
            return "repeated", "the same kernels as before"
        self._sources.add(_kernels_of(candidate))
        if candidate.spill_bytes > self._spill_bytes:
            return "spilling", f"{candidate.spill_bytes} bytes"
        if problem := self._expected.difference(candidate.module):
            return "wrong", problem
        seconds = timing.seconds(candidate.module, self._expected.arguments, PATIENCE * self.best[1])
        if seconds * LEAST_GAIN < self.best[1]:
            self._time_the_best_again()
        if seconds * LEAST_GAIN < self.best[1]:
            self.best = candidate, seconds
        self.frontier.add_neighbours(candidate.choices, candidate.offered, seconds)
        return "timed", microseconds(seconds)

    def _time_the_best_again(self) -> None:
        """It may have been timed before the clocks had risen, or while the machine was busy."""
        candidate, seconds = self.best
        self.best = candidate, min(seconds, timing.seconds(candidate.module, self._expected.arguments, math.inf))
        if not candidate.choices:
            self.untuned_seconds = self.best[1]


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} us"


def _kernels_of(candidate: CompiledCandidate) -> object:
    return candidate.module.source, candidate.module.kernels
