"""Telling the user what a long compilation is doing. A short one says nothing."""

import logging
import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

from polysched.errors import ToolError
from polysched.process.threads import try_to_start

Stage = Literal["tracing", "choosing a schedule", "generating the code", "running the compiler"]

_USUAL_SECONDS = "3"
# A stage belongs to the compilation of an earlier one, if it starts within so many seconds of that one's end.
_PAUSE_SECONDS = 1


class _Compilation(threading.local):
    """A thread's latest. It is `ended` at infinity while a stage is open."""

    name = "a program"
    stage = len(get_args(Stage))
    started = ended = -math.inf


_latest = _Compilation()


@contextmanager
def doing(stage: Stage, name: str | None = None) -> Iterator[None]:
    """Log one line if the compilation of the function `name` is, or gets, long during the block."""
    if _latest.ended == math.inf:  # The stage that is open speaks for this one.
        yield
        return
    now, position, patience = time.monotonic(), get_args(Stage).index(stage), _patience()
    if position <= _latest.stage or now - _latest.ended > _PAUSE_SECONDS or name not in (None, _latest.name):
        _latest.name, _latest.started = name or _Compilation.name, now
    facts = _latest.name, _latest.started, stage
    timer = threading.Timer(min(_latest.started + patience - now, threading.TIMEOUT_MAX), _report, facts)
    try:
        _latest.stage, _latest.ended = position, math.inf
        if timer.interval <= 0:
            _report(*facts)
        elif patience < math.inf:
            try_to_start(timer)
        yield
    finally:
        _latest.ended = time.monotonic()
        timer.cancel()
        if timer.is_alive():
            timer.join()


def _patience() -> float:
    text = os.environ.get("POLYSCHED_PROGRESS_SECONDS") or _USUAL_SECONDS
    if text != "inf" and not text.replace(".", "", 1).isdecimal():
        raise ToolError("progress", f"POLYSCHED_PROGRESS_SECONDS must be a number of seconds or inf, not {text!r}")
    return float(text)


def _report(name: str, started: float, stage: Stage) -> None:
    message = "polysched: compiling %s has taken %.0f s so far; now %s"
    logging.getLogger("polysched.progress").warning(message, name, time.monotonic() - started, stage)
