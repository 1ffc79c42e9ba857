"""Taking turns on the GPU, so that several processes can prepare workloads while only one times a kernel.

A process that has joined is also killed if one stage of its work takes too long. Waiting for a turn does not count.
"""

import fcntl
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO


@dataclass
class _Queue:
    lock: TextIO
    patience: float
    has_turn: bool = False


_queue: _Queue | None = None


def join(lock: Path, patience: float) -> None:
    """From now on turns are taken with the others who name this file, and a stage has `patience` seconds."""
    global _queue
    _queue = _Queue(lock.open("w"), patience)
    start_stage()


def start_stage(share: float = 1) -> None:
    """The signal's default action ends a process even while it waits for a kernel, which a handler would not."""
    if _queue:
        signal.setitimer(signal.ITIMER_REAL, share * _queue.patience)


@contextmanager
def turn_on_gpu() -> Iterator[None]:
    """All others wait meanwhile, so a turn has less time than a stage. The lock goes with a process that dies."""
    if _queue is None or _queue.has_turn:
        yield
        return
    left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
    fcntl.flock(_queue.lock, fcntl.LOCK_EX)
    _queue.has_turn = True
    start_stage(1 / 2)
    try:
        yield
    finally:
        _queue.has_turn = False
        fcntl.flock(_queue.lock, fcntl.LOCK_UN)
        signal.setitimer(signal.ITIMER_REAL, left)
