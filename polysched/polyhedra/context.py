"""The one isl context: its lock, its options, its work budget, and where its errors become ours."""

import gc
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

import islpy as isl

from polysched.errors import BudgetExceeded, InternalError

CONTEXT = isl.DEFAULT_CONTEXT

# About ten seconds of isl's time.
DEFAULT_BUDGET = 30_000_000

# Options and the operation count belong to the context, so one thread uses it at a time. isl holds the GIL anyway.
LOCK = threading.RLock()

_P = ParamSpec("_P")
_R = TypeVar("_R")

# Most objects of a compilation live to its end. At the usual threshold, searching them takes a tenth of its time.
_YOUNG_OBJECTS = 50_000

_GRAIN = 1 << 12
# So many operations take a few seconds even at their slowest.
_FIRST_PART = 200_000
# In seconds: four times what an operation usually takes, and some slack for a short trial.
_SLOW_OPERATION, _SLOW_SECONDS = 1.2e-6, 0.2


@dataclass
class _Allowance:
    """A budget for `work`. isl's count is known to have reached `spent`, and may go on to `end`.

    Its `seconds` are over at the `deadline`, on the thread's own clock.
    """

    work: str
    operations: int
    seconds: float
    spent: int
    end: int
    deadline: float
    is_late: bool = False

    def exceeded(self) -> BudgetExceeded:
        return BudgetExceeded(self.work, self.operations, self.seconds if self.is_late else None)


# The open budgets, outermost first. The lock guards the list.
_ALLOWANCES: list[_Allowance] = []
# What each open `options` block found, outermost first.
_DISPLACED: list[dict[str, int]] = []


def locked(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Run `function` with the context to itself. Every public entry that reaches isl has this decorator."""
    return _inside()(function)


@contextmanager
def _inside() -> Iterator[None]:
    """Hold the lock, and let none of isl's own errors out. Python's collector of cycles runs less often meanwhile."""
    with LOCK:
        thresholds = gc.get_threshold()
        is_eager = 0 < thresholds[0] < _YOUNG_OBJECTS
        try:
            if is_eager:
                gc.set_threshold(_YOUNG_OBJECTS)
            yield
        except isl.Error as error:
            raise InternalError(f"isl gave up: {error}") from error
        finally:
            if is_eager:
                gc.set_threshold(*thresholds)


@contextmanager
def options(**values: int) -> Iterator[None]:
    """Set isl options, named as in `Context.set_<name>`, for the length of a block."""
    with LOCK:
        before = {name: getattr(CONTEXT, f"get_{name}")() for name in values}
        _DISPLACED.append(before)
        try:
            _set_options(values)
            yield
        finally:
            _set_options(before)
            _DISPLACED.pop()


def _set_options(values: dict[str, int]) -> None:
    for name, value in values.items():
        getattr(CONTEXT, f"set_{name}")(value)


@contextmanager
def budget(work: str, operations: int = DEFAULT_BUDGET, seconds: float = math.inf) -> Iterator[None]:
    """Raise `BudgetExceeded` if the block takes more than `operations` of isl's steps, or more than a budget around it
    has left. What the block uses counts against that one too.

    A count gives the same outcome on every machine, but one operation on large numbers can take as long as fifty.
    `seconds` of CPU are a last resort against those. They are looked at whenever another budget opens inside.
    """
    with _inside():
        if not (depth := len(_ALLOWANCES)):
            CONTEXT.reset_operations()
        start, now = _spent() if depth else 0, time.thread_time()
        for outer in _ALLOWANCES:
            if now > outer.deadline:
                outer.is_late, outer.end = True, 1
        try:
            _ALLOWANCES.append(_Allowance(work, operations, seconds, start, start + operations, now + seconds))
            _enforce()
            if _exhausted():
                raise _tightest().exceeded()
            yield
        except Exception as error:
            # A starved call fails in many ways and not always with a message that says so.
            if _exhausted():
                raise _tightest().exceeded() from error
            raise
        else:
            if _exhausted():
                raise _tightest().exceeded()
        finally:
            del _ALLOWANCES[depth:]
            _enforce()


def with_rising_budget(work: str, operations: int, compute: Callable[[], _R]) -> _R:
    """`compute()` under a budget, for work that is one long call of isl, which no clock can stop and nothing resume.

    Nearly all such work ends within the first part of its budget. The rest starts over with three times as much, and
    gets no more once its operations have turned slow.
    """
    part = min(operations // 9, _FIRST_PART)
    while 0 < 2 * part < operations:
        start = time.thread_time()
        try:
            with budget(work, part):
                return compute()
        except BudgetExceeded:
            if is_starved() or time.thread_time() - start > _SLOW_SECONDS + part * _SLOW_OPERATION:
                raise
        part *= 3
    with budget(work, operations):
        return compute()


def _tightest() -> _Allowance:
    return min(_ALLOWANCES, key=lambda allowance: allowance.end)


def _enforce() -> None:
    CONTEXT.set_max_operations(_tightest().end if _ALLOWANCES else 0)


@contextmanager
def if_possible() -> Iterator[None]:
    """Leave the block if an analysis in it is too much for isl. The code after it gives the cautious answer."""
    try:
        yield
    except (BudgetExceeded, InternalError):
        if is_starved():
            raise


def is_starved() -> bool:
    """Whether the budget in force is used up, so that there is no point in trying another way."""
    return bool(_ALLOWANCES) and _exhausted()


def _spent() -> int:
    """isl's count of operations, to within `_GRAIN`. It tells only whether a limit is reached, so limits are tried."""
    allowance, stride = _ALLOWANCES[-1], _GRAIN
    while stride >= _GRAIN:
        CONTEXT.set_max_operations(allowance.spent + stride)
        if _exhausted():
            allowance.spent += stride
            stride *= 2
        else:
            stride //= 2
    _enforce()
    return allowance.spent


def _exhausted() -> bool:
    """Every allocation counts as an operation, so past the budget even the smallest one fails."""
    try:
        isl.Val.zero(CONTEXT)
    except isl.Error:
        return True
    return False


def _take_over() -> None:
    """In a forked child, undo what a thread that did not come along had done to the context."""
    if LOCK.acquire(blocking=False):
        LOCK.release()
        return
    LOCK._at_fork_reinit()  # type: ignore[attr-defined]
    _ALLOWANCES.clear()
    CONTEXT.set_max_operations(0)
    while _DISPLACED:
        _set_options(_DISPLACED.pop())


os.register_at_fork(after_in_child=_take_over)
