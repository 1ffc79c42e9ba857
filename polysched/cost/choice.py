"""How estimates decide between alternatives.

The model does not tell apart two schedules that lie within a quarter of each other. So alternatives come in the order
in which measurement or simplicity prefers them, and a later one wins only where it is clearly faster.
"""

from collections.abc import Callable, Iterable
from typing import TypeVar

_T = TypeVar("_T")

RESOLUTION = 1.25
# Two forms of one kernel that differ only in their bytes or instructions are told apart much better.
FINE_RESOLUTION = 1.03


def is_clearly_faster(seconds: float, than: float, resolution: float = RESOLUTION) -> bool:
    return resolution * seconds < than


def fastest(alternatives: Iterable[_T], seconds: Callable[[_T], float], resolution: float = RESOLUTION) -> _T:
    """The first of the `alternatives` than which no other is clearly faster."""
    timed = [(alternative, seconds(alternative)) for alternative in alternatives]
    least = min(taken for _, taken in timed)
    return next(alternative for alternative, taken in timed if not is_clearly_faster(least, taken, resolution))
