"""`explore`: try steps on a schedule in a notebook."""

from __future__ import annotations

from polysched.errors import ArgumentError, ToolError
from polysched.process.imports import lazy_imports
from polysched.program import Program
from polysched.schedule import Schedule

with lazy_imports():
    from polysched.explorer.widget import Explorer


def explore(schedule: Schedule | Program) -> Explorer:
    """A widget in which to pick a loop, take the steps that are legal there, and go back and forth among them.

    Its `schedule` is the one on show, and its `code` builds that again. It needs the extra `notebook`.
    """
    if not isinstance(schedule, Schedule | Program):
        raise ArgumentError(
            f"explore takes a schedule or a program, not {type(schedule).__name__}", argument="schedule"
        )
    try:
        return Explorer(schedule if isinstance(schedule, Schedule) else schedule.schedule())
    except ModuleNotFoundError as error:
        message = f"explore needs anywidget ({error}). Run: pip install 'polysched[notebook]'"
        raise ToolError("anywidget", message) from error
