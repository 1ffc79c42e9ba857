"""Which of the values that may change between calls a function needs while it is traced.

A float in a tree is data, so that a new one needs no new program. But only a constant can be sorted, say, or choose
between results of two shapes. A function that is refused is therefore traced again with all such values as constants.
If that works, they become data again a group at a time, for as long as it goes on working:

    dt, steps, gain     refused: `np.linspace(0, 1, int(steps))`
    none                traced
    dt                  traced
    dt, steps           refused
    dt, gain            traced, and kept
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TypeVar

from polysched.errors import Error, Unsupported

_Traced = TypeVar("_Traced")

# The members of a larger group are not tried one by one.
_MOST_SINGLES = 8


class Group(IntEnum):
    """From the least likely to be needed as a constant."""

    FLOATS = 0


@dataclass
class Choice:
    """The names of the values that are `data`, or None for all. `met` gains those that a trace asks about."""

    data: frozenset[str] | None = None
    met: dict[str, Group] = field(default_factory=dict)

    def is_data(self, name: str, group: Group) -> bool:
        self.met[name] = group
        return self.data is None or name in self.data


def with_fewest_constants(attempt: Callable[[Choice], _Traced]) -> tuple[_Traced, list[str]]:
    """The trace, and a note for the values that had to be constants."""
    first = Choice()
    try:
        return attempt(first), []
    except Error as error:
        if not first.met:
            raise
        reason = error.construct.rstrip(",") if isinstance(error, Unsupported) else str(error)
    data: frozenset[str] = frozenset()
    traced = attempt(last := Choice(data))
    pending = [[name for name, its in last.met.items() if its == group] for group in Group]
    while pending:
        names = pending.pop(0)
        if names and not data.union(names).issuperset(last.met):
            with suppress(Error):
                traced, data = attempt(Choice(data.union(names))), data.union(names)
                continue
        if 1 < len(names) <= _MOST_SINGLES:
            pending += [[name] for name in names]
    constants = ", ".join(name for name in last.met if name not in data)
    return traced, [f"the program holds the value of {constants}, because of {reason}"] if constants else []
