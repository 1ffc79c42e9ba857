"""The one isl context: its lock, its options and its work budget."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import islpy as isl

from polysched.errors import BudgetExceeded

CONTEXT = isl.DEFAULT_CONTEXT

# About ten seconds of isl's time.
DEFAULT_BUDGET = 30_000_000

# Options and the operation count belong to the context, so threads take turns. isl holds the GIL anyway.
LOCK = threading.RLock()

_P = ParamSpec("_P")
_R = TypeVar("_R")


def locked(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Run `function` with the context to itself. Every public entry that reaches isl wears this."""

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with LOCK:
            return function(*args, **kwargs)

    return wrapper


@contextmanager
def options(**values: int) -> Iterator[None]:
    """Set isl options, named as in `Context.set_<name>`, for the length of a block."""
    with LOCK:
        before = {name: getattr(CONTEXT, f"get_{name}")() for name in values}
        try:
            for name, value in values.items():
                getattr(CONTEXT, f"set_{name}")(value)
            yield
        finally:
            for name, value in before.items():
                getattr(CONTEXT, f"set_{name}")(value)


@contextmanager
def budget(work: str, operations: int = DEFAULT_BUDGET) -> Iterator[None]:
    """Raise `BudgetExceeded` if the block takes more than `operations` of isl's steps.

    isl has one counter, so a budget inside another leaves the outer one in charge.
    """
    with LOCK:
        if CONTEXT.get_max_operations():
            yield
            return
        CONTEXT.reset_operations()
        CONTEXT.set_max_operations(operations)
        try:
            yield
        except Exception as error:
            # A starved call fails in many ways and not always with a message that says so.
            if _exhausted():
                raise BudgetExceeded(work, operations) from error
            raise
        else:
            if _exhausted():
                raise BudgetExceeded(work, operations)
        finally:
            CONTEXT.set_max_operations(0)


def _exhausted() -> bool:
    """Every allocation counts as an operation, so past the budget even the smallest one fails."""
    try:
        isl.Val.zero(CONTEXT)
    except isl.Error:
        return True
    return False
